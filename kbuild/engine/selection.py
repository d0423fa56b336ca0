"""One kernel's way through its backends, as a generator that asks for jobs and is told how they ended."""

import hashlib
import json
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

from kbuild import machine
from kbuild.backends.registry import Registry
from kbuild.engine import product_checks
from kbuild.engine.cache_keys import Recipes
from kbuild.engine.jobs import Outcome, kind_of
from kbuild.engine.plan import StaleKernel
from kbuild.engine.report import Candidate

DUPLICATE = "duplicate"  # the status of a variant that came out the same as an earlier candidate
_WORTHWHILE = 0.97  # of the first candidate's time; less than this is more than noise


class JobRequest(NamedTuple):
    """For a compile; or, with `files`, for a verdict or for timings."""

    backend: str
    key: str  # empty if the answer is not cached
    byproducts: Mapping[str, bytes]
    files: Mapping[str, bytes] | None = None
    timing: bool = False
    role: str = ""  # see `Task`
    data: bytes = b""  # for a role

    @property
    def kind(self) -> str:
        return kind_of(self.backend, self.files, self.timing, self.role)


class JobResult(NamedTuple):
    outcome: Outcome
    cached: bool = False
    verified: bool = False


class Attempt:
    """A backend's part in a contest."""

    __slots__ = (
        "answer",
        "backend",
        "block_dim",
        "call_seconds",
        "family",
        "key",
        "reason",
        "status",
        "verdict",
        "warning",
    )

    def __init__(self, backend: str, key: str, answer: JobResult) -> None:
        self.backend, self.key, self.answer = backend, key, answer
        self.status = answer.outcome.status if answer.outcome.status in ("built", "refused") else "failed"
        self.reason = answer.outcome.reason
        self.block_dim: int | None = None
        self.family = backend  # without the name of a variant
        self.call_seconds: float | None = None
        self.verdict: Outcome | None = None
        self.warning = ""

    @property
    def library(self) -> bytes:
        return self.answer.outcome.files.get(".so", b"")

    def candidate(self) -> Candidate:
        outcome = self.answer.outcome
        measures = (round(outcome.seconds, 5), outcome.memory, self.answer.cached, self.call_seconds)
        return Candidate(self.backend, self.status, self.reason, self.block_dim, *measures)


class Decision(NamedTuple):
    attempts: list[Attempt]
    winner: Attempt | None
    consulted: int  # how many of the route's backends had a part in it
    fault: str = ""  # that is no backend's
    timing: Attempt | None = None

    @property
    def is_provisional(self) -> bool:
        """Whether a job was cut short, so that another try might have another winner."""
        jobs = [*self.attempts, *filter(None, [self.timing])]
        return any(job.answer.outcome.status in ("crashed", "stopped") for job in jobs)


Selection = Generator[JobRequest, JobResult, Decision]


def select_product(kernel: StaleKernel, recipes: Recipes, registry: Registry, verify: bool) -> Selection:
    route = kernel.route
    if route.select == "fastest" and route.process != "cpu":
        return Decision(
            [], None, 0, f"--select fastest runs kernels on this host's CPU, and this is for {route.process}"
        )
    attempts: list[Attempt] = []
    byproducts: dict[str, bytes] = {}
    for consulted, backend in enumerate(route.backends, 1):
        attempt = yield from _attempt(backend, kernel, byproducts, recipes, registry)
        if attempt.answer.outcome.status == "invalid":
            return Decision(attempts, None, consulted, attempt.reason)
        attempts.append(attempt)
        if route.select == "fastest" and attempt.status != "refused":
            for variant in registry.variants(backend):
                attempts.append((yield from _attempt(f"{backend}:{variant}", kernel, byproducts, recipes, registry)))
        byproducts = {**byproducts, **attempt.answer.outcome.byproducts}
        if route.select == "first" and attempt.status == "built" and (yield from _passes_verification(attempt, verify)):
            attempt.status, attempt.reason = "won", "is the first that built it"
            return Decision(attempts, attempt, consulted)
        if route.after_refusal_only and attempt.status != "refused":
            break
    if route.select == "fastest":
        winner, timing = yield from _fastest(attempts)
        return Decision(attempts, winner, consulted, timing=timing)
    return Decision(attempts, (yield from _largest(attempts, verify)), consulted)


