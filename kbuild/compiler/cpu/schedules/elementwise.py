"""Goes through memory in order, with vectors along the last dimension. Fits nests that reduce nothing."""

from kbuild.compiler.cpu.nest_loops import Tiling
from kbuild.compiler.cpu.program import Task
from kbuild.compiler.cpu.schedules.common import (
    BLOCK,
    NOT_A_NEST,
    cover,
    round_up,
    streamed_stores,
    tasks_for,
    vector_width,
)
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.ir.nest import Nest, Store
from kbuild.compiler.ir.stages import Stage
from kbuild.compiler.llvm.target import Target
from kbuild.description.sizes import hint


def schedule(stage: Stage, context: Context) -> list[Task] | str:
    if not isinstance(stage, Nest):
        return NOT_A_NEST
    if stage.reduced:
        return "it reduces"
    *outer, last = stage.kept
    width, row = vector_width(stage, last, context.target), hint(stage.extents[last])
    grid, loops = cover(stage, outer, row)
    if not outer or (row > 4 * BLOCK and hint(stage.size) < 64 * row):
        grid, loops = [*((dim, 1) for dim in outer), (last, round_up(BLOCK if outer else BLOCK // 8, width))], []
    streamed = streamed_stores(stage, width, context.target)
    aligned = None if streamed else _worth_aligning(stage, width, context.target)
    return tasks_for(stage, Tiling(grid, [*loops, last], last, width, aligned, streamed), context.target)


def _worth_aligning(nest: Nest, width: int, target: Target) -> Store | None:
    """MindSpore's tensors start 16 bytes into a cache line. Aligning costs each row one more vector."""
    last = nest.kept[-1]
    store = max(nest.stores, key=lambda store: store.buffer.dtype.size)
    straddles = min(target.vector_bytes, width * store.buffer.dtype.size) > 16 and store.access.strides[last] == 1
    return store if straddles and hint(nest.extents[last]) >= max(256, 8 * width) and nest.weight(last) <= 24 else None
