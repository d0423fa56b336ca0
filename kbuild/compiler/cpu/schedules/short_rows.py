"""Runs through several short rows as one, with shuffles to put what is broadcast into the right lanes.

Fits nests that reduce nothing, and write rows in order that do not fill their vectors.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kbuild.compiler.cpu.emit_expressions import Lanes
from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.nest_loops import NestEmitter, NestLoops, Tiling
from kbuild.compiler.cpu.program import Task
from kbuild.compiler.cpu.schedules.common import BLOCK, NOT_A_NEST, if_long_enough, memory_cycles, round_up
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.ir import terms
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.stages import Stage
from kbuild.compiler.ir.terms import Term
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, power_of_two_above
from kbuild.compiler.llvm.vector_memory import positions
from kbuild.description.sizes import divides, hint, is_known

_MOST_WEIGHT = 160  # of all the copies of the body
_MOST_INTERLEAVED = 4  # columns of a transposed load


def schedule(stage: Stage, context: Context) -> list[Task] | str:
    if not isinstance(stage, Nest):
        return NOT_A_NEST
    if stage.reduced:
        return "it reduces"
    if len(stage.extents) < 2:
        return "it is one long row"
    (*outer, row, column), (rows, length) = stage.kept, stage.extents[-2:]
    width, weight = context.target.vector_bytes // stage.element_size, stage.weight(column)
    if not is_known(length) or length % width == 0 or length * weight > _MOST_WEIGHT or len(stage.terms) > _MOST_WEIGHT:
        return "its rows fill their vectors, or its body is too long to repeat"
    if hint(rows) < width or (stage.in_place and not divides(width, rows)):
        return "it has too few rows, or may not repeat any"
    if any(store.access.strides[row:] != (length, 1) for store in stage.stores):
        return "it does not write its rows in order"
    both = [term for term in stage.terms if term.dims >> row == 0b11]
    crossing = [term for term in both if not isinstance(term, terms.Apply) and term.access.strides[row:] != (length, 1)]
    if any(isinstance(term, terms.Lookup) for term in both) or any(term.access.strides[row] != 1 for term in crossing):
        return "it reads across its rows"
    if crossing and length > _MOST_INTERLEAVED:
        return "it reads across its rows"
    body = [term for term in both if term not in crossing]
    used = dict.fromkeys([*(x for term in body for x in term.operands), *(store.term for store in stage.stores)])
    shuffled = [term for term in used if term.dims >> row and term not in body]
    grid = [*((dim, 1) for dim in outer), (row, round_up(BLOCK // length, width))]
    each = 1 + weight / 2 + len(shuffled) + length * len(crossing)
    loops = JoinedRows(stage, Tiling(grid, [row], row, width), True, shuffled)
    return if_long_enough(
        loops.task(memory_cycles(stage) + hint(stage.size) / width * each), stage, {row: width}, context.target
    )


@dataclass(frozen=True)
class JoinedRows(NestLoops):
    """A vector's worth of rows is as many vectors as a row has elements."""

    shuffled: Sequence[Term] = ()

    def describe(self) -> Iterator[str]:
        yield from (f"{line}, with rows of {self.nest.extents[-1]} joined" for line in super().describe())

    def emit(self, frame: Frame, first: Index, stop: Index) -> None:
        _Emitter(self, frame).blocks(first, stop)


class _Emitter(NestEmitter):
    unrolls = False

    def __init__(self, loops: JoinedRows, frame: Frame) -> None:
        super().__init__(loops, frame)
        self._shuffled, self._length = loops.shuffled, loops.nest.extents[-1]
        self._row, self._column = loops.tiling.vector, loops.tiling.vector + 1

    def point(self, totals: list[Value]) -> list[Value]:
        evaluator, width = self.evaluator, self.tiling.width
        sources = [self._elements(term) for term in self._shuffled]

        def one_vector(start: int) -> None:
            for term, (source, lanes) in zip(self._shuffled, sources):
                evaluator.provide(term, source.shuffle(lanes[start : start + width]))
            for store, x in [(store, evaluator.vector(store.term)) for store in self.nest.stores]:
                evaluator.store(store.buffer, store.access, x)

        for start in range(0, self._length * width, width):
            indices = {self._row: evaluator.index(self._row), self._column: start}
            evaluator.at(indices, functools.partial(one_vector, start), Lanes(self._column, width, width))
        return []

    def _elements(self, term: Term) -> tuple[Value, list[int]]:
        """The term's values in these rows, and for each point in memory order, the lane that has its value."""
        evaluator, width, length = self.evaluator, self.tiling.width, self._length
        points, value = [divmod(n, length) for n in range(width * length)], functools.partial(evaluator.vector, term)
        if not term.dims >> self._column & 1:
            return value(), [row for row, _ in points]
        if not term.dims >> self._row & 1:
            lanes = Lanes(self._column, power_of_two_above(length), length)
            held = positions(length, lanes.width)
            return evaluator.at({self._column: 0}, value, lanes, hoists=True), [held.index(n) for _, n in points]
        columns = [evaluator.at({self._column: column}, value) for column in range(length)]
        columns += columns[: power_of_two_above(length) - length]
        while len(columns) > 1:
            columns = [low.shuffle(range(2 * low.lanes), high) for low, high in zip(columns[::2], columns[1::2])]
        return columns[0], [column * width + row for row, column in points]
