"""A loop nest: stores and reductions over one space, with every view folded into the address of a load."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kbuild.compiler.ir import nodes
from kbuild.compiler.ir.layout import Access, Layout, SplitNeededError, dense_strides
from kbuild.compiler.ir.nodes import Buffer, Node
from kbuild.compiler.llvm.conversions import computed_size
from kbuild.compiler.llvm.elementwise import weight_of
from kbuild.description.dtypes import BOOL, DType
from kbuild.description.sizes import hint, is_known, surely_at_least


class Sink(NamedTuple):
    """A node's elements on their way into a buffer."""

    node: Node
    buffer: Buffer
    layout: Layout
    reduction: str = ""
    in_place: bool = False


class Term:
    """A node's element at each point of a nest. A node that is in memory is a MEMORY term, which is a load."""

    __slots__ = ("access", "buffer", "detail", "dims", "dtype", "kind", "operands")

    def __init__(
        self,
        kind: str,
        dtype: DType,
        operands: Sequence["Term"] = (),
        detail: Any = None,
        access: Access = Access(0, ()),  # noqa: B008
        buffer: Buffer | None = None,
    ) -> None:
        self.kind = kind
        self.dtype = dtype
        self.operands = operands
        self.detail = detail
        self.access = access
        self.buffer = buffer
        self.dims = dims_of(access.strides)  # a bit for each dimension that it varies along
        for operand in operands:
            self.dims |= operand.dims


def dims_of(strides: Sequence[int]) -> int:
    return sum(1 << dim for dim, stride in enumerate(strides) if stride)


class Store(NamedTuple):
    term: Term
    buffer: Buffer
    access: Access
    reduction: str = ""


class Nest:
    """All of its reductions are over the same dimensions."""

    def __init__(self, extents: Sequence[int], terms: list[Term], stores: list[Store], in_place: bool = False) -> None:
        self.extents = extents
        self.terms = terms
        self.stores = stores
        self.in_place = in_place  # then no point may be computed twice
        self.size = math.prod(extents)
        self.loads = [term for term in terms if term.buffer]
        self.reductions = [store for store in stores if store.reduction]
        into = self.reductions[0].access.strides if self.reductions else [1] * len(extents)
        self.kept = [dim for dim, stride in enumerate(into) if stride]
        self.reduced = [dim for dim, stride in enumerate(into) if not stride]

    @property
    def buffers(self) -> list[Buffer]:
        return [term.buffer for term in self.terms if term.buffer] + [store.buffer for store in self.stores]

    @property
    def may_be_empty(self) -> bool:
        """Such a nest serves only the unusual calls of a kernel of unknown sizes, so its code is kept short."""
        return not surely_at_least(self.size, 1)

    @functools.cached_property
    def likely(self) -> "Nest":
        """The same with a guess in the place of each unknown size, for a schedule to judge speed by."""
        if is_known(self.size, *(stride for term in self.loads for stride in term.access.strides)):
            return self
        return self.moved([hint(extent) for extent in self.extents], lambda buffer, access: (buffer, access.likely))

    def weight(self, dim: int) -> int:
        """Roughly, the instructions for one vector along `dim`."""
        varying = (term for term in self.terms if term.dims >> dim & 1)
        return len(self.stores) + sum(weight_of(t.detail, t.dtype) if t.kind == nodes.APPLY else 1 for t in varying)

    @property
    def element_size(self) -> int:
        """Of the widest type that it computes in. Booleans are as wide as what they meet."""
        return max((computed_size(term.dtype) for term in self.terms if term.dtype != BOOL), default=1)

    def moved(self, extents: Sequence[int], move: Callable[[Buffer | None, Access], tuple[Any, Access]]) -> "Nest":
        """The same body over other loops. `move` gives each buffer and access their replacements."""
        terms: dict[Term, Term] = {}
        for term in self.terms:
            buffer, access = move(term.buffer, term.access) if term.access.strides else (None, term.access)
            terms[term] = Term(term.kind, term.dtype, [terms[x] for x in term.operands], term.detail, access, buffer)
        stores = [Store(terms[x.term], *move(x.buffer, x.access), x.reduction) for x in self.stores]
        return Nest(extents, list(terms.values()), stores, self.in_place)


class NotAffineError(Exception):
    """These nodes cannot be addressed from the nest's loops. They need loops of their own."""

    def __init__(self, culprits: list[Node]) -> None:
        self.culprits = culprits


def build_nest(sinks: Sequence[Sink], buffer_of: Callable[[Node], Buffer | None]) -> Nest:
    """Starts from one flat loop, and splits it only as far as the addresses need.

    `buffer_of` says where a node has already been stored, if anywhere.
    """
    extents = [sinks[0].node.size]
    while True:
        try:
            return _Builder(extents, buffer_of).nest(sinks)
        except SplitNeededError as split:
            extents[split.dim : split.dim + 1] = extents[split.dim] // split.inner, split.inner


class _Builder:
    def __init__(self, extents: list[int], buffer_of: Callable[[Node], Buffer | None]) -> None:
        self._extents = extents
        self._buffer_of = buffer_of
        self._known: dict[tuple[Node, Access], Term] = {}
        self._terms: list[Term] = []
        self._culprits: list[Node] = []

    def nest(self, sinks: Sequence[Sink]) -> Nest:
        in_order = Access(0, tuple(dense_strides(self._extents)))
        accesses = [self._follow(sink.node, sink.layout, in_order) for sink in sinks]
        stores = [
            Store(self._term(sink.node, in_order), sink.buffer, access, sink.reduction)
            for sink, access in zip(sinks, accesses)
        ]
        if self._culprits:
            raise NotAffineError(self._culprits)
        return Nest(self._extents, self._terms, stores, any(sink.in_place for sink in sinks))

    def _follow(self, node: Node, layout: Layout, access: Access) -> Access:
        followed = layout.follow(access, self._extents)
        if followed is None:
            self._culprits.append(node)
        return followed or Access(0, (0,) * len(self._extents))

    def _term(self, node: Node, access: Access) -> Term:
        if node.size == 1:
            access = Access(0, (0,) * len(self._extents))
        term = self._known.get((node, access))
        if term is not None:
            return term
        buffer = self._buffer_of(node)
        if buffer:
            term = Term(nodes.MEMORY, node.dtype, access=access, buffer=buffer)
        elif node.kind == nodes.VIEW:
            term = self._known[node, access] = self._term(node.operands[0], self._follow(node, node.detail, access))
            return term
        elif node.kind == nodes.LOOKUP:
            indices, table = self._term(node.operands[0], access), self._buffer_of(node.operands[1])
            base = self._follow(node, node.detail.base, access)
            term = Term(node.kind, node.dtype, [indices], node.detail, base, table)
        elif node.kind == nodes.IOTA:
            term = Term(node.kind, node.dtype, access=access)
        else:
            operands = []
            for operand in node.operands:  # a comprehension would double the depth of the recursion
                operands.append(self._term(operand, access))
            term = Term(node.kind, node.dtype, operands, node.detail)
        self._known[node, access] = term
        self._terms.append(term)
        return term
