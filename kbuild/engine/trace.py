"""Where the time went."""

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

MAIN = "kbuild"


class Trace:
    def __init__(self, keep_events: bool) -> None:
        self.phases: defaultdict[str, float] = defaultdict(float)
        self._events: list[tuple[str, str, float, float, dict[str, Any]]] | None = [] if keep_events else None
        self._origin = time.time()

    @property
    def keeps_events(self) -> bool:
        return self._events is not None

    def add(self, lane: str, phase: str, start: float, seconds: float, **details: Any) -> None:
        self.phases[phase] += seconds
        if self._events is not None:
            self._events.append((lane, phase, start, seconds, details))

    @contextlib.contextmanager
    def phase(self, phase: str, **details: Any) -> Iterator[None]:
        start = time.time()
        yield
        self.add(MAIN, phase, start, time.time() - start, **details)

    def write(self, path: str) -> None:
        """In the Trace Event format, which Perfetto opens."""
        lanes: dict[str, int] = {MAIN: 0}
        events: list[dict[str, Any]] = []
        for lane, phase, start, seconds, details in self._events or ():
            name = f"{phase} {details['kernel']}" if "kernel" in details else phase
            times = {"ts": round((start - self._origin) * 1e6), "dur": int(seconds * 1e6)}
            place = {"pid": 1, "tid": lanes.setdefault(lane, len(lanes))}
            events.append({"name": name, "cat": phase, "ph": "X", **times, **place, "args": details})
        events += [
            {"name": "thread_name", "ph": "M", "pid": 1, "tid": n, "args": {"name": k}} for k, n in lanes.items()
        ]
        with open(path, "w") as file:
            file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
