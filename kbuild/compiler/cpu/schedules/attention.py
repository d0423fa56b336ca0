"""Takes attention's scores a block at a time. Fits the sweeps that `passes/attention` makes, by a named tiling."""

from kbuild.compiler.cpu.program import Task
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.cpu.schedules.sweep_loops import sweep_tasks
from kbuild.compiler.ir.stages import Stage
from kbuild.compiler.passes.attention import sweeping

TILINGS = [*sweeping.TILINGS, sweeping.WHOLE]


def schedule(stage: Stage, context: Context) -> list[Task] | str:
    return sweep_tasks(stage, "attention", context)
