"""Puts the tasks of a kernel together: its entry point, its workspace and its threads."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.backends.native import schedules, workspace
from kbuild.backends.native.frame import Frame, Task
from kbuild.backends.native.ir import Code, Value
from kbuild.backends.native.nest import Stage
from kbuild.backends.native.target import Target

ENTRY = "kernel"
_PARALLEL_CYCLES = 40_000  # less work than this is done before other threads have woken
_STACK_BYTES = 4096

_LAUNCH, _MALLOC, _FREE = range(3)  # in the table of callbacks


class Program(NamedTuple):
    ir: str
    schedules: list[str]
    block_dim: int  # the most blocks that one launch shares out


class _Step(NamedTuple):
    """Tasks that do not depend on one another."""

    serial: list[Task]
    parallel: list[Task]


def write_program(levels: list[list[Stage]], target: Target, pinned: str | None = None) -> Program:
    names: set[str] = set()
    steps = []
    for stages in levels:
        chosen = [schedules.choose(stage, target, pinned) for stage in stages]
        names.update(name for name, _ in chosen)
        for tasks in itertools.zip_longest(*(tasks for _, tasks in chosen)):
            steps.append(_step([task for task in tasks if task]))
    block_dim = max((task.blocks for step in steps for task in step.parallel), default=1)
    return Program(_Writer(steps, target).text(), sorted(names), min(block_dim, 2**31 - 1))


def _step(tasks: list[Task]) -> _Step:
    divisible = [task for task in tasks if task.blocks > 1]
    if sum(task.cycles for task in divisible) < _PARALLEL_CYCLES:
        return _Step(tasks, [])
    return _Step([task for task in tasks if task.blocks == 1], divisible)


class _Writer:
    def __init__(self, steps: list[_Step], target: Target) -> None:
        self.steps, self.code = steps, Code(target)
        used = ([buffer for task in (*step.serial, *step.parallel) for buffer in task.buffers] for step in steps)
        self.offsets, self.scratch_bytes = workspace.place(list(used))

    def text(self) -> str:
        self.code.function(f"void @{ENTRY}(ptr %arguments)", self._entry)
        return self.code.text()

    def _entry(self) -> None:
        code, arguments = self.code, Value(self.code, "%arguments", "ptr")
        callbacks, tensors = code.load(arguments, "ptr"), code.offset(arguments, 1, "ptr")

        def callback(position: int) -> str:
            return code.load(code.offset(callbacks, position, "ptr"), "ptr").name

        # Other functions get the tensors and the workspace through this pair.
        shared = code.emit("alloca [2 x ptr]", "ptr")
        scratch = allocation = None
        if self.scratch_bytes > _STACK_BYTES:
            size = code.constant(self.scratch_bytes + workspace.ALIGNMENT, "i64")
            allocation = code.invoke(callback(_MALLOC), [size], "ptr")
            # A kernel cannot report a failure, and to return would pass garbage on as a result.
            code.when(code.emit(f"icmp eq {allocation}, null", "i1"), code.trap)
            scratch = code.offset(allocation, -allocation.convert("ptrtoint", "i64") & workspace.ALIGNMENT - 1, "i8")
        elif self.scratch_bytes:
            scratch = code.emit(f"alloca [{self.scratch_bytes} x i8], align 16", "ptr")
        serial_tasks = sum(len(step.serial) for step in self.steps)
        inline = serial_tasks <= 24 and len(self.steps) <= 4
        if not inline or any(step.parallel for step in self.steps):
            code.store(shared, tensors)
            if scratch:
                code.store(code.offset(shared, 1, "ptr"), scratch)

        frame, zero = Frame(code, tensors, scratch, self.offsets), code.constant(0, "i32")
        for step in self.steps:
            for tasks in _batches(step.serial):
                if inline:
                    for task in tasks:
                        task.emit(frame, 0, task.blocks)
                else:
                    code.invoke(self._function(tasks, False).name, [zero, zero, shared], "i32")
            for tasks in _batches(step.parallel):
                code.invoke(callback(_LAUNCH), [self._function(tasks, True), shared, zero], "i32")
        if allocation:
            code.invoke(callback(_FREE), [allocation])

    def _function(self, tasks: Sequence[Task], threaded: bool) -> Value:
        """A function that `launch` can call on each thread."""
        code, name = self.code, self.code.fresh("@task")

        def body() -> None:
            shared = Value(code, "%shared", "ptr")
            scratch = code.load(code.offset(shared, 1, "ptr"), "ptr") if self.scratch_bytes else None
            frame = Frame(code, code.load(shared, "ptr"), scratch, self.offsets)
            for task in tasks:
                if threaded:
                    _emit_share(frame, task)
                else:
                    task.emit(frame, 0, task.blocks)

        code.function(f"internal i32 {name}(i32 %id, i32 %count, ptr %shared)", body, "i32 0")
        return Value(code, name, "ptr")


def _batches(tasks: list[Task]) -> list[list[Task]]:
    return [tasks[start : start + 24] for start in range(0, len(tasks), 24)]


def _emit_share(frame: Frame, task: Task) -> None:
    code = frame.code
    thread, threads = (Value(code, name, "i32").convert("zext", "i64") for name in ("%id", "%count"))
    start = thread * task.blocks
    first, stop = start.binary("udiv", threads), (start + task.blocks).binary("udiv", threads)
    code.when(first < stop, lambda: task.emit(frame, first, stop))
