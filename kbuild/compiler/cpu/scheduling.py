"""Chooses a schedule for every stage, and gathers the tasks into steps with their threads and workspace."""

import functools
import itertools
from collections.abc import Iterable, Iterator

from kbuild.compiler.cpu import empty_stages, schedules
from kbuild.compiler.cpu.plan import MOST_THREADS
from kbuild.compiler.cpu.program import Program, Scheduled, StageTask, Step
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.stages import Stage, points_of, signature
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes import plan_memory
from kbuild.compiler.passes.pins import NO_PINS, Pins
from kbuild.description.sizes import hint, is_known, larger, smaller, surely_at_least

_TICKS = 1 << 12  # in a cycle, so that the time for one point of a stage is a whole number
LAUNCH_TICKS = 16_000 * _TICKS  # less work than this is done before other threads have woken
_WAKING_CYCLES = 40_000  # for each thread, in the middle of a model, where it may be asleep
_THREAD_CYCLES = 3_000  # for each thread that is already running
_SHARE_CYCLES = 200_000  # a thread with more work than this has several shares
# A step has fewer threads if their buffers would take more addresses than this. Only a thread that runs takes memory.
_PRIVATE_BYTES, _LEAST_THREADS = 128 << 20, 64

Wave = list[StageTask]  # tasks that do not depend on one another


def schedule_program(levels: list[list[Stage]], target: Target, pins: Pins = NO_PINS) -> Program:
    stages: list[Scheduled] = []
    waves: list[Wave] = []
    is_alone = len(levels) == 1 and len(levels[0]) == 1
    for level in levels:
        sequences = []
        for stage in level:
            shape = None if is_alone and not pins.by_stage else signature(stage)
            context = Context(target, pins.for_stage(shape))
            stages.append(empty_stages.guarded(schedules.choose(stage, context), target))
            sequences.append([StageTask(stage, task, (shape, n)) for n, task in enumerate(stages[-1].tasks)])
        waves += [list(filter(None, wave)) for wave in itertools.zip_longest(*sequences)]
    offsets, shared_bytes = plan_memory.place([_buffers(wave, is_private=False) for wave in waves])
    private: dict[int, int] = {}  # the bytes of each task, by its `id`
    for x in itertools.chain.from_iterable(waves):
        own, private[id(x)] = plan_memory.place([_buffers([x], is_private=True)])
        offsets |= own
    threads = list(map(_threads_for, waves))
    ticks = sum(_ticks(x) for wave, n in zip(waves, threads) if n != 1 for x in wave if x.task.blocks != 1)
    most = larger(1, smaller(1, ticks // LAUNCH_TICKS) * MOST_THREADS)
    most_private = functools.reduce(larger, set(private.values()), 0)
    steps = [
        _step(tasks, count, functools.reduce(larger, (private[id(x)] for x in tasks), 0), most_private)
        for tasks, count in _grouped(waves, [smaller(most, n) for n in threads])
    ]
    most = max(step.threads for step in steps) if all(is_known(step.threads) for step in steps) else most
    all_private = functools.reduce(larger, dict.fromkeys(step.threads * step.private_bytes for step in steps))
    worthwhile = larger(1, smaller(most, ticks // (_WAKING_CYCLES * _TICKS)))
    return Program(
        levels, stages, steps, offsets, shared_bytes, most_private, shared_bytes + all_private, ticks, most, worthwhile
    )


def _buffers(tasks: Iterable[StageTask], is_private: bool) -> list[Buffer]:
    return [buffer for x in tasks for buffer in x.task.buffers if buffer.is_private == is_private]


def _ticks(x: StageTask) -> int:
    """Its time, which is a size of its own if the stage's are unknown."""
    points = points_of(x.stage)
    if is_known(points):
        return round(x.task.cycles * _TICKS)
    return points * round(x.task.cycles * _TICKS / hint(points))


def _in_units(cycles: int, tasks: Iterable[StageTask]) -> int:
    """How many times the tasks take so many cycles."""
    return sum(map(_ticks, tasks)) // (cycles * _TICKS)


def _threads_for(wave: Wave) -> int:
    divisible = [x for x in wave if x.task.blocks != 1]
    blocks = functools.reduce(larger, (x.task.blocks for x in divisible), 1)
    return larger(1, smaller(blocks, _in_units(_THREAD_CYCLES, divisible)))


def _grouped(waves: list[Wave], threads: list[int]) -> Iterator[tuple[list[StageTask], int]]:
    """The tasks and the threads of each step. A long task has a step to itself, and so a profile of its own."""
    groups: list[tuple[list[StageTask], int]] = [([], 1)]
    for wave, count in zip(waves, threads):
        groups[-1][0].extend(x for x in wave if count == 1 or x.task.blocks == 1)
        if count != 1:
            groups += [([x for x in wave if x.task.blocks != 1], count), ([], 1)]
    if not waves:
        yield groups[0]
    for tasks, count in groups:
        for _, some in itertools.groupby(tasks, lambda x: _is_long(x) and id(x)):
            yield list(some), count


def _is_long(x: StageTask) -> bool:
    return x.task.cycles > _SHARE_CYCLES and not isinstance(x.stage, Nest)


def _step(tasks: list[StageTask], threads: int, private_bytes: int, most_private: int) -> Step:
    if threads == 1:
        return Step(tasks, 1, 1, private_bytes)
    threads = smaller(threads, max(_LEAST_THREADS, _PRIVATE_BYTES // max(1, hint(private_bytes))))
    shares = larger(1, smaller(_in_units(_SHARE_CYCLES, tasks), min(x.task.most_shares for x in tasks)))
    # With one distance in all steps, each thread's buffers stay in its own cache.
    is_affordable = private_bytes != 0 and surely_at_least(_PRIVATE_BYTES, threads * most_private)
    return Step(tasks, threads, shares, most_private if is_affordable else private_bytes)
