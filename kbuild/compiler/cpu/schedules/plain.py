"""One element at a time, in the order of the description. It fits every nest, and is the yardstick for the others."""

from kbuild.compiler.cpu.nest_loops import Tiling
from kbuild.compiler.cpu.program import Task
from kbuild.compiler.cpu.schedules.common import NOT_A_NEST, tasks_for
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.stages import Stage


def schedule(stage: Stage, context: Context) -> list[Task] | str:
    if not isinstance(stage, Nest):
        return NOT_A_NEST
    loops = [*stage.kept, *stage.reduced]
    return tasks_for(stage, Tiling([(dim, 1) for dim in stage.kept[:1]], loops, loops[-1], 1), context.target)
