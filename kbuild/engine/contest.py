"""One kernel's way through its backends, as a generator that asks for jobs and is told how they ended."""

import hashlib
import json
import os
from collections.abc import Generator, Mapping
from typing import NamedTuple

from kbuild.backends.registry import Registry
from kbuild.engine import selectors
from kbuild.engine.plan import Kernel
from kbuild.engine.recipes import Recipes
from kbuild.engine.report import Candidate
from kbuild.engine.task import Outcome, kind_of

DUPLICATE = "duplicate"  # the status of a variant that came out the same as an earlier candidate
_WORTHWHILE = 0.97  # of the first candidate's time; less than this is more than noise


class Ask(NamedTuple):
    """For a compile; or, with `files`, for a verdict or for timings."""

    backend: str
    key: str  # empty if the answer is not cached
    byproducts: Mapping[str, bytes]
    files: Mapping[str, bytes] | None = None
    timing: bool = False

    @property
    def kind(self) -> str:
        return kind_of(self.backend, self.files, self.timing)


class Answer(NamedTuple):
    outcome: Outcome
    cached: bool = False
    verified: bool = False


class Entrant:
    """A backend's part in a contest."""

    __slots__ = ("answer", "backend", "block_dim", "call_seconds", "family", "key", "reason", "status", "verdict")

    def __init__(self, backend: str, key: str, answer: Answer) -> None:
        self.backend, self.key, self.answer = backend, key, answer
        self.status = answer.outcome.status if answer.outcome.status in ("built", "refused") else "failed"
        self.reason = answer.outcome.reason
        self.block_dim: int | None = None
        self.family = backend  # without the name of a variant
        self.call_seconds: float | None = None
        self.verdict: Outcome | None = None

    @property
    def library(self) -> bytes:
        return self.answer.outcome.files.get(".so", b"")

    def candidate(self) -> Candidate:
        outcome = self.answer.outcome
        measures = (round(outcome.seconds, 5), outcome.memory, self.answer.cached, self.call_seconds)
        return Candidate(self.backend, self.status, self.reason, self.block_dim, *measures)


class Decision(NamedTuple):
    entrants: list[Entrant]
    winner: Entrant | None
    consulted: int  # how many of the route's backends had a part in it
    fault: str = ""  # that is no backend's
    timing: Entrant | None = None

    @property
    def is_provisional(self) -> bool:
        """Whether a job was cut short, so that another try might have another winner."""
        jobs = [*self.entrants, *filter(None, [self.timing])]
        return any(job.answer.outcome.status in ("crashed", "stopped") for job in jobs)


Contest = Generator[Ask, Answer, Decision]


def contest(kernel: Kernel, recipes: Recipes, registry: Registry, verify: bool) -> Contest:
    route = kernel.route
    if route.select == "fastest" and route.process != "cpu":
        return Decision(
            [], None, 0, f"--select fastest runs kernels on this host's CPU, and this is for {route.process}"
        )
    entrants: list[Entrant] = []
    byproducts: dict[str, bytes] = {}
    for consulted, backend in enumerate(route.backends, 1):
        entrant = yield from _enter(backend, kernel, byproducts, recipes, registry)
        if entrant.answer.outcome.status == "invalid":
            return Decision(entrants, None, consulted, entrant.reason)
        entrants.append(entrant)
        if route.select == "fastest" and entrant.status != "refused":
            for variant in registry.variants(backend):
                entrants.append((yield from _enter(f"{backend}:{variant}", kernel, byproducts, recipes, registry)))
        byproducts = {**byproducts, **entrant.answer.outcome.byproducts}
        if route.select == "first" and entrant.status == "built" and (yield from _stands(entrant, verify)):
            entrant.status, entrant.reason = "won", "is the first that built it"
            return Decision(entrants, entrant, consulted)
        if route.after_refusal_only and entrant.status != "refused":
            break
    if route.select == "fastest":
        winner, timing = yield from _fastest(entrants)
        return Decision(entrants, winner, consulted, timing=timing)
    return Decision(entrants, (yield from _largest(entrants, verify)), consulted)


