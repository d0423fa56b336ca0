"""Named ways to turn a stage into loops. A module in this folder with a `schedule` function is one."""

import importlib
import os
from collections.abc import Callable

from kbuild.compiler.cpu.frame import Task
from kbuild.compiler.ir.stages import Stage
from kbuild.compiler.llvm.target import Target

# Gives the tasks to run one after the other, or None if it does not fit the stage.
Schedule = Callable[[Stage, Target], list[Task] | None]

NAMES = sorted(
    name[:-3] for name in os.listdir(__path__[0]) if name.endswith(".py") and name[:-3] not in ("__init__", "common")
)
SCHEDULES: dict[str, Schedule] = {name: importlib.import_module(f"{__name__}.{name}").schedule for name in NAMES}


def choose(stage: Stage, target: Target, pinned: str | None = None) -> tuple[str, list[Task]]:
    """The pinned schedule if it fits, else the one with the least estimated time."""
    if pinned and (tasks := SCHEDULES[pinned](stage, target)):
        return pinned, tasks
    fitting = [(name, tasks) for name, schedule in SCHEDULES.items() if (tasks := schedule(stage, target))]
    return min(fitting, key=lambda candidate: sum(task.cycles for task in candidate[1]))
