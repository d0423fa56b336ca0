"""Streams through memory in order, with vectors along the last dimension. Fits nests that reduce nothing."""

from kbuild.backends.native.frame import Task
from kbuild.backends.native.nest import Nest, Stage
from kbuild.backends.native.schedules._common import BLOCK, cover, round_up, tasks_for, vector_width
from kbuild.backends.native.target import Target
from kbuild.backends.native.tiling import Tiling


def schedule(stage: Stage, target: Target) -> list[Task] | None:
    if not isinstance(stage, Nest) or stage.reduced:
        return None
    *outer, last = stage.kept
    width, row = vector_width(stage, last, target), stage.extents[last]
    grid, loops = cover(stage, outer, row)
    if not outer or (row > 4 * BLOCK and stage.size < 64 * row):
        grid, loops = [*((dim, 1) for dim in outer), (last, round_up(BLOCK // 8 if not outer else BLOCK, width))], []
    return tasks_for(stage, Tiling(grid, [*loops, last], last, width), target)
