"""Runs each step of a softmax, a layer norm or the like on a few rows, while they are in the cache. Fits chains."""

from kbuild.compiler.cpu.emit_loops import TiledLoops, Tiling
from kbuild.compiler.cpu.frame import Frame, Task
from kbuild.compiler.cpu.schedules.common import estimate, vector_width
from kbuild.compiler.cpu.target import Target
from kbuild.compiler.ir.nest import Chain, Nest, Stage
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, count, plus

_ELEMENTS = 2048  # of each nest in a block


def schedule(stage: Stage, target: Target) -> list[Task] | None:
    if not isinstance(stage, Chain):
        return None
    rows_in_block = max(1, _ELEMENTS * stage.rows // max(nest.size for nest in stage.nests))
    steps = [_step(nest, nest.extents[0] // stage.rows * rows_in_block, target) for nest in stage.nests]

    def emit(frame: Frame, first: Index, stop: Index) -> None:
        def block(number: Index, _: list[Value]) -> None:
            for step in steps:
                step.emit(frame, number, plus(number, 1))

        count(frame.code, first, stop, 1, block)

    buffers = [buffer for step in steps for buffer in step.buffers]
    return [Task(emit, steps[0].blocks, sum(step.cycles for step in steps), buffers)]


def _step(nest: Nest, tile: int, target: Target) -> Task:
    last = len(nest.extents) - 1
    width = vector_width(nest, last, target) if last else 1  # a vector along the rows would leave its block
    tiling = Tiling([(0, tile)], [*nest.kept, *nest.reduced], last, width)
    return TiledLoops(nest, tiling).task(estimate(nest, tiling, target))
