"""Reads in memory order and keeps the totals in the cache. Fits nests that reduce a dimension outside a kept one."""

from kbuild.compiler.cpu.nest_loops import LONGEST_FLOAT_CHAIN, Tiling
from kbuild.compiler.cpu.program import Task
from kbuild.compiler.cpu.schedules.common import BLOCK, NOT_A_NEST, round_up, streamed_stores, tasks_for, vector_width
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.cpu.traffic import accesses
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.stages import Stage
from kbuild.description.sizes import hint

_STREAMS = 8  # one alone gets about half of a core's bandwidth


def schedule(stage: Stage, context: Context) -> list[Task] | str:
    if not isinstance(stage, Nest):
        return NOT_A_NEST
    if not stage.reduced or not stage.kept or stage.reduced[0] > stage.kept[-1]:
        return "it reduces no axis outside one that it keeps"
    (outermost, *inner), (*outer, column), last = stage.reduced, stage.kept, len(stage.extents) - 1
    likely = stage.likely
    width, rows = vector_width(stage, last, context.target), likely.extents[outermost]
    slabs = -(-rows // LONGEST_FLOAT_CHAIN)
    per_column = likely.size // rows // hint(stage.reductions[0].buffer.size)
    columns = max(1, BLOCK // 2 // per_column)
    grid = sorted([*((dim, 1) for dim in outer), (outermost, -(-rows // slabs))])
    grid.append((column, round_up(columns, width) if column == last else columns))
    streamed = streamed_stores(stage, width, context.target)
    moving = sum(access.strides[outermost] != 0 and access.strides[last] != 0 for _, access in accesses(stage))
    together = 1 if streamed else min(rows, max(1, _STREAMS // max(1, moving)))
    vector = last if last in inner else column
    tiling = Tiling(grid, [outermost, column, *inner], vector, width, None, streamed, together)
    # Each total goes through memory, and a short run of them waits for the stores of the row before.
    updates = likely.size / per_column / together
    runs, each = updates / likely.extents[column], 1 if last in inner else 1 / 8
    return tasks_for(stage, tiling, context.target, updates * each * len(stage.reductions) + 40 * runs)
