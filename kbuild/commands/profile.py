"""Works out where a program's steps went, from what the hook recorded in each of its processes."""

import bisect
import contextlib
import json
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kbuild.description import DescriptionError, parse
from kbuild.engine.trace import Trace
from kbuild.framework.hook.kbuild_recorder import EVENTS, RECORD
from kbuild.verify.floors import work_of
from kbuild.verify.timing import time_floors

FORMAT_VERSION = 1
_CLOCK_SLACK = 1e-4  # seconds; MindSpore's profiler goes by another clock
_EVENT = struct.Struct("=4q")


class Span(NamedTuple):
    name: str
    start: float  # seconds
    seconds: float
    stages: tuple[float, ...] = ()  # of a kernel: how long each took


class Stage(NamedTuple):
    name: str
    calls: int
    seconds: float


class Kernel(NamedTuple):
    name: str
    calls: int
    seconds: float  # of all the calls
    share: float
    floor: float | None  # seconds, for one call
    stages: list[Stage]  # the slowest first
    source: str  # the file and line of the function or cell that it was made from, if that is the program's own


class Op(NamedTuple):
    name: str
    calls: int
    seconds: float
    share: float


class Steps(NamedTuple):
    """Some runs of compiled graphs. A graph's first run counts only if no graph ran twice."""

    steps: int
    seconds: float  # of all the steps
    kernels: list[Kernel]
    ops: list[Op]  # MindSpore's own, by type
    between: float  # the seconds of the steps in which no kernel and no op ran

    def as_json(self) -> dict[str, Any]:
        kernels = [x._asdict() | {"stages": [stage._asdict() for stage in x.stages]} for x in self.kernels]
        return self._asdict() | {"kernels": kernels, "ops": [op._asdict() for op in self.ops]}


class Profile(NamedTuple):
    process: int
    threads: int
    total: Steps
    graphs: list[tuple[str, Steps]]  # each with its name, and the one that took longest first

    def as_json(self) -> dict[str, Any]:
        graphs = [{"name": name, **steps.as_json()} for name, steps in self.graphs]
        return {"process": self.process, "threads": self.threads, **self.total.as_json(), "graphs": graphs}


def read_profiles(folder: Path, trace: Trace) -> list[Profile]:
    """Every run, the first too, is added to `trace`."""
    return [_profile(path.parent, trace) for path in sorted(folder.glob(f"*/{RECORD}"))]


def _profile(folder: Path, trace: Trace) -> Profile:
    record = json.loads((folder / RECORD).read_bytes())
    runs = [Span(graph, start / 1e9, (stop - start) / 1e9) for graph, start, stop in record["runs"]]
    calls = sorted(_kernel_calls(folder, record["libraries"]), key=lambda span: span.start)
    ops = [op for op in _ops(folder, record["wall_clock"]) if not _is_around_kernel(op, calls)]
    ops.sort(key=lambda span: span.start)
    labels = {path: _stage_labels(path) for path in {call.name for call in calls}}
    _add_to_trace(trace, f"process {folder.name}", record["wall_clock"] / 1e9, runs, calls, ops, labels)

    steps, floors = _without_first_runs(runs), _floors(list(labels), record["threads"])

    places = {call.name: record["places"].get(run.name, "") for run in runs for call in _within(calls, [run])}

    def summed(some: list[Span]) -> Steps:
        own_calls, own_ops, total = _within(calls, some), _within(ops, some), _seconds(some)
        kernels = [
            Kernel(
                Path(path).stem,
                len(spans),
                seconds,
                seconds / total,
                floors.get(path),
                _stages(spans, labels[path]),
                places[path],
            )
            for path, spans in _by_name(own_calls).items()
            for seconds in [_seconds(spans)]
        ]
        others = [Op(name, len(x), _seconds(x), _seconds(x) / total) for name, x in _by_name(own_ops).items()]
        return Steps(len(some), total, kernels, others, max(0.0, total - _covered([*own_calls, *own_ops])))

    graphs = [(record["names"].get(phase, phase), summed(some)) for phase, some in _by_name(steps).items()]
    return Profile(int(folder.name), record["threads"], summed(steps), graphs)


def _kernel_calls(folder: Path, libraries: dict[str, str]) -> Iterator[Span]:
    """An event says that a kernel has done so many of its stages. 0 starts a call."""
    open_calls: dict[int, dict[int, float]] = {}

    def ended(plan: int) -> Iterator[Span]:
        times = open_calls.pop(plan, {})
        if len(times) > 1 and max(times) == len(times) - 1:
            stages = tuple(max(0.0, times[done + 1] - times[done]) for done in range(len(times) - 1))
            yield Span(libraries[str(plan)], times[0], max(times.values()) - times[0], stages)

    for plan, done, seconds, nanoseconds in _EVENT.iter_unpack((folder / EVENTS).read_bytes()):
        if not done:
            yield from ended(plan)
        open_calls.setdefault(plan, {})[done] = seconds + nanoseconds / 1e9
    for plan in list(open_calls):
        yield from ended(plan)