def _attempt(
    backend: str, kernel: StaleKernel, byproducts: Mapping[str, bytes], recipes: Recipes, registry: Registry
) -> Generator[JobRequest, JobResult, Attempt]:
    targets, process = registry[backend].targets, kernel.route.process
    if process in targets:
        key = recipes.job_key(backend, kernel.route, kernel.source.digest, byproducts)
        fault = recipes.faults.get(backend)
        answer = JobResult(Outcome("failed", fault)) if fault else (yield JobRequest(backend, key, byproducts))
    else:
        key, answer = "", JobResult(Outcome("refused", other_device(targets, process)))
    attempt = Attempt(backend, key, answer)
    attempt.family = registry.split(backend)[0]
    if attempt.status == "built":
        try:
            files, attempt.block_dim, attempt.warning = product_checks.checked(answer.outcome.files, process)
            attempt.answer = answer._replace(outcome=answer.outcome._replace(files=files))
        except product_checks.UnusableError as error:
            attempt.status, attempt.reason = "failed", str(error)
    return attempt


def other_device(targets: frozenset[str], process: str) -> str:
    hint = "; --target cpu builds it for this host" if "cpu" in targets else ""
    return f"builds for {', '.join(sorted(targets))}, and this is for {process}{hint}"


def _passes_verification(attempt: Attempt, verify: bool) -> Generator[JobRequest, JobResult, bool]:
    if not verify:
        return True
    if attempt.answer.verified:
        attempt.verdict = Outcome("verified")
        return True
    verdict = (yield JobRequest(attempt.backend, "", {}, attempt.answer.outcome.files)).outcome
    if verdict.status in ("wrong", "crashed"):
        ran = "" if verdict.status == "wrong" else "when it was run, "
        attempt.status, attempt.reason = "wrong", f"built a wrong kernel: {ran}{verdict.reason}"
        verdict = verdict._replace(status="wrong")
    elif verdict.status != "verified":
        verdict = verdict._replace(status="not verified")
    attempt.verdict = verdict
    return verdict.status != "wrong"


def _largest(attempts: list[Attempt], verify: bool) -> Generator[JobRequest, JobResult, Attempt | None]:
    winner = None
    for position in _by_block_dim([attempt.block_dim for attempt in attempts]):
        if attempts[position].status == "built" and (yield from _passes_verification(attempts[position], verify)):
            winner = attempts[position]
            break
    best = winner.block_dim if winner else None
    losers = [attempt for attempt in attempts if attempt.status == "built" and attempt is not winner]
    for loser in losers:
        rule = "ties with a later backend's" if loser.block_dim == best else f"is less than {best or 1}"
        loser.status, loser.reason = "lost", f"its blockDim of {loser.block_dim} {rule}"
    if winner:
        tied = any(loser.block_dim == best for loser in losers)
        why = "is the last with the largest blockDim" if tied else "has the largest blockDim"
        winner.status, winner.reason = "won", why if losers else "is the only one that built it"
    return winner


def _fastest(attempts: list[Attempt]) -> Generator[JobRequest, JobResult, tuple[Attempt | None, Attempt | None]]:
    """The winner, and the job that timed the candidates."""
    sound, libraries = [], set()
    for attempt in (attempt for attempt in attempts if attempt.status == "built"):
        if attempt.library in libraries and attempt.family != attempt.backend:
            attempt.status = DUPLICATE
        elif (yield from _passes_verification(attempt, True)):
            sound.append(attempt)
        libraries.add(attempt.library)
    if not sound:
        return None, None
    winner, timing = sound[0], None
    timed = [attempt for attempt in sound if attempt.verdict and attempt.verdict.status == "verified"]
    why = "is the only sound candidate" if len(sound) == 1 else "is the first, and the candidates cannot be run here"
    if len(timed) > 1 and timed[0] is winner:
        parts = ["timing", machine.usable_cores(), *(attempt.key for attempt in timed)]
        key = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
        answer = yield JobRequest(
            winner.backend, key, {}, {attempt.backend: attempt.library for attempt in timed}, True
        )
        timing = Attempt("", key, answer)
        why = f"is the first, and the candidates were not timed: {timing.reason}"
        if timing.status == "built":
            seconds: list[float] = json.loads(answer.outcome.files[".json"])
            for attempt, one in zip(timed, seconds):
                attempt.call_seconds = one
            if min(seconds) < _WORTHWHILE * seconds[0]:
                winner = timed[seconds.index(min(seconds))]
            why = "is the fastest" if winner.call_seconds == min(seconds) else "is the first, and within 3% of the best"
    for attempt in sound:
        ratio = attempt.call_seconds and winner.call_seconds and attempt.call_seconds / winner.call_seconds
        attempt.status, attempt.reason = "lost", f"takes {ratio:.2f} of the winner's time" if ratio else "was not timed"
    winner.status, winner.reason = "won", why
    return winner, timing


def _by_block_dim(block_dims: Sequence[int | None]) -> list[int]:
    """The positions of the candidates that can win, best first: the largest, and the later of equals."""
    able = [(blocks, position) for position, blocks in enumerate(block_dims) if blocks is not None and blocks >= 1]
    return [position for _, position in sorted(able, reverse=True)]
