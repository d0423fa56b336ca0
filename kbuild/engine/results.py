"""Turns a contest's decision into what the report says of the kernel."""

import contextlib
import json
import os

from kbuild.description import Description, DescriptionError
from kbuild.engine.plan import StaleKernel
from kbuild.engine.report import KernelResult
from kbuild.engine.selection import DUPLICATE, Attempt, Decision
from kbuild.store.folder import Folder

_TAIL_LINES = 20
_TAIL_CHARACTERS = 2000


def result_of(kernel: StaleKernel, decision: Decision, folder: Folder) -> KernelResult:
    source, winner = kernel.source, decision.winner
    candidates = tuple(attempt.candidate() for attempt in decision.attempts if attempt.status != DUPLICATE)
    logs = [(e.backend, text) for e in decision.attempts if e.status in ("failed", "wrong") and (text := _log(e))]
    log = folder.write_log(source.name, "".join(f"== {name} ==\n{text}\n" for name, text in logs)) if logs else None
    judged = winner or next((attempt for attempt in decision.attempts if attempt.verdict), None)
    verdict, why = (judged.verdict.status, judged.verdict.reason) if judged and judged.verdict else (None, "")
    status = "failed" if winner is None else "cached" if winner.answer.cached else "built"
    backend = winner.family if winner else None
    result = KernelResult(
        source.name, status, backend, None, source.label, False, kernel.reason, verdict, why, candidates
    )
    if winner:
        return result._replace(log=log) if log else result
    causes = decision.fault or "\n".join(
        _cause(attempt) for attempt in decision.attempts if attempt.status != DUPLICATE
    )
    return as_failure(result._replace(log=log), kernel, causes, folder)


def as_failure(result: KernelResult, kernel: StaleKernel, cause: str, folder: Folder) -> KernelResult:
    layer = ""
    # Not parsed, since that may be what took too long.
    with contextlib.suppress(DescriptionError, AttributeError, TypeError, MemoryError):
        layer = Description("", "", json.loads(kernel.read()), "", False, None, "").layer
    kept_old = os.path.isfile(f"{folder.path}/{result.name}.json")
    error = f"{result.source}: {cause}"
    return result._replace(status="failed", backend=None, error=error, layer=layer, kept_old=kept_old)


def _log(attempt: Attempt) -> str:
    return attempt.answer.outcome.log + (attempt.verdict.log if attempt.verdict else "")


def _cause(attempt: Attempt) -> str:
    reason = _printable(attempt.reason[: 2 * _TAIL_CHARACTERS])
    tail = [] if attempt.status == "refused" else _printable(_log(attempt)[-_TAIL_CHARACTERS:]).strip().splitlines()
    lines = [f"  | {line}" for line in tail[-_TAIL_LINES:] if line not in reason]
    return "\n".join([f"{attempt.backend}: {reason}", *lines])


def _printable(text: str) -> str:
    """A compiler's output must not drive the user's terminal."""
    return "".join(letter if letter.isprintable() or letter in "\n\t" else "?" for letter in text.replace("\r", ""))
