"""Schedules every stage, and gathers the tasks into the functions that a kernel runs one after the other."""

import itertools
from typing import NamedTuple

from kbuild.compiler.cpu import schedules
from kbuild.compiler.cpu.frame import Frame, Task
from kbuild.compiler.cpu.target import Target
from kbuild.compiler.ir.nest import Stage
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import FUNCTION_LINES, Code, Value
from kbuild.compiler.passes import plan_memory

_PARALLEL_CYCLES = 16_000  # less work than this is done before other threads have woken


class Program(NamedTuple):
    """A serial function is `f(arguments, workspace)`. One for `launch` gets that pair through its `data`."""

    ir: str
    steps: list[tuple[str, bool]]  # each function, and whether it runs on every thread
    scratch_bytes: int
    schedules: list[str]
    block_dim: int  # the most blocks that one launch shares out


def write_program(levels: list[list[Stage]], target: Target, pinned: str | None = None) -> Program:
    names: set[str] = set()
    phases: list[list[Task]] = []  # the tasks of one phase do not depend on one another
    for stages in levels:
        chosen = [schedules.choose(stage, target, pinned) for stage in stages]
        names.update(name for name, _ in chosen)
        phases += [list(filter(None, tasks)) for tasks in itertools.zip_longest(*(tasks for _, tasks in chosen))]
    writer = _Writer(Code(target), phases)
    return Program(writer.code.text(), writer.steps, writer.scratch_bytes, sorted(names), writer.block_dim)


class _Writer:
    def __init__(self, code: Code, phases: list[list[Task]]) -> None:
        self.code = code
        self.steps: list[tuple[str, bool]] = []
        self.block_dim = 1
        used = [[buffer for task in tasks for buffer in task.buffers] for tasks in phases]
        self._offsets, self.scratch_bytes = plan_memory.place(used)
        buffers = dict.fromkeys(itertools.chain.from_iterable(used))
        self._tables = {x: conversions.table(code, x.values, x.dtype) for x in buffers if x.values is not None}
        serial: list[Task] = []
        for tasks in phases:
            threaded = [task for task in tasks if task.blocks > 1]
            if sum(task.cycles for task in threaded) < _PARALLEL_CYCLES:
                serial += tasks
                continue
            self._functions(serial + [task for task in tasks if task.blocks == 1], threaded=False)
            self._functions(threaded, threaded=True)
            serial = []
            self.block_dim = min(2**31 - 1, max(self.block_dim, *(task.blocks for task in threaded)))
        self._functions(serial, threaded=False)
        if not self.steps:
            self._function([], threaded=False)

    def _functions(self, tasks: list[Task], threaded: bool) -> None:
        waiting = tasks[::-1]
        while waiting:
            self._function(waiting, threaded)

    def _function(self, waiting: list[Task], threaded: bool) -> None:
        """Takes tasks from the end of `waiting` until it is long enough."""
        code, name = self.code, f"step{len(self.steps)}"
        self.steps.append((name, threaded))

        def body() -> None:
            arguments, scratch = Value(code, "%arguments", "ptr"), Value(code, "%scratch", "ptr")
            if threaded:
                shared = Value(code, "%shared", "ptr")
                arguments, scratch = code.load(shared, "ptr"), code.load(code.offset(shared, 1, "ptr"), "ptr")
            frame, limit = Frame(arguments, scratch, self._offsets, self._tables), code.length + FUNCTION_LINES
            while waiting and code.length < limit:
                task = waiting.pop()
                if threaded:
                    _emit_share(frame, task)
                else:
                    task.emit(frame, 0, task.blocks)

        if threaded:
            code.function(f"i32 @{name}(i32 %id, i32 %count, ptr %shared)", body, "i32 0")
        else:
            code.function(f"void @{name}(ptr %arguments, ptr %scratch)", body)


def _emit_share(frame: Frame, task: Task) -> None:
    code = frame.code
    thread, threads = (Value(code, name, "i32").convert("zext", "i64") for name in ("%id", "%count"))
    start = thread * task.blocks
    first, stop = start.binary("udiv", threads), (start + task.blocks).binary("udiv", threads)
    code.only_if(first < stop, lambda: task.emit(frame, first, stop))
