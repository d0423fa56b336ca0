"""What the servers and the hooks of one run did, added up for its last line."""

import json
import os
from collections import defaultdict
from typing import Any

_FUSION_OFF = "graph-kernel fusion was off, and --fuse turns it on"
_TOO_LATE = "MindSpore's own server built the kernels, because kbuild was attached after it had started"
_NO_GRAPH = "no graph was compiled, and fusion needs graph mode or mindspore.jit"
_NO_MINDSPORE = "MindSpore was not imported by any Python that kept PYTHONPATH"


class Tally:
    """A file in memory, which every process forked from this one can add to."""

    def __init__(self) -> None:
        memory = os.memfd_create("kbuild-tally")
        self._file = os.open(f"/proc/self/fd/{memory}", os.O_RDWR | os.O_APPEND)
        os.close(memory)

    def add(self, kind: str, value: str | float) -> None:
        os.write(self._file, json.dumps([kind, value]).encode() + b"\n")

    def summary(self) -> str:
        events: dict[str, list[Any]] = defaultdict(list)
        for event in os.pread(self._file, os.fstat(self._file).st_size, 0).splitlines():
            kind, value = json.loads(event)
            events[kind].append(value)
        counted: set[str] = set()
        counts = {}
        # Several ranks may meet one kernel. It counts once, as the first of these.
        for kind in ("built", "cached", "failed", "in place"):
            counts[kind] = len(set(events[kind]) - counted)
            counted.update(events[kind])
        line = (
            f"kbuild: {counts['built']} built, {counts['cached']} cached, {counts['in place']} already in place, "
            f"{counts['failed']} failed in {sum(events['seconds']):.2f} s"
        )
        notes = set(events["note"])
        if "late" in notes:
            return f"{line}; {_TOO_LATE}"
        if "fused" in notes or (events["built"] + events["cached"] and "unfused" not in notes):
            return line
        return f"{line}; {_FUSION_OFF if 'unfused' in notes else _NO_GRAPH if notes else _NO_MINDSPORE}"
