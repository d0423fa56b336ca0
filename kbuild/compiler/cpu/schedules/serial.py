"""The tasks that one thread does for each tile of a larger stage."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from kbuild.compiler.cpu import schedules
from kbuild.compiler.cpu.emit_tasks import call_task, emit_task
from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.program import Scheduled, Task
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.dump import label_of
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.stages import Stage, signature
from kbuild.compiler.llvm.builder import Value


class Parts(NamedTuple):
    stages: list[Scheduled]
    keys: list[Hashable]  # of each task; equal for those that can share a function

    @staticmethod
    def of(stages: Iterable[Stage], context: Context) -> "Parts":
        """Each gets its own best schedule."""
        inner = context.for_parts()
        chosen = [schedules.choose(stage, inner) for stage in stages]
        keys: list[Hashable] = [(signature(x.stage), inner.pin, n) for x in chosen for n in range(len(x.tasks))]
        return Parts(chosen, keys)

    @property
    def tasks(self) -> list[Task]:
        return [task for x in self.stages for task in x.tasks]

    def describe(self) -> Iterator[str]:
        for x in self.stages:
            yield f"  {label_of([x.stage])}, by {x.schedule}"
            yield from (f"    {line}" for task in x.tasks for line in task.loops.describe())

    def emit(self, frame: Frame, pointer: Callable[[Buffer], Value], inlines: bool = False) -> None:
        for key, task in zip(self.keys, self.tasks):
            inner = frame._replace(pointer={x: pointer(x) for x in dict.fromkeys(task.buffers)}.__getitem__)
            if inlines:
                emit_task(task, inner, 0, task.blocks)
            else:
                call_task(task, key, inner, 0, task.blocks)
