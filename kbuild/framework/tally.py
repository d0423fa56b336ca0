"""What the servers and the hooks of one run did, added up for its last line."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from kbuild.framework.hook.kbuild_link import EACH_SIZE, NO_PLAN, TRACES

_FUSION_OFF = "graph-kernel fusion was off, and --fuse turns it on"
_NO_GRAPH = "no graph was compiled: the program called no cell, no gradient and no mindspore.jit function"
_NO_MINDSPORE = "MindSpore was not imported by any Python that kept PYTHONPATH"
# What the hook can note of a program in which less was fused than its user would expect.
_CAUSES = {
    "late": "MindSpore's own server built the kernels, because kbuild was attached after it had started",
    "eager": "much of the time went to ops that ran one by one, in eager mode",
    "unknown sizes": "ops on unknown sizes were left out, and the flag --enable_dynamic_shape_fusion takes them in",
}
_MOST_NAMED_OPS = 3
_READ_ONLY = "the kernel folder is read-only, so no kernel could be added; MS_COMPILER_CACHE_PATH moves it"


class Tally:
    """A file in memory, which every process forked from this one can add to."""

    def __init__(self) -> None:
        memory = os.memfd_create("kbuild-tally")
        self._file = os.open(f"/proc/self/fd/{memory}", os.O_RDWR | os.O_APPEND)
        os.close(memory)

    def add(self, kind: str, value: str | float) -> None:
        os.write(self._file, json.dumps([kind, value]).encode() + b"\n")

    def events(self) -> dict[str, list[Any]]:
        events: dict[str, list[Any]] = defaultdict(list)
        for event in os.pread(self._file, os.fstat(self._file).st_size, 0).splitlines():
            kind, value = json.loads(event)
            events[kind].append(value)
        return events

    def summary(self) -> str:
        events = self.events()
        counted: set[str] = set()
        counts = {}
        # Several ranks may meet one kernel. It counts once, as the first of these.
        for kind in ("built", "cached", "failed", "left unfused", "in place"):
            counts[kind] = len(set(events[kind]) - counted)
            counted.update(events[kind])
        parts = [
            f"kbuild: {counts['built']} built, {counts['cached']} cached, {counts['in place']} already in place, "
            f"{counts['failed']} failed in {sum(events['seconds']):.2f} s"
        ]
        if kernels := counts["built"] + counts["cached"] + counts["in place"]:
            verified = len(set(events["verified"]))
            parts.append(f"{verified} verified, {kernels - verified} unverified")
        if counts["left unfused"]:
            parts.append(f"{counts['left unfused']} left unfused, as asked")
        parts += [f"for {count}, {miss}" for miss, count in Counter(events["miss"]).most_common(1)]
        return "; ".join([*parts, *_shares(events), *_causes(events)])


def _shares(events: dict[str, list[Any]]) -> Iterator[str]:
    """How much of the program's graphs is kbuild's, and why not the rest."""
    fused, refusals = 0, Counter[tuple[str, str]]()
    for count, refused in map(json.loads, events["ops"]):
        fused += count
        for name, cause, number in refused:
            refusals[name, cause] += number
    if fused or refusals:
        named = ", ".join(f"{name} {cause}" for (name, cause), _ in refusals.most_common(_MOST_NAMED_OPS))
        more = ", and more" * (len(refusals) > _MOST_NAMED_OPS)
        yield f"{fused:,} of {fused + refusals.total():,} ops are in kernels" + f" ({named}{more})" * bool(named)
    if causes := [note.removeprefix(NO_PLAN) for note in events["note"] if note.startswith(NO_PLAN)]:
        yield f"a graph was left to MindSpore's pass, since it {causes[0]}"
    if causes := [note.removeprefix(EACH_SIZE) for note in events["note"] if note.startswith(EACH_SIZE)]:
        yield f"a step needs a compile for each size, since it {causes[0].partition('; --dim')[0]}"
    if traces := [json.loads(note.removeprefix(TRACES)) for note in events["note"] if note.startswith(TRACES)]:
        compiled, eager = (sum(trace[position] for trace in traces) for position in (0, 1))
        why = "".join([f" ({cause})" for trace in traces for cause in trace[2]][:1])
        yield f"{compiled:,} of {compiled + eager:,} traces of eager code ran compiled{why}"


def _causes(events: dict[str, list[Any]]) -> Iterator[str]:
    notes, has_new = set(events["note"]), bool(events["built"] + events["cached"])
    yield from (cause for note, cause in _CAUSES.items() if note in notes)
    if "read-only" in notes and (events["failed"] or not events["in place"]):
        yield _READ_ONLY
    if not {"late", "fused"} & notes and ("unfused" in notes or not has_new):
        yield _FUSION_OFF if "unfused" in notes else _NO_GRAPH if notes else _NO_MINDSPORE
