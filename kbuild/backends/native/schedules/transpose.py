"""Square tiles, so that both sides use whole cache lines. Fits nests that read across what they write."""

from kbuild.backends.native.frame import Task
from kbuild.backends.native.nest import Nest, Stage
from kbuild.backends.native.schedules._common import round_up, tasks_for, vector_width
from kbuild.backends.native.target import Target
from kbuild.backends.native.tiling import Tiling


def schedule(stage: Stage, target: Target) -> list[Task] | None:
    if not isinstance(stage, Nest) or stage.reduced:
        return None
    *outer, last = stage.kept
    crossing = (term.access.strides for term in stage.loads if abs(term.access.strides[last]) > 1)
    across = next((dim for strides in crossing for dim in outer if abs(strides[dim]) == 1), None)
    if across is None:
        return None
    width = vector_width(stage, last, target, 1)
    grid = [(dim, 1) for dim in outer if dim != across] + [(across, 32), (last, round_up(32, width))]
    return tasks_for(stage, Tiling(grid, [across, last], last, width), target)
