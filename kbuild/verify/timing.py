"""Times CPU kernels against one another, and against their floors."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kbuild.description import Description
from kbuild.reference.arrays import Array
from kbuild.runtime.loader import Kernel, Sizes
from kbuild.verify.floors import Work, work_of
from kbuild.verify.harness import Harness
from kbuild.verify.inputs import sample_inputs

_TURN_SECONDS = 0.001  # a turn repeats a kernel for at least this long
_TURNS = 10
_WARMING_CALLS = 4  # a large cache takes several passes to give up other data
_LARGEST_COPY = 1 << 28
_BUDGET_SECONDS = 0.5  # for each kernel; a slow one gets fewer turns, but at least two


class Timings(NamedTuple):
    seconds: list[float]  # of one call of each kernel, in its best turn
    floor: float  # see `floors`
    moved_bytes: int  # of the tensors that the kernel touches, each counted once


def time_kernels(
    description: Description, libraries: Sequence[bytes], threads: int = 1, dynamic: Sequence[bytes] = ()
) -> Timings:
    """The kernels take turns on the same buffers. A wrong one can kill the process: verify them first.

    Those in `dynamic` were built for unknown sizes, and their times come last.
    """
    graph = description.graph
    assert graph is not None, "only a description with a graph has sample inputs"
    work = work_of(graph)
    tensors = (*graph.inputs, *(output.declared for output in graph.outputs))
    buffers, sizes = [placed(tensor.nbytes) for tensor in tensors], Sizes([tensor.shape for tensor in tensors])
    for buffer, sample in zip(buffers, sample_inputs(graph)):
        buffer[:] = sample.reshape(-1).view(np.uint8)
    halves = [placed(work.bytes // 2), placed(work.bytes // 2)]
    with contextlib.ExitStack() as stack:
        harness = stack.enter_context(Harness(threads, callers=len(libraries) + len(dynamic) + 3))
        kernels = [stack.enter_context(Kernel(library, description.name)) for library in libraries]
        kernels += [stack.enter_context(Kernel(library, description.name, dynamic=True)) for library in dynamic]
        calls = [harness.caller(kernel, [*(x.ctypes.data for x in buffers), sizes.address]) for kernel in kernels]
        best = _best_of_turns([*calls, *_copies(harness, halves, work.bytes, threads)])
        arithmetic = work.flops and work.flops / _peak_flops(harness)
    return Timings(best[: len(kernels)], max(arithmetic, min(best[len(kernels) :])), work.bytes)


def time_floors(works: Sequence[Work], threads: int) -> list[float]:
    """Bytes are moved at the speed of a copy of about their size."""
    sizes = [min(_LARGEST_COPY, 1 << work.bytes.bit_length()) for work in works]
    halves = [placed(max(sizes, default=0) // 2) for _ in range(2)]
    with Harness(threads, callers=2 * len(set(sizes)) + 1) as harness:
        peak = _peak_flops(harness)
        speeds = {size: size / min(_best_of_turns(_copies(harness, halves, size, threads))) for size in set(sizes)}
    return [max(work.flops / peak, work.bytes / speeds[size]) for work, size in zip(works, sizes)]


def _copies(harness: Harness, halves: Sequence[Array], moved: int, threads: int) -> list[Callable[[int], None]]:
    """A copy of half as many bytes reads and writes that many in all. It is tried with threads and without."""
    words = [*(half.ctypes.data for half in halves), moved // 2]
    return [harness.caller(harness.copier, [*words, threaded]) for threaded in range(min(2, threads))]


def _peak_flops(harness: Harness) -> float:
    zeros = np.zeros(64, np.uint8)
    (seconds,) = _best_of_turns([harness.caller(harness.multiplier, [zeros.ctypes.data])])
    return harness.multiplier_flops / seconds


def placed(size: int) -> Array:
    """Bytes that start 16 past a multiple of 512, as MindSpore's tensors do."""
    block = np.ones(size + 512, np.uint8)
    start = (16 - block.ctypes.data) % 512
    return block[start : start + size]


def _best_of_turns(calls: Sequence[Callable[[int], None]]) -> list[float]:
    def seconds(call: Callable[[int], None], times: int) -> float:
        start = time.perf_counter()
        call(times)
        return (time.perf_counter() - start) / times

    repeats, best = [], []
    for call in calls:
        times = 1
        while (each := seconds(call, times)) * times < _TURN_SECONDS:
            times *= 4
        repeats.append(times)
        best.append(each)
    for turn in range(_TURNS):
        # Both ways round, or one kernel would always find the data that the one before it brought into the cache.
        for position, call in list(enumerate(calls))[:: -1 if turn % 2 else 1]:
            if turn == 0 or turn * best[position] < _BUDGET_SECONDS:
                if best[position] < 10 * _TURN_SECONDS:
                    call(_WARMING_CALLS)
                best[position] = min(best[position], seconds(call, repeats[position]))
    return best