def _ops(folder: Path, wall_clock: int) -> Iterator[Span]:
    """MindSpore writes a line for each op: `scope/Type-op7;HostCpuOps;nanoseconds,milliseconds,0 ...`."""
    for path in folder.glob("cpu_op_execute_timestamp_*.txt"):
        for line in path.read_text(errors="replace").splitlines():
            name, _, runs = line.rsplit(";", 2)
            kind = re.sub(r"-op\d+$", "", name.rpartition("/")[2])
            for start, milliseconds, *_ in (run.split(",") for run in runs.split()):
                yield Span(kind, (int(start) - wall_clock) / 1e9, float(milliseconds) / 1e3)


def _is_around_kernel(op: Span, calls: list[Span]) -> bool:
    """MindSpore times kbuild's kernels too. Dynamic ones, the shortest, and other backends' are known only by that."""
    if not op.name.startswith("GraphKernel"):
        return False
    position = bisect.bisect_left(calls, op.start - _CLOCK_SLACK, key=lambda call: call.start)
    return position < len(calls) and calls[position].start <= op.start + op.seconds + _CLOCK_SLACK


def _without_first_runs(runs: list[Span]) -> list[Span]:
    counts, seen, steps = Counter(run.name for run in runs), set(), []
    for run in runs:
        if run.name in seen or max(counts.values()) == 1:
            steps.append(run)
        seen.add(run.name)
    return steps


def _within(spans: list[Span], steps: list[Span]) -> list[Span]:
    """`spans` are in the order of their starts."""

    def first_after(time: float) -> int:
        return bisect.bisect_left(spans, time, key=lambda span: span.start)

    return [span for step in steps for span in spans[first_after(step.start) : first_after(step.start + step.seconds)]]


def _seconds(spans: list[Span]) -> float:
    return sum(span.seconds for span in spans)


def _covered(spans: list[Span]) -> float:
    """Seconds in which at least one of them ran."""
    total = end = 0.0
    for span in sorted(spans, key=lambda span: span.start):
        stop = span.start + span.seconds
        total, end = total + max(0.0, stop - max(end, span.start)), max(end, stop)
    return total


def _by_name(spans: list[Span]) -> dict[str, list[Span]]:
    """The slowest first."""
    grouped = defaultdict(list)
    for span in spans:
        grouped[span.name].append(span)
    return dict(sorted(grouped.items(), key=lambda item: -_seconds(item[1])))


def _stage_labels(library: str) -> list[str]:
    try:
        return list(map(str, json.loads(Path(library).with_suffix(".json").read_bytes())["stages"]))
    except (OSError, ValueError, KeyError):
        return []  # the program has removed it


def _stages(calls: list[Span], labels: list[str]) -> list[Stage]:
    calls = [call for call in calls if len(call.stages) == len(labels)]  # one for any sizes is timed as a whole
    spans = [Span(label, 0, seconds) for call in calls for label, seconds in zip(labels, call.stages)]
    return [Stage(name, len(some), _seconds(some)) for name, some in _by_name(spans).items()]


def _floors(libraries: list[str], threads: int) -> dict[str, float]:
    works = {}
    for library in libraries:
        with contextlib.suppress(OSError, ValueError, DescriptionError):
            description = parse(Path(library).with_suffix(".info").read_bytes())
            if description.graph and not description.dynamic:
                works[library] = work_of(description.graph)
    return dict(zip(works, time_floors(list(works.values()), threads)))


def _add_to_trace(
    trace: Trace,
    lane: str,
    clock: float,
    runs: list[Span],
    calls: list[Span],
    ops: list[Span],
    labels: dict[str, list[str]],
) -> None:
    if not trace.keeps_events:
        return
    for run in runs:
        trace.add(f"{lane}: steps", "step", clock + run.start, run.seconds, graph=run.name)
    for op in ops:
        trace.add(f"{lane}: MindSpore's ops", op.name, clock + op.start, op.seconds)
    for call in calls:
        start = clock + call.start
        trace.add(f"{lane}: kernels", Path(call.name).stem, start, call.seconds)
        for label, seconds in zip(labels[call.name], call.stages):
            trace.add(f"{lane}: stages", label, start, seconds)
            start += seconds
