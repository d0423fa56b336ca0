"""What a build did."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.errors import KbuildError


class Candidate(NamedTuple):
    """What one backend made of one kernel."""

    backend: str
    status: str  # won, lost, refused, failed or wrong
    reason: str = ""
    block_dim: int | None = None
    seconds: float = 0.0
    memory: int = 0  # the peak, in bytes
    cached: bool = False
    call_seconds: float | None = None  # of one call of the kernel, if it was timed


class KernelResult(NamedTuple):
    name: str
    status: str  # built, cached or failed; in a dry run, stale for a kernel that would be built or restored
    backend: str | None = None
    error: str | None = None
    source: str = ""
    in_place: bool = False  # the output folder already had it
    reason: str = ""  # why it was not in place
    verdict: str | None = None  # verified, wrong or not verified; None if verifying was not asked for
    verdict_reason: str = ""
    candidates: Sequence[Candidate] = ()
    kept_old: bool = False  # it failed, and the files of an earlier build are still there
    layer: str = ""  # of a kernel that failed: where in the model it comes from
    log: str | None = None  # the file that holds the whole output of the compilers that failed

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"candidates": [candidate._asdict() for candidate in self.candidates]}


class Report(NamedTuple):
    kernels: Sequence[KernelResult]  # in the order of the sources
    seconds: float
    phases: Mapping[str, float]  # seconds, added up over all jobs
    warnings: Sequence[str] = ()

    @property
    def failed(self) -> list[KernelResult]:
        return [kernel for kernel in self.kernels if kernel.status == "failed"]

    @property
    def ok(self) -> bool:
        return not self.failed

    def counts(self) -> dict[str, int]:
        """The kernels of each status. Those `in_place` are among the `cached`."""
        statuses = Counter(kernel.status for kernel in self.kernels)
        counts = {status: statuses[status] for status in ("built", "cached", "failed", "stale")}
        return counts | {"in_place": sum(kernel.in_place for kernel in self.kernels)}

    def as_json(self) -> dict[str, Any]:
        kernels = [kernel.as_json() for kernel in self.kernels]
        rest = {"seconds": self.seconds, "phases": dict(self.phases), "warnings": list(self.warnings)}
        return {"kernels": kernels, "counts": self.counts(), **rest}


def show_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


class BuildStoppedError(KbuildError):
    """A build could not go on. In its report, the kernels that were left have failed."""

    report: Report
