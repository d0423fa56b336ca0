"""Schedules every stage, and gathers the tasks into the functions that a kernel runs one after the other."""

import itertools
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from kbuild.compiler.cpu import schedules
from kbuild.compiler.cpu.frame import Frame, Task
from kbuild.compiler.cpu.plan import MOST_THREADS
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.stages import Stage, signature
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import FUNCTION_LINES, Code, Value
from kbuild.compiler.llvm.index_math import Index
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes import plan_memory

_LAUNCH_CYCLES = 16_000  # less work than this is done before other threads have woken
_WAKING_CYCLES = 40_000  # for each thread, in the middle of a model, where it may be asleep
_SHARE_CYCLES = 3_000  # for each thread that is already running
_PIECE_CYCLES = 200_000  # a longer share is cut into pieces, so that a fast thread can take some from a slow one
_PRIVATE_BYTES, _LEAST_THREADS = 16 << 20, 16  # fewer threads than the most are used if their buffers would need more
_SMALL_TASK_CYCLES = 2_000  # a call would cost more than a copy of its code


class Step(NamedTuple):
    name: str  # of its function; see `plan.Step`
    threads: int
    pieces: int
    stages: list[Stage]  # those that it does a part of


class Program(NamedTuple):
    ir: str
    steps: list[Step]
    shared_bytes: int
    private_bytes: int
    worthwhile_threads: int
    schedules: list[str]
    block_dim: int  # the most blocks that one step shares out
    cycles: float  # an estimate for one thread


class _Work(NamedTuple):
    task: Task
    stage: Stage
    key: Hashable  # equal for tasks that differ only in their buffers


def write_program(levels: list[list[Stage]], target: Target, pinned: str | None = None) -> Program:
    names: set[str] = set()
    phases: list[list[_Work]] = []  # the tasks of one phase do not depend on one another
    is_alone = len(levels) == 1 and len(levels[0]) == 1
    for stages in levels:
        sequences = []
        for stage in stages:
            name, tasks = schedules.choose(stage, target, pinned)
            names.add(name)
            shape = None if is_alone else signature(stage)
            sequences.append([_Work(task, stage, (shape, position)) for position, task in enumerate(tasks)])
        phases += [list(filter(None, phase)) for phase in itertools.zip_longest(*sequences)]
    writer = _Writer(Code(target), phases)
    return Program(
        writer.code.text(),
        writer.steps,
        writer.shared_bytes,
        writer.private_bytes,
        writer.worthwhile_threads,
        sorted(names),
        writer.block_dim,
        sum(work.task.cycles for phase in phases for work in phase),
    )


def _threads_for(phase: list[_Work]) -> int:
    divisible = [work.task for work in phase if work.task.blocks > 1]
    blocks, cycles = max((task.blocks for task in divisible), default=1), sum(task.cycles for task in divisible)
    return max(1, min(blocks, int(cycles / _SHARE_CYCLES)))


def _is_long(*works: _Work) -> bool:
    return any(work.task.cycles > _PIECE_CYCLES and not isinstance(work.stage, Nest) for work in works)


class _Writer:
    def __init__(self, code: Code, phases: list[list[_Work]]) -> None:
        self.code = code
        self.steps: list[Step] = []
        self._lay_out(phases)
        self._repeats = Counter(work.key for phase in phases for work in phase)
        self._functions: dict[Hashable, str] = {}
        shared = [work.task for phase in phases if _threads_for(phase) > 1 for work in phase if work.task.blocks > 1]
        cycles = sum(task.cycles for task in shared)
        with_room = max(_LEAST_THREADS, _PRIVATE_BYTES // max(1, self.private_bytes))
        most = 1 if cycles < _LAUNCH_CYCLES else min(MOST_THREADS, with_room)
        self.worthwhile_threads = max(1, min(most, int(cycles / _WAKING_CYCLES)))
        self.block_dim = min(2**31 - 1, max(task.blocks for task in shared)) if most > 1 else 1
        serial: list[_Work] = []
        for phase in phases:
            threads = min(most, _threads_for(phase))
            if threads == 1:
                serial += phase
                continue
            self._add_steps(serial + [work for work in phase if work.task.blocks == 1], 1)
            self._add_steps([work for work in phase if work.task.blocks > 1], threads)
            serial = []
        self._add_steps(serial, 1)
        if not self.steps:
            self._add_step([], 1)

    def _lay_out(self, phases: list[list[_Work]]) -> None:
        used = [[buffer for work in phase for buffer in work.task.buffers] for phase in phases]
        self._offsets, self.shared_bytes = plan_memory.place([[x for x in some if not x.is_private] for some in used])
        self.private_bytes = 0
        for work in itertools.chain.from_iterable(phases):
            offsets, size = plan_memory.place([[buffer for buffer in work.task.buffers if buffer.is_private]])
            self._offsets |= offsets
            self.private_bytes = max(self.private_bytes, size)
        buffers = dict.fromkeys(itertools.chain.from_iterable(used))
        self._tables = {x: conversions.table(self.code, x.values, x.dtype) for x in buffers if x.values is not None}

    def _pointer(self, buffer: Buffer) -> Value:
        code = self.code
        if buffer.argument is not None:  # the first argument is the callbacks
            return code.load(code.offset(Value(code, "%arguments", "ptr"), 1 + buffer.argument, "ptr"), "ptr")
        workspace = Value(code, "%private" if buffer.is_private else "%shared", "ptr")
        return self._tables.get(buffer) or code.offset(workspace, self._offsets[buffer], "i8")

    def _add_steps(self, works: list[_Work], threads: int) -> None:
        waiting = works[::-1]
        while waiting:
            self._add_step(waiting, threads)

    def _add_step(self, waiting: list[_Work], threads: int) -> None:
        """Takes tasks from the end of `waiting` until its function is long enough."""
        code, name = self.code, f"step{len(self.steps)}"
        taken: list[_Work] = []

        def body() -> None:
            limit = code.length + FUNCTION_LINES
            # A long task has a step to itself, so that its threads' shares and a profile are its own.
            while waiting and code.length < limit and not (taken and _is_long(taken[-1], waiting[-1])):
                taken.append(waiting.pop())
                if threads > 1:
                    self._emit_share(taken[-1])
                else:
                    self._emit(taken[-1], 0, taken[-1].task.blocks)

        code.function(f"void @{name}(ptr %arguments, ptr %shared, ptr %private, i64 %share, i64 %shares)", body)
        pieces = int(sum(work.task.cycles for work in taken) / _PIECE_CYCLES) if threads > 1 else 1
        pieces = min([pieces, *(work.task.most_pieces for work in taken)])
        self.steps.append(Step(name, threads, max(1, pieces), [work.stage for work in taken]))

    def _emit_share(self, work: _Work) -> None:
        share, shares = (Value(self.code, name, "i64") for name in ("%share", "%shares"))
        start = share * work.task.blocks
        first, stop = start.binary("udiv", shares), (start + work.task.blocks).binary("udiv", shares)
        self.code.only_if(first < stop, lambda: self._emit(work, first, stop))

    def _emit(self, work: _Work, first: Index, stop: Index) -> None:
        frame = Frame(self.code, self._pointer, self._functions)
        if self._repeats[work.key] == 1 or work.task.cycles < _SMALL_TASK_CYCLES:
            work.task.emit(frame, first, stop)
        else:
            work.task.call(work.key, frame, first, stop)
