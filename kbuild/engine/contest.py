"""One kernel's way through its backends, as a generator that asks for jobs and is told how they ended."""

from collections.abc import Generator, Mapping
from typing import NamedTuple

from kbuild.backends.registry import Registry
from kbuild.engine import selectors
from kbuild.engine.plan import Kernel
from kbuild.engine.recipes import Recipes
from kbuild.engine.report import Candidate
from kbuild.engine.task import Outcome

CUT_SHORT = ("crashed", "stopped")


class Ask(NamedTuple):
    """For a compile, or, with `files`, for a verdict."""

    backend: str
    key: str
    byproducts: Mapping[str, bytes]
    files: Mapping[str, bytes] | None = None


class Answer(NamedTuple):
    outcome: Outcome
    cached: bool = False
    verified: bool = False


class Entrant:
    """A backend's part in a contest."""

    __slots__ = ("answer", "backend", "block_dim", "key", "reason", "status", "verdict")

    def __init__(self, backend: str, key: str, answer: Answer) -> None:
        self.backend, self.key, self.answer = backend, key, answer
        self.status = answer.outcome.status if answer.outcome.status in ("built", "refused") else "failed"
        self.reason = answer.outcome.reason
        self.block_dim: int | None = None
        self.verdict: Outcome | None = None

    def candidate(self) -> Candidate:
        outcome = self.answer.outcome
        measures = (round(outcome.seconds, 5), outcome.memory, self.answer.cached)
        return Candidate(self.backend, self.status, self.reason, self.block_dim, *measures)


class Decision(NamedTuple):
    entrants: list[Entrant]
    winner: Entrant | None
    fault: str = ""  # of the description


Contest = Generator[Ask, Answer, Decision]


def contest(kernel: Kernel, recipes: Recipes, registry: Registry, verify: bool) -> Contest:
    route = kernel.route
    entrants: list[Entrant] = []
    byproducts: dict[str, bytes] = {}
    for backend in route.backends:
        targets = registry[backend].targets
        if route.process in targets:
            key = recipes.job_key(backend, route, kernel.source.digest, byproducts)
            fault = recipes.faults.get(backend)
            answer = Answer(Outcome("failed", fault)) if fault else (yield Ask(backend, key, byproducts))
        else:
            key, answer = "", Answer(Outcome("refused", other_device(targets, route.process)))
        if answer.outcome.status == "invalid":
            return Decision(entrants, None, answer.outcome.reason)
        entrant = Entrant(backend, key, answer)
        entrants.append(entrant)
        byproducts = {**byproducts, **answer.outcome.byproducts}
        if entrant.status == "built":
            try:
                entrant.block_dim = selectors.block_dim(answer.outcome.files, route.process)
            except selectors.UnusableError as error:
                entrant.status, entrant.reason = "failed", str(error)
        if route.select == "first" and entrant.status == "built" and (yield from _stands(entrant, verify)):
            return _won(entrants, entrant, "is the first that built it")
        if route.after_refusal_only and entrant.status != "refused":
            break
    for position in selectors.by_block_dim([entrant.block_dim for entrant in entrants]):
        if entrants[position].status == "built" and (yield from _stands(entrants[position], verify)):
            return _won(entrants, entrants[position], _why_largest(entrants, entrants[position]))
    return _won(entrants, None, "")


def other_device(targets: frozenset[str], process: str) -> str:
    hint = "; --target cpu builds it for this host" if "cpu" in targets else ""
    return f"builds for {', '.join(sorted(targets))}, and this is for {process}{hint}"


def _stands(entrant: Entrant, verify: bool) -> Generator[Ask, Answer, bool]:
    if not verify:
        return True
    if entrant.answer.verified:
        entrant.verdict = Outcome("verified")
        return True
    verdict = (yield Ask(entrant.backend, entrant.key, {}, entrant.answer.outcome.files)).outcome
    if verdict.status in ("wrong", "crashed"):
        ran = "" if verdict.status == "wrong" else "when it was run, "
        entrant.status, entrant.reason = "wrong", f"built a wrong kernel: {ran}{verdict.reason}"
        verdict = verdict._replace(status="wrong")
    elif verdict.status != "verified":
        verdict = verdict._replace(status="not verified")
    entrant.verdict = verdict
    return verdict.status != "wrong"


def _why_largest(entrants: list[Entrant], winner: Entrant) -> str:
    rivals = [entrant.block_dim for entrant in entrants if entrant.status == "built" and entrant is not winner]
    if not rivals:
        return "is the only one that built it"
    return "is the last with the largest blockDim" if winner.block_dim in rivals else "has the largest blockDim"


def _won(entrants: list[Entrant], winner: Entrant | None, why: str) -> Decision:
    for entrant in entrants:
        if entrant is winner:
            entrant.status, entrant.reason = "won", why
        elif entrant.status == "built":
            best = winner.block_dim if winner else None
            rule = f"is less than {best or 1}" if entrant.block_dim != best else "ties with a later backend's"
            entrant.status, entrant.reason = "lost", f"its blockDim of {entrant.block_dim} {rule}"
    return Decision(entrants, winner)
