"""Sums neighbouring results side by side, one to a lane. Fits reductions that keep some dimension."""

import math

from kbuild.compiler.cpu.nest_loops import Tiling
from kbuild.compiler.cpu.program import Task
from kbuild.compiler.cpu.schedules.common import BLOCK, NOT_A_NEST, round_up, tasks_for, vector_width
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.stages import Stage
from kbuild.compiler.llvm.index_math import power_of_two_above

_ROWS = 32  # walking down more rows at a time defeats the prefetcher


def schedule(stage: Stage, context: Context) -> list[Task] | str:
    if not isinstance(stage, Nest):
        return NOT_A_NEST
    if not stage.reduced or not stage.kept:
        return "it does not both reduce an axis and keep one"
    *outer, last = stage.kept
    likely = stage.likely
    width, row = vector_width(stage, last, context.target), likely.extents[last]
    if row * stage.element_size <= 4 * context.target.vector_bytes and stage.weight(last) <= 8:
        width = min(64, power_of_two_above(row))  # one pass, with every running total in flight
    length = math.prod(likely.extents[dim] for dim in stage.reduced)
    grid = [(dim, 1) for dim in outer]
    longest = max(stage.reduced, key=likely.extents.__getitem__)
    rows = -(-max(_ROWS, BLOCK // row) * likely.extents[longest] // length)  # along it, with all of the other axes
    if likely.size > 8 * BLOCK and likely.extents[longest] >= 2 * rows:
        grid = sorted([*grid, (longest, rows)])
        length = length // likely.extents[longest] * rows
    grid.append((last, round_up(max(1, 4 * BLOCK // length), width)))
    return tasks_for(stage, Tiling(grid, [last, *stage.reduced], last, width), context.target)
