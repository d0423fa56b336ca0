"""Finds the rows of some nests: parts that pass values only among themselves, and so can each stay in one block."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.compiler.ir import terms
from kbuild.compiler.ir.layout import Access
from kbuild.compiler.ir.nest import Nest, Store
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.stages import Stage, reads_of, writes_of
from kbuild.compiler.ir.terms import Term
from kbuild.description.dtypes import BOOL


class Rows(NamedTuple):
    """Each buffer that is reduced into, or passed between the nests, has one element for each row."""

    nests: Sequence[Nest]
    number: int
    accesses: dict[Nest, Access]  # the row of each point
    passed: list[Buffer]

    def dims(self, nest: Nest) -> tuple[list[int], list[int]]:
        """Those that count the rows, outermost first, and those within a row."""
        strides = self.accesses[nest].strides
        outer = sorted((dim for dim, stride in enumerate(strides) if stride), key=lambda dim: -strides[dim])
        return outer, [dim for dim, stride in enumerate(strides) if not stride]


def rows_of(stages: Sequence[Stage]) -> Rows | None:
    nests = [stage for stage in stages if isinstance(stage, Nest)]
    read = {buffer for nest in nests for buffer, _ in reads_of(nest) if not buffer.is_input}
    passed = [buffer for nest in nests for buffer in writes_of(nest) if buffer in read]
    by_row = {*passed, *(store.buffer for nest in nests for store in nest.reductions)}
    sizes, accesses = {buffer.size for buffer in by_row}, {}
    if len(nests) < len(stages) or len(sizes) != 1:
        return None
    (number,) = sizes
    for nest in nests:
        used = {x for buffer, x in (*reads_of(nest), *((x.buffer, x.access) for x in nest.stores)) if buffer in by_row}
        access = used.pop()
        if used or not access or not _counts(access, nest.extents, number):
            return None
        accesses[nest] = access if number > 1 else Access(0, (0,) * len(nest.extents))
    return Rows(nests, number, accesses, passed)


def _counts(access: Access, extents: Sequence[int], number: int) -> bool:
    """Whether it reaches each of so many elements from one position of the dimensions that it moves along."""
    axes = sorted((stride, extent) for stride, extent in zip(access.strides, extents) if stride and extent > 1)
    is_dense = all(stride == math.prod(n for _, n in axes[:position]) for position, (stride, _) in enumerate(axes))
    return is_dense and not access.offset and math.prod(extent for _, extent in axes) == number


def accumulation(rows: Rows, accumulators: frozenset[int]) -> Store | None:
    """The last nest's store, if all that the rows do is add a sum into a cleared input, or raise a flag in one.

    Several blocks can then share a row.
    """
    if len(rows.nests) != 2 or any(len(x) != 1 for x in (rows.nests[0].reductions, rows.nests[1].stores, rows.passed)):
        return None
    (total,), (store,) = rows.nests[0].reductions, rows.nests[1].stores
    is_plain = rows.nests[1].size == rows.number and all(x.access == store.access for x in rows.nests[1].loads)
    is_plain = is_plain and total.buffer.is_scratch
    if not is_plain or not isinstance(store.term, terms.Apply) or store.buffer.argument not in accumulators:
        return None
    operands = list(map(_buffer_of, store.term.operands))
    if store.term.op == "Add" and total.reduction == "ReduceSum" and store.term.dtype.kind == "f":
        return store if operands == [store.buffer, total.buffer] else None
    is_flag = store.term.op == "Select" and total.reduction == "ReduceMax" and total.term.dtype == BOOL
    uncast = [_buffer_of(_without_casts(term)) for term in store.term.operands]
    return store if is_flag and uncast == [total.buffer, total.buffer, store.buffer] else None


def _buffer_of(term: Term) -> Buffer | None:
    return term.buffer if isinstance(term, terms.Read) else None


def _without_casts(term: Term) -> Term:
    return _without_casts(term.operands[0]) if isinstance(term, terms.Apply) and term.op == "Cast" else term
