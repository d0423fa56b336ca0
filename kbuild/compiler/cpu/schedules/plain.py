"""One element at a time, in the order of the description. It fits every nest, and is the yardstick for the others."""

from kbuild.compiler.cpu.emit_loops import Tiling
from kbuild.compiler.cpu.frame import Task
from kbuild.compiler.cpu.schedules.common import tasks_for
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.stages import Stage
from kbuild.compiler.llvm.target import Target


def schedule(stage: Stage, target: Target) -> list[Task] | None:
    if not isinstance(stage, Nest):
        return None
    loops = [*stage.kept, *stage.reduced]
    return tasks_for(stage, Tiling([(dim, 1) for dim in stage.kept[:1]], loops, loops[-1], 1), target)
