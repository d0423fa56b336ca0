"""One element at a time, in the order of the description. It fits every nest, and is the yardstick for the others."""

from kbuild.backends.native.frame import Task
from kbuild.backends.native.nest import Nest, Stage
from kbuild.backends.native.schedules._common import tasks_for
from kbuild.backends.native.target import Target
from kbuild.backends.native.tiling import Tiling


def schedule(stage: Stage, target: Target) -> list[Task] | None:
    if not isinstance(stage, Nest):
        return None
    loops = [*stage.kept, *stage.reduced]
    return tasks_for(stage, Tiling([(dim, 1) for dim in stage.kept[:1]], loops, loops[-1], 1), target)