def _enter(
    backend: str, kernel: Kernel, byproducts: Mapping[str, bytes], recipes: Recipes, registry: Registry
) -> Generator[Ask, Answer, Entrant]:
    targets, process = registry[backend].targets, kernel.route.process
    if process in targets:
        key = recipes.job_key(backend, kernel.route, kernel.source.digest, byproducts)
        fault = recipes.faults.get(backend)
        answer = Answer(Outcome("failed", fault)) if fault else (yield Ask(backend, key, byproducts))
    else:
        key, answer = "", Answer(Outcome("refused", other_device(targets, process)))
    entrant = Entrant(backend, key, answer)
    entrant.family = registry.split(backend)[0]
    if entrant.status == "built":
        try:
            entrant.block_dim = selectors.block_dim(answer.outcome.files, process)
        except selectors.UnusableError as error:
            entrant.status, entrant.reason = "failed", str(error)
    return entrant


def other_device(targets: frozenset[str], process: str) -> str:
    hint = "; --target cpu builds it for this host" if "cpu" in targets else ""
    return f"builds for {', '.join(sorted(targets))}, and this is for {process}{hint}"


def _stands(entrant: Entrant, verify: bool) -> Generator[Ask, Answer, bool]:
    if not verify:
        return True
    if entrant.answer.verified:
        entrant.verdict = Outcome("verified")
        return True
    verdict = (yield Ask(entrant.backend, "", {}, entrant.answer.outcome.files)).outcome
    if verdict.status in ("wrong", "crashed"):
        ran = "" if verdict.status == "wrong" else "when it was run, "
        entrant.status, entrant.reason = "wrong", f"built a wrong kernel: {ran}{verdict.reason}"
        verdict = verdict._replace(status="wrong")
    elif verdict.status != "verified":
        verdict = verdict._replace(status="not verified")
    entrant.verdict = verdict
    return verdict.status != "wrong"


def _largest(entrants: list[Entrant], verify: bool) -> Generator[Ask, Answer, Entrant | None]:
    winner = None
    for position in selectors.by_block_dim([entrant.block_dim for entrant in entrants]):
        if entrants[position].status == "built" and (yield from _stands(entrants[position], verify)):
            winner = entrants[position]
            break
    best = winner.block_dim if winner else None
    losers = [entrant for entrant in entrants if entrant.status == "built" and entrant is not winner]
    for loser in losers:
        rule = "ties with a later backend's" if loser.block_dim == best else f"is less than {best or 1}"
        loser.status, loser.reason = "lost", f"its blockDim of {loser.block_dim} {rule}"
    if winner:
        tied = any(loser.block_dim == best for loser in losers)
        why = "is the last with the largest blockDim" if tied else "has the largest blockDim"
        winner.status, winner.reason = "won", why if losers else "is the only one that built it"
    return winner


def _fastest(entrants: list[Entrant]) -> Generator[Ask, Answer, tuple[Entrant | None, Entrant | None]]:
    """The winner, and the job that timed the candidates."""
    sound, libraries = [], set()
    for entrant in (entrant for entrant in entrants if entrant.status == "built"):
        if entrant.library in libraries and entrant.family != entrant.backend:
            entrant.status = DUPLICATE
        elif (yield from _stands(entrant, True)):
            sound.append(entrant)
        libraries.add(entrant.library)
    if not sound:
        return None, None
    winner, timing = sound[0], None
    timed = [entrant for entrant in sound if entrant.verdict and entrant.verdict.status == "verified"]
    why = "is the only sound candidate" if len(sound) == 1 else "is the first, and the candidates cannot be run here"
    if len(timed) > 1 and timed[0] is winner:
        parts = ["timing", len(os.sched_getaffinity(0)), *(entrant.key for entrant in timed)]
        key = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
        answer = yield Ask(winner.backend, key, {}, {entrant.backend: entrant.library for entrant in timed}, True)
        timing = Entrant("", key, answer)
        why = f"is the first, and the candidates were not timed: {timing.reason}"
        if timing.status == "built":
            seconds: list[float] = json.loads(answer.outcome.files[".json"])
            for entrant, one in zip(timed, seconds):
                entrant.call_seconds = one
            if min(seconds) < _WORTHWHILE * seconds[0]:
                winner = timed[seconds.index(min(seconds))]
            why = "is the fastest" if winner.call_seconds == min(seconds) else "is the first, and within 3% of the best"
    for entrant in sound:
        ratio = entrant.call_seconds and winner.call_seconds and entrant.call_seconds / winner.call_seconds
        entrant.status, entrant.reason = "lost", f"takes {ratio:.2f} of the winner's time" if ratio else "was not timed"
    winner.status, winner.reason = "won", why
    return winner, timing
