"""Times each step of a static kernel, on the threads that run a model's kernels."""

import contextlib
import ctypes
import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from kbuild.description import Graph
from kbuild.framework.hook.kbuild_runtime import Event, Runtime, address_of
from kbuild.runtime import services
from kbuild.verify.inputs import sample_inputs
from kbuild.verify.timing import placed


@functools.cache
def _runtime() -> Runtime:
    runtime = Runtime(services.library())
    runtime.state.observe = address_of(runtime.library, "kbuild_observe")
    return runtime


class StepTimer:
    """It takes over the process's runtime, and a wrong kernel can kill the process: use it in one of its own."""

    def __init__(self, name: str, graph: Graph, threads: int) -> None:
        self._name, self._runtime = name, _runtime()
        self._runtime.use_threads(threads, flushes_subnormals=True)
        self._buffers = [placed(x.nbytes) for x in (*graph.inputs, *(output.declared for output in graph.outputs))]
        for buffer, sample in zip(self._buffers, sample_inputs(graph)):
            buffer[:] = sample.reshape(-1).view(np.uint8)

    def loaded(self, library: bytes, steps: int) -> Callable[[], list[float]]:
        """A function that calls the kernel once, and gives each step's seconds."""
        with tempfile.TemporaryDirectory(prefix="kbuild-tune-") as folder:
            Path(folder, "kernel.so").write_bytes(library)
            call = self._runtime.kernel(f"{folder}/kernel.so", self._name)
        events, state = (Event * (steps + 1))(), self._runtime.state

        def timed() -> list[float]:
            state.events, state.event_limit, state.event_count = ctypes.addressof(events), len(events), 0
            with contextlib.suppress(RuntimeError):  # a made-up index may be out of range, but every step has run
                call([buffer.ctypes.data for buffer in self._buffers])
            moments = sorted(event.seconds + event.nanoseconds / 1e9 for event in events)
            return [later - earlier for earlier, later in itertools.pairwise(moments)]

        return timed
