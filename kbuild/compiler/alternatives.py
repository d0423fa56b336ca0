"""The pins that would give a stage other loops than it has, for `kbuild tune` to try."""

from kbuild.compiler.cpu import schedules
from kbuild.compiler.cpu.describing import lines_of
from kbuild.compiler.cpu.program import Scheduled
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.stages import Stage, signature, sweep_of
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes.attention import sweeping
from kbuild.compiler.passes.pins import key_of


def pin_key(stage: Stage) -> str:
    """What `Pins.by_stage` knows it by."""
    sweep = sweep_of(stage)
    return sweep.pin_key if sweep and sweep.pin_key else key_of(signature(stage))


def alternatives(usual: Scheduled, target: Target) -> list[str]:
    if usual.schedule == "attention":
        return [f"attention.{name}" for name in sweeping.TILINGS if name != sweeping.USUAL]
    names = (
        [name for name in schedules.NAMES if name != "plain"] if isinstance(usual.stage, Nest) else schedules.TILINGS
    )

    def loops(scheduled: Scheduled) -> tuple[str, ...]:
        return scheduled.schedule, *(line for task in scheduled.tasks for line in lines_of(task))

    distinct = {loops(usual): ""}
    for name in names:
        distinct.setdefault(loops(schedules.choose(usual.stage, Context(target, name))), name)
    return list(filter(None, distinct.values()))
