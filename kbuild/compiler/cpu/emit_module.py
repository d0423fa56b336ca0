"""Schedules every stage, and gathers the tasks into the functions that a kernel runs one after the other."""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from kbuild.compiler.cpu import empty_stages, schedules
from kbuild.compiler.cpu.frame import Frame, Task
from kbuild.compiler.cpu.plan import MOST_THREADS
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.stages import Stage, points_of, signature
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import FUNCTION_LINES, Code, Value
from kbuild.compiler.llvm.index_math import Index, quotient
from kbuild.compiler.passes import plan_memory
from kbuild.description.sizes import hint, is_known, larger, smaller

_TICKS = 1 << 12  # in a cycle, so that the time for one point of a stage is a whole number
LAUNCH_TICKS = 16_000 * _TICKS  # less work than this is done before other threads have woken
_WAKING_CYCLES = 40_000  # for each thread, in the middle of a model, where it may be asleep
_SHARE_CYCLES = 3_000  # for each thread that is already running
_PIECE_CYCLES = 200_000  # a longer share is cut into pieces, so that a fast thread can take some from a slow one
_PRIVATE_BYTES, _LEAST_THREADS = 16 << 20, 12  # fewer threads than the most are used if their buffers would need more
_SMALL_TASK_CYCLES = 2_000  # a call would cost more than a copy of its code


class Step(NamedTuple):
    name: str  # of its function; see `plan.Step`
    threads: int
    pieces: int
    stages: list[Stage]  # those that it does a part of


class Program(NamedTuple):
    """Where the stages have unknown sizes, so may its numbers."""

    steps: list[Step]
    shared_bytes: int
    private_bytes: int
    shared_ticks: int  # the time of the work that threads could share
    threads: int  # the most that any step can use
    worthwhile_threads: int
    schedules: list[str]
    block_dim: int  # the most blocks that one step shares out
    cycles: float  # an estimate for one thread


class _Work(NamedTuple):
    task: Task
    stage: Stage
    key: Hashable  # equal for tasks that differ only in their buffers

    @property
    def ticks(self) -> int:
        """Its time, which is a size of its own if the stage's are unknown."""
        points = points_of(self.stage)
        if is_known(points):
            return round(self.task.cycles * _TICKS)
        return points * round(self.task.cycles * _TICKS / hint(points))


def _in_units(cycles: int, works: Iterable[_Work]) -> int:
    """How many times the tasks take so many cycles."""
    return sum(work.ticks for work in works) // (cycles * _TICKS)


def write_program(code: Code, levels: list[list[Stage]], pinned: str | None = None, prefix: str = "step") -> Program:
    """The names of its steps' functions start with `prefix`."""
    target = code.target
    names: set[str] = set()
    phases: list[list[_Work]] = []  # the tasks of one phase do not depend on one another
    is_alone = len(levels) == 1 and len(levels[0]) == 1
    for stages in levels:
        sequences = []
        for stage in stages:
            name, tasks = schedules.choose(stage, target, pinned)
            tasks = empty_stages.guarded(stage, tasks, target)
            names.add(name)
            shape = None if is_alone else signature(stage)
            sequences.append([_Work(task, stage, (shape, position)) for position, task in enumerate(tasks)])
        phases += [list(filter(None, phase)) for phase in itertools.zip_longest(*sequences)]
    writer = _Writer(code, phases, prefix)
    return Program(
        writer.steps,
        writer.shared_bytes,
        writer.private_bytes,
        writer.shared_ticks,
        writer.threads,
        writer.worthwhile_threads,
        sorted(names),
        writer.block_dim,
        sum(work.task.cycles for phase in phases for work in phase),
    )


def _threads_for(phase: list[_Work]) -> int:
    divisible = [work for work in phase if work.task.blocks != 1]
    blocks = functools.reduce(larger, (work.task.blocks for work in divisible), 1)
    return larger(1, smaller(blocks, _in_units(_SHARE_CYCLES, divisible)))


