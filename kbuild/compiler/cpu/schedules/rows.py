"""Sums each row in vector registers and folds them at its end. Fits nests whose last dimension is reduced."""

import math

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
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.stages import Stage

_FEW_RESULTS = 16


def schedule(stage: Stage, context: Context) -> list[Task] | str:
    if not isinstance(stage, Nest):
        return NOT_A_NEST
    if len(stage.extents) - 1 not in stage.reduced:
        return "it keeps its last axis"
    last, likely = stage.reduced[-1], stage.likely
    width = vector_width(stage, last, context.target)
    length = math.prod(likely.extents[dim] for dim in stage.reduced)
    grid, loops = cover(stage, stage.kept, length)
    if likely.size < _FEW_RESULTS * length and length > 8 * BLOCK:
        # Too few results to share out: split the longest dimension, the same way for any number of threads.
        longest = max(stage.reduced, key=likely.extents.__getitem__)
        tile = -(-likely.extents[longest] // min(256, length // (2 * BLOCK)))
        tile = round_up(tile, width) if longest == last else tile
        grid, loops = sorted([*((dim, 1) for dim in stage.kept), (longest, tile)]), []
    streamed = streamed_stores(stage, width, context.target) if stage.reduced[0] >= len(stage.kept) else []
    return tasks_for(stage, Tiling(grid, [*loops, *stage.reduced], last, width, None, streamed), context.target)
