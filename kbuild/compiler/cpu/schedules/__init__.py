"""Named ways to turn a stage into loops.

A module in this folder with a function `schedule(stage, context)` is one. It gives the tasks to run one after the
other, or else says why it does not fit the stage. A module may also name some `TILINGS`, which can be pinned.
"""

import importlib
import pkgutil
from collections.abc import Callable

from kbuild.compiler.cpu.program import Scheduled, Task
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.ir.stages import Stage

Schedule = Callable[[Stage, Context], list[Task] | str]

_MODULES = {x.name: importlib.import_module(f"{__name__}.{x.name}") for x in pkgutil.iter_modules(__path__)}
SCHEDULES: dict[str, Schedule] = {name: x.schedule for name, x in _MODULES.items() if hasattr(x, "schedule")}
NAMES = sorted(SCHEDULES)
TILINGS = [f"{name}.{tiling}" for name in NAMES for tiling in getattr(_MODULES[name], "TILINGS", ())]


def choose(stage: Stage, context: Context) -> Scheduled:
    """The pinned schedule if it fits, else the one with the least estimated time."""
    offers = {name: schedule(stage, context) for name, schedule in SCHEDULES.items()}
    fitting = {name: tasks for name, tasks in offers.items() if not isinstance(tasks, str)}
    cycles = {name: sum(task.cycles for task in tasks) for name, tasks in fitting.items()}
    best = context.pin if context.pin in fitting else min(cycles, key=cycles.__getitem__)

    def refusal(name: str) -> str:
        if isinstance(offer := offers[name], str):
            return offer
        ratio = cycles[name] / max(1, cycles[best])
        return f"{best} is pinned" if best == context.pin else f"its estimate is {ratio:.2f} times as long"

    return Scheduled(stage, best, fitting[best], {name: refusal(name) for name in offers if name != best})
