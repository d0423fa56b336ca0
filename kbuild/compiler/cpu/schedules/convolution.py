"""Takes a convolution a band of an image's rows at a time. Fits the sweeps that `passes/convolutions.py` makes."""

from kbuild.compiler.cpu.program import Task
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.cpu.schedules.sweep_loops import sweep_tasks
from kbuild.compiler.ir.stages import Stage
from kbuild.compiler.passes.convolutions import BANDS

TILINGS = [BANDS]


def schedule(stage: Stage, context: Context) -> list[Task] | str:
    return sweep_tasks(stage, "convolution", context)
