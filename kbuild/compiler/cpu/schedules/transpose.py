"""Square tiles, so that both sides use whole cache lines, turned over in registers where the body is light.

Fits nests that read across what they write.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.nest_loops import NestEmitter, NestLoops, Step, Tiling
from kbuild.compiler.cpu.program import Task
from kbuild.compiler.cpu.schedules.common import NOT_A_NEST, estimate, if_long_enough, round_up, tasks_for
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.ir import terms
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.stages import Stage
from kbuild.compiler.llvm import conversions, vector_memory
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, count, least, plus
from kbuild.description.sizes import hint

_TILE = 32
_MOST_WEIGHT = 64  # of all the copies of the body


def schedule(stage: Stage, context: Context) -> list[Task] | str:
    if not isinstance(stage, Nest):
        return NOT_A_NEST
    if stage.reduced:
        return "it reduces"
    *outer, last = stage.kept
    crossing = [term for term in stage.loads if abs(hint(term.access.strides[last])) > 1]
    across = next((dim for term in crossing for dim in outer if abs(term.access.strides[dim]) == 1), None)
    if across is None:
        return "it reads nothing across its rows"
    width = context.target.vector_bytes // stage.element_size
    grid = [(dim, 1) for dim in outer if dim != across] + [(across, _TILE), (last, round_up(_TILE, width))]
    tiling = Tiling(grid, [across, last], last, width)

    turned = [term for term in crossing if isinstance(term, terms.Load) and term.access.strides[across] == 1]
    turned = [term for term in turned if term.dtype.size == turned[0].dtype.size]
    side = vector_memory.LANE_BYTES // turned[0].dtype.size if turned else 0
    whole_squares = 1 < side <= min(width, hint(stage.extents[across])) and hint(stage.extents[last]) >= width
    if not whole_squares or stage.in_place or side * stage.weight(last) > _MOST_WEIGHT or hint(stage.size) < 256:
        return tasks_for(stage, tiling, context.target)
    saved = len(turned) * hint(stage.size) * 0.6
    task = Squares(stage, tiling, True, turned, side).task(estimate(stage, tiling, context.target) - saved)
    return if_long_enough(task, stage, {across: side, last: width}, context.target)


@dataclass(frozen=True)
class Squares(NestLoops):
    turned: Sequence[terms.Load] = ()
    side: int = 0  # so many rows are taken at a time

    def describe(self) -> Iterator[str]:
        yield from (f"{line}, turned in squares of {self.side}" for line in super().describe())

    def emit(self, frame: Frame, first: Index, stop: Index) -> None:
        _Emitter(self, frame).blocks(first, stop)


class _Emitter(NestEmitter):
    unrolls = False

    def __init__(self, loops: Squares, frame: Frame) -> None:
        super().__init__(loops, frame)
        self._turned, self._side, self._across = loops.turned, loops.side, loops.tiling.loops[0]
        self._top: Index = 0

    def loop(self, dim: int, step: Step, carried: list[Value]) -> list[Value]:
        if dim != self._across:
            return super().loop(dim, step, carried)

        def rows(top: Index, _: list[Value]) -> None:
            extent = self.nest.extents[dim]
            self._top = least(top, extent - self._side) if extent % self._side else top
            step([])

        return count(self.code, self.spans[dim].start, self.spans[dim].stop, self._side, rows)

    def point(self, totals: list[Value]) -> list[Value]:
        evaluator = self.evaluator
        squares = evaluator.at({self._across: self._top}, lambda: [self._load_turned(term) for term in self._turned])

        def one_row(row: int) -> None:
            for term, rows in zip(self._turned, squares):
                evaluator.provide(term, conversions.from_stored(rows[row], term.dtype))
            NestEmitter.point(self, [])

        for row in range(self._side):
            evaluator.at({self._across: plus(self._top, row)}, functools.partial(one_row, row))
        return []

    def _load_turned(self, term: terms.Load) -> list[Value]:
        corner, stride = self.evaluator.address(term.buffer, term.access), term.access.strides[self.tiling.vector]
        return vector_memory.load_turned(corner, conversions.stored_element(term.dtype), stride, self.tiling.width)