def _is_long(*works: _Work) -> bool:
    return any(work.task.cycles > _PIECE_CYCLES and not isinstance(work.stage, Nest) for work in works)


class _Writer:
    def __init__(self, code: Code, phases: list[list[_Work]], prefix: str) -> None:
        self.code, self._prefix = code, prefix
        self.steps: list[Step] = []
        self._lay_out(phases)
        self._repeats = Counter(work.key for phase in phases for work in phase)
        self._functions: dict[Hashable, str] = {}
        shared = [work for phase in phases if _threads_for(phase) != 1 for work in phase if work.task.blocks != 1]
        self.shared_ticks = sum(work.ticks for work in shared)
        with_room = larger(_LEAST_THREADS, _PRIVATE_BYTES // larger(1, self.private_bytes))
        most = larger(1, smaller(1, self.shared_ticks // LAUNCH_TICKS) * smaller(MOST_THREADS, with_room))
        self.worthwhile_threads = larger(1, smaller(most, _in_units(_WAKING_CYCLES, shared)))
        self.block_dim = min(2**31 - 1, max(hint(work.task.blocks) for work in shared)) if most != 1 else 1
        serial: list[_Work] = []
        for phase in phases:
            threads = smaller(most, _threads_for(phase))
            if threads == 1:
                serial += phase
                continue
            self._add_steps(serial + [work for work in phase if work.task.blocks == 1], 1)
            self._add_steps([work for work in phase if work.task.blocks != 1], threads)
            serial = []
        self._add_steps(serial, 1)
        if not self.steps:
            self._add_step([], 1)
        known = all(is_known(step.threads) for step in self.steps)
        self.threads = max(step.threads for step in self.steps) if known else most

    def _lay_out(self, phases: list[list[_Work]]) -> None:
        used = [[buffer for work in phase for buffer in work.task.buffers] for phase in phases]
        self._offsets, self.shared_bytes = plan_memory.place([[x for x in some if not x.is_private] for some in used])
        self.private_bytes = 0
        for work in itertools.chain.from_iterable(phases):
            offsets, size = plan_memory.place([[buffer for buffer in work.task.buffers if buffer.is_private]])
            self._offsets |= offsets
            self.private_bytes = larger(self.private_bytes, size)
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
        code, name = self.code, f"{self._prefix}{len(self.steps)}"
        taken: list[_Work] = []

        def body() -> None:
            limit = code.length + FUNCTION_LINES
            # A long task has a step to itself, so that its threads' shares and a profile are its own.
            while waiting and code.length < limit and not (taken and _is_long(taken[-1], waiting[-1])):
                taken.append(waiting.pop())
                if threads != 1:
                    self._emit_share(taken[-1])
                else:
                    self._emit(taken[-1], 0, taken[-1].task.blocks)

        code.function(f"void @{name}(ptr %arguments, ptr %shared, ptr %private, i64 %share, i64 %shares)", body)
        pieces = smaller(_in_units(_PIECE_CYCLES, taken), min(x.task.most_pieces for x in taken)) if threads != 1 else 1
        self.steps.append(Step(name, threads, larger(1, pieces), [work.stage for work in taken]))

    def _emit_share(self, work: _Work) -> None:
        share, shares = (Value(self.code, name, "i64") for name in ("%share", "%shares"))
        start = share * work.task.blocks
        bounds = [start, start + work.task.blocks]
        first, stop = self.code.when(shares > 1, lambda: [quotient(x, shares) for x in bounds], bounds)
        self.code.only_if(first < stop, lambda: self._emit(work, first, stop))

    def _emit(self, work: _Work, first: Index, stop: Index) -> None:
        frame = Frame(self.code, self._pointer, self._functions)
        if self._repeats[work.key] == 1 or work.task.cycles < _SMALL_TASK_CYCLES:
            work.task.emit(frame, first, stop)
        else:
            work.task.call(work.key, frame, first, stop)
