"""Schedules every stage, and gathers the tasks into the functions that a kernel runs one after the other."""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from kbuild.compiler.cpu import empty_stages, schedules
from kbuild.compiler.cpu.frame import Frame, Task
from kbuild.compiler.cpu.plan import MOST_THREADS
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.stages import Stage, points_of, signature
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import FUNCTION_LINES, Code, Value
from kbuild.compiler.llvm.index_math import Index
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
    places: Sequence[int] = ()  # see `_Writer._place`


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


class _Run(NamedTuple):
    """Tasks that one thread does in order, or that threads share with no wait between them."""

    works: list[_Work]
    threads: int


def _movable(works: Iterable[_Work]) -> list[Buffer]:
    """The buffers that lie elsewhere for an equal task, each as often as it is named."""
    return [x for work in works for x in work.task.buffers if not x.is_private and x.values is None]


def _key_of(run: _Run) -> Hashable:
    """Equal for runs that can have the same code."""
    numbers: dict[Buffer, int] = {}
    pattern = tuple(numbers.setdefault(buffer, len(numbers)) for buffer in _movable(run.works))
    constants = tuple(repr(x.values) for work in run.works for x in work.task.buffers)
    return tuple(work.key for work in run.works), run.threads, pattern, constants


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


def _pieces_for(works: list[_Work]) -> int:
    return larger(1, smaller(_in_units(_PIECE_CYCLES, works), min(work.task.most_pieces for work in works)))


def _is_long(*works: _Work) -> bool:
    return any(work.task.cycles > _PIECE_CYCLES and not isinstance(work.stage, Nest) for work in works)


def _runs_of(phases: list[list[_Work]], most_threads: int) -> list[_Run]:
    runs = [_Run([], 1)]
    for phase in phases:
        threads = smaller(most_threads, _threads_for(phase))
        runs[-1].works.extend(work for work in phase if threads == 1 or work.task.blocks == 1)
        if threads != 1:
            runs += [_Run([work for work in phase if work.task.blocks != 1], threads), _Run([], 1)]
    return [run for run in runs if run.works] or runs[:1]


class _Writer:
    def __init__(self, code: Code, phases: list[list[_Work]], prefix: str) -> None:
        self.code, self._prefix = code, prefix
        self.steps: list[Step] = []
        self._lay_out(phases)
        self._functions: dict[Hashable, str] = {}
        shared = [work for phase in phases if _threads_for(phase) != 1 for work in phase if work.task.blocks != 1]
        self.shared_ticks = sum(work.ticks for work in shared)
        with_room = larger(_LEAST_THREADS, _PRIVATE_BYTES // larger(1, self.private_bytes))
        most = larger(1, smaller(1, self.shared_ticks // LAUNCH_TICKS) * smaller(MOST_THREADS, with_room))
        self.worthwhile_threads = larger(1, smaller(most, _in_units(_WAKING_CYCLES, shared)))
        self.block_dim = min(2**31 - 1, max(hint(work.task.blocks) for work in shared)) if most != 1 else 1
        self._add_runs(_runs_of(phases, most))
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

    def _place(self, buffer: Buffer) -> int:
        """Its offset in the shared workspace, or minus its index in `%arguments`, which start with the callbacks."""
        return self._offsets[buffer] if buffer.argument is None else -1 - buffer.argument

    def _placed_pointer(self, number: int) -> Value:
        code = self.code
        place = code.load(code.offset(Value(code, "%places", "ptr"), number, "i64"), "i64")
        argument = code.load(code.offset(Value(code, "%arguments", "ptr"), (-place).intrinsic("smax", 1), "ptr"), "ptr")
        return (place < 0).select(argument, code.offset(Value(code, "%shared", "ptr"), place, "i8"))

    def _add_runs(self, runs: list[_Run]) -> None:
        """Equal runs, such as those of equal layers, share their functions. Each has its own table of places."""
        keys = [_key_of(run) if len(runs) > 1 else None for run in runs]
        distinct, copies = dict(zip(keys, runs)), Counter(keys)
        self._repeats = Counter(work.key for run in distinct.values() for work in run.works)
        functions: dict[Hashable, list[tuple[str, int]]] = {}
        for key, run in zip(keys, runs):
            if key not in functions:
                functions[key] = self._write_run(run, copies[key] > 1)
            works = iter(run.works)
            for name, length in functions[key]:
                taken = list(itertools.islice(works, length))
                places = list(map(self._place, dict.fromkeys(_movable(taken)))) if copies[key] > 1 else []
                pieces = _pieces_for(taken) if run.threads != 1 else 1
                self.steps.append(Step(name, run.threads, pieces, [work.stage for work in taken], places))

    def _write_run(self, run: _Run, is_placed: bool) -> list[tuple[str, int]]:
        """Its functions, each with the number of tasks that it does."""
        waiting, first = run.works[::-1], len(self.steps)
        functions: list[tuple[str, int]] = []
        while waiting or not functions:
            name, before = f"{self._prefix}{first + len(functions)}", len(waiting)
            header = f"void @{name}(ptr %arguments, ptr %shared, ptr %private, i64 %share, i64 %shares, ptr %places)"
            self.code.function(header, lambda: self._emit_step(waiting, run.threads, is_placed))
            functions.append((name, before - len(waiting)))
        return functions

    def _emit_step(self, waiting: list[_Work], threads: int, is_placed: bool) -> None:
        """Takes tasks from the end of `waiting` until its function is long enough."""
        limit, work = self.code.length + FUNCTION_LINES, None
        placed: dict[Buffer, Value] = {}
        frame = Frame(self.code, lambda buffer: placed.get(buffer) or self._pointer(buffer), self._functions)
        # A long task has a step to itself, so that its threads' shares and a profile are its own.
        while waiting and self.code.length < limit and not (work and _is_long(work, waiting[-1])):
            work = waiting.pop()
            for buffer in _movable([work]) if is_placed else ():
                if buffer not in placed:
                    placed[buffer] = self._placed_pointer(len(placed))
            if threads != 1:
                self._emit_share(work, frame)
            else:
                self._emit(work, frame, 0, work.task.blocks)

    def _emit_share(self, work: _Work, frame: Frame) -> None:
        share, shares = (Value(self.code, name, "i64") for name in ("%share", "%shares"))
        start = share * work.task.blocks
        bounds = [start, start + work.task.blocks]

        def divided() -> list[Value]:
            return [x.binary("udiv", shares) for x in bounds]

        # A branch costs LLVM time. It pays only for unknown sizes, where a call may be so small that a division counts.
        first, stop = divided() if is_known(work.task.blocks) else self.code.when(shares > 1, divided, bounds)
        self.code.only_if(first < stop, lambda: self._emit(work, frame, first, stop))

    def _emit(self, work: _Work, frame: Frame, first: Index, stop: Index) -> None:
        if self._repeats[work.key] == 1 or work.task.cycles < _SMALL_TASK_CYCLES:
            work.task.emit(frame, first, stop)
        else:
            work.task.call(work.key, frame, first, stop)
