"""Times CPU kernels against one another, and against copying their bytes."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kbuild.description import Description
from kbuild.reference.arrays import Array
from kbuild.reference.evaluation import results_of
from kbuild.runtime.loader import Kernel
from kbuild.verify.harness import Harness
from kbuild.verify.inputs import sample_inputs

_TURN_SECONDS = 0.001  # a turn repeats a kernel for at least this long
_TURNS = 10
_WARMING_CALLS = 4  # a large cache takes several passes to give up other data
_BUDGET_SECONDS = 0.5  # for each kernel; a slow one gets fewer turns, but at least two


class Timings(NamedTuple):
    seconds: list[float]  # of one call of each kernel, in its best turn
    floor: float  # of copying half of `moved_bytes`, which reads and writes that many in all
    moved_bytes: int  # of the tensors that the kernel touches, each counted once


def time_kernels(description: Description, libraries: Sequence[bytes], threads: int = 1) -> Timings:
    """The kernels take turns on the same buffers. A wrong one can kill the process: verify them first."""
    graph = description.graph
    assert graph is not None, "only a description with a graph has sample inputs"
    results = [output for output in graph.outputs if output.source]
    used = {x.id for op in graph.ops for x in op.inputs} | {x.id for x in results_of(graph)}
    used |= {graph.inputs[position].id for position in graph.writes}
    moved = sum(x.nbytes for x in graph.inputs if x.id in used) + sum(output.declared.nbytes for output in results)

    buffers = [_placed(tensor.nbytes) for tensor in (*graph.inputs, *(output.declared for output in graph.outputs))]
    for buffer, sample in zip(buffers, sample_inputs(graph)):
        buffer[:] = sample.reshape(-1).view(np.uint8)
    halves = [_placed(moved // 2), _placed(moved // 2)]
    with contextlib.ExitStack() as stack:
        harness = stack.enter_context(Harness(threads, callers=len(libraries) + 2))
        kernels = [stack.enter_context(Kernel(library, description.name)) for library in libraries]
        calls = [harness.caller(kernel, [buffer.ctypes.data for buffer in buffers]) for kernel in kernels]
        for threaded in range(min(2, threads)):
            words = [*(half.ctypes.data for half in halves), moved // 2, threaded]
            calls.append(harness.caller(harness.copier, words))
        best = _best_of_turns(calls)
    return Timings(best[: len(kernels)], min(best[len(kernels) :]), moved)


def _placed(size: int) -> Array:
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
