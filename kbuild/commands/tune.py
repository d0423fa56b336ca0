"""Measures other tilings for the stages of some kernels, and keeps those that are faster on this CPU.

Each trial is the whole kernel, with another pin for every stage that has one left. It takes turns with the usual
kernel, so that a stage is timed with the cache and the threads as its neighbours leave them.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

from kbuild.backends.native import NativeBackend
from kbuild.backends.registry import Registry
from kbuild.compiler import pipeline
from kbuild.compiler.alternatives import alternatives, pin_key
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes.pins import Pins
from kbuild.description import DescriptionError, Graph, parse
from kbuild.engine import models, sources
from kbuild.engine.request import Text
from kbuild.errors import KbuildError, SettingsError
from kbuild.settings import Settings
from kbuild.store.tunings import add_tunings

_LEAST_STAGE_SECONDS, _LEAST_SHARE = 2e-5, 0.004  # a shorter stage is lost in the noise
_LEAST_TURNS, _MOST_TURNS, _TURNS_SECONDS = 5, 41, 0.6
_WORTHWHILE = 0.97  # of the usual time


class Tuned(NamedTuple):
    name: str
    seconds: float | None = None  # of a call, as it is usually built
    speedup: float = 1.0
    trials: int = 0
    pins: Mapping[str, str] = {}  # for each stage that was tried, by its key; empty for the usual schedule
    error: str = ""  # why it could not be tuned


Progress = Callable[[str], None]


def tune(
    paths: Sequence[str],
    settings: Settings,
    seconds: float,
    threads: int,
    dims: Mapping[str, int] | None,
    progress: Progress,
) -> Iterator[Tuned]:
    """The kernels share the time by their estimated lengths. Each one's winners are kept as soon as it is done."""
    deadline, native = time.monotonic() + seconds, Registry.checked(settings)["native"]
    if not isinstance(native, NativeBackend) or not settings.local_cache:
        raise SettingsError("tuning needs the backend native, and a cache to keep its results in")
    if lack := native.host_lacks():
        raise SettingsError(f"kernels are tuned where they run, and {lack}")
    (cpu, _), target, waiting = native.host(), native.cpu_target, []
    for source in sources.find(paths):
        try:
            name, graph = _read(source, settings, dims)
            waiting.append((pipeline.program_of(graph, target).cycles + 1, name, graph))
        except (DescriptionError, KbuildError) as error:
            yield Tuned(sources.label(source), error=str(error))
    waiting.sort(key=lambda kernel: kernel[0])
    while waiting:
        share = waiting[-1][0] / sum(cycles for cycles, _, _ in waiting)
        (_, name, graph), now = waiting.pop(), time.monotonic()
        if now >= deadline:
            yield Tuned(name)
            continue
        with ProcessPoolExecutor(1) as apart:  # a kernel that crashes costs only its own result
            try:
                tuned = apart.submit(
                    _tune, name, graph, target, threads, now + (deadline - now) * share, progress
                ).result()
            except (BrokenProcessPool, MemoryError):
                tuned = Tuned(name, error="the timing crashed, or ran out of memory")
        if tuned.pins:
            add_tunings(settings.local_cache, cpu, tuned.pins)
        yield tuned


def _read(
    source: str | Text | sources.Unreadable, settings: Settings, dims: Mapping[str, int] | None
) -> tuple[str, Graph]:
    description = parse(
        models.built_text(source, settings, dims) if isinstance(source, str) else sources.contents(source)
    )
    if description.graph is None:
        raise KbuildError(description.unsupported)
    if description.dynamic:
        raise KbuildError("its sizes are unknown; --dim gives them")
    return description.name, description.graph


class _Kernel:
    def __init__(
        self,
        name: str,
        graph: Graph,
        target: Target,
        pins: Mapping[str, str],
        load: Callable[[bytes, int], Callable[[], list[float]]],
    ) -> None:
        self.program = pipeline.program_of(graph, target, Pins(by_stage=pins))
        library = pipeline.emit_static(name, graph, self.program, target).compiled()[".so"]
        self._call, keys = (
            load(library, len(self.program.steps)),
            {x.stage: pin_key(x.stage) for x in self.program.stages},
        )
        own = ({keys[stage] for stage in step.stages} for step in self.program.steps)
        self._keys = [some.pop() if len(some) == 1 else "" for some in own]

    def seconds(self) -> dict[str, float]:
        """Of one call, by the stage's key. Steps that several stages share count under an empty one."""
        found: dict[str, float] = defaultdict(float)
        for key, seconds in zip(self._keys, self._call()):
            found[key] += seconds
        return found


def _total(seconds: dict[str, float]) -> float:
    return sum(seconds.values())


def _ratios(trial: _Kernel, usual: _Kernel) -> dict[str, float]:
    """The trial's time over the usual one's for each stage, as the median of the turns."""
    trial.seconds()
    turns, end = list[tuple[dict[str, float], dict[str, float]]](), time.monotonic() + _TURNS_SECONDS
    while len(turns) < _LEAST_TURNS or (len(turns) < _MOST_TURNS and time.monotonic() < end):
        turns.append((trial.seconds(), usual.seconds()))
    timed = [key for key in turns[0][0] if all(old[key] for _, old in turns)]
    return {key: statistics.median(new[key] / old[key] for new, old in turns) for key in timed}


def _tune(name: str, graph: Graph, target: Target, threads: int, deadline: float, progress: Progress) -> Tuned:
    from kbuild.verify.step_timer import StepTimer

    if pipeline.program_of(graph, target).cycles < _LEAST_STAGE_SECONDS * 1e9:
        return Tuned(name)
    load, started = StepTimer(name, graph, threads).loaded, time.monotonic()
    usual = _Kernel(name, graph, target, {}, load)
    each = time.monotonic() - started + _TURNS_SECONDS  # of a trial
    times = min((usual.seconds() for _ in range(3)), key=_total)
    least = max(_LEAST_STAGE_SECONDS, _LEAST_SHARE * _total(times))
    stages = {key: x for x in usual.program.stages if times[key := pin_key(x.stage)] >= least}
    untried = {key: alternatives(stage, target) for key, stage in stages.items()}
    best, trials, most = dict[str, tuple[float, str]](), 0, max(map(len, untried.values()), default=0)
    while trials < most and (started := time.monotonic()) + 2 * each < deadline:  # the last is for the winners
        progress(f"{name}: trial {trials + 1} of {most}")
        pins = {key: names[trials] for key, names in untried.items() if trials < len(names)}
        ratios = _ratios(_Kernel(name, graph, target, pins, load), usual)
        for key, pin in pins.items():
            best[key] = min(best.get(key, (_WORTHWHILE, "")), (ratios.get(key, 1.0), pin))
        trials, each = trials + 1, time.monotonic() - started
    winners, speedup = {key: pin for key, (_, pin) in best.items() if pin}, 1.0
    if winners:  # the best of several noisy times looks better than it is, so each must win again
        ratios = _ratios(_Kernel(name, graph, target, winners, load), usual)
        winners = {key: pin for key, pin in winners.items() if ratios.get(key, 1.0) < _WORTHWHILE}
        speedup = _total(times) / (_total(times) - sum(times[key] * (1 - ratios[key]) for key in winners))
    return Tuned(name, _total(times), speedup, trials, dict.fromkeys(best, "") | winners)
