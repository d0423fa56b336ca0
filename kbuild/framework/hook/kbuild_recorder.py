"""Records, for `kbuild run --profile`, when each graph, each of MindSpore's ops and each kernel's steps ran."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import json
import mmap
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from .kbuild_compiling import Compiler, Graph
from .kbuild_runtime import Event, Runtime, address_of

RECORD, EVENTS = "record.json", "events"
MOST_RUNS = 1000  # of graphs; MindSpore's profiler keeps every op's time in memory
_MOST_EVENTS = 1 << 22


class Recorder:
    def __init__(self, folder: str, compiler: Compiler, runtime: Runtime, threads: int) -> None:
        self._folder, self._state, self._threads = os.path.join(folder, str(os.getpid())), runtime.state, threads
        self._core, self._library, self._owner = compiler.core, runtime.library, os.getpid()
        self._runs: list[tuple[str, int, int]] = []
        self._stop_profiler: Any = None
        self._names: dict[str, str] = {}  # of the graphs, by their phases
        self._places: dict[str, str] = {}  # in the program, likewise
        self._awaits_backward = ""  # the phase of a `jit` function that has run inside an eager gradient
        self._wait, self._records_gradient = self._core.eager_state()
        compiler.watchers.append(self._naming)
        self._core.around_graph_runs(self._timed)
        self._core.around_eager_backward(self._around_backward)

    @contextlib.contextmanager
    def _naming(self, graph: Graph) -> Iterator[None]:
        shapes = ", ".join(str(list(x.shape)) for x in graph.arguments if hasattr(x, "asnumpy"))
        self._names[graph.phase], self._places[graph.phase] = f"{graph.name}({shapes})", graph.place
        yield

    def _around_backward(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            forward, self._awaits_backward = self._awaits_backward, ""
            if not forward:
                return run_backward(*arguments)
            self._names[phase := f"{forward}.backward"] = (
                f"the backward pass through {self._names.get(forward, forward)}"
            )
            try:
                return self._timed(phase, (), lambda: run_backward(*arguments))
            finally:
                self._awaits_backward = ""

        return timed

    def timed_trace(self, name: str, place: str, run: Callable[[], Any]) -> Any:
        phase = f"trace.{name}.{place}"
        self._names[phase], self._places[phase] = f"the trace of {name}", place
        return self._timed(phase, (), run)

    def _timed(self, phase: str, inputs: object, run: Callable[[], Any]) -> Any:
        if len(self._runs) >= MOST_RUNS or os.getpid() != self._owner:
            return run()
        if not self._stop_profiler:
            self._start()
        if self._records_gradient():
            self._awaits_backward = phase
        self._wait()  # eager ops, and some graphs, run behind the program's back
        started = time.monotonic_ns()
        result = run()
        self._wait()
        self._runs.append((phase, started, time.monotonic_ns()))
        if len(self._runs) >= MOST_RUNS:
            self._finish()
        return result

    def _start(self) -> None:
        os.makedirs(self._folder, exist_ok=True)
        self._events = mmap.mmap(-1, _MOST_EVENTS * ctypes.sizeof(Event), mmap.MAP_PRIVATE)
        state = self._state
        state.events, state.event_limit = ctypes.addressof(ctypes.c_char.from_buffer(self._events)), _MOST_EVENTS
        state.observe = address_of(self._library, "kbuild_observe")
        self._stop_profiler = self._core.start_profiler(self._folder)
        atexit.register(self._finish)

    def _finish(self) -> None:
        if not self._state.observe or os.getpid() != self._owner or not os.path.isdir(self._folder):
            return
        self._state.observe = None
        self._stop_profiler()
        events = self._events[: min(self._state.event_count, _MOST_EVENTS) * ctypes.sizeof(Event)]
        plans = set(memoryview(events).cast("q")[:: ctypes.sizeof(Event) // 8])
        with open(os.path.join(self._folder, EVENTS), "wb") as file:
            file.write(events)
        record = {
            "runs": sorted(self._runs, key=lambda run: run[1]),
            "names": self._names,
            "places": self._places,
            "libraries": {plan: _library_at(plan) for plan in plans},
            "threads": self._threads,
            "wall_clock": time.time_ns() - time.monotonic_ns(),  # MindSpore's profiler goes by that one
        }
        with open(os.path.join(self._folder, RECORD), "w") as file:
            json.dump(record, file)


def _library_at(address: int) -> str:
    """Its absolute path, which the loader knows only if it was given so."""
    with open("/proc/self/maps", "rb") as lines:
        for line in lines:
            fields = line.rstrip(b"\n").split(maxsplit=5)
            start, stop = (int(bound, 16) for bound in fields[0].split(b"-"))
            if start <= address < stop and len(fields) == 6:
                return os.fsdecode(fields[5]).removesuffix(" (deleted)")
    return ""
