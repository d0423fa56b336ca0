"""The work that an executor is given, and what it gives back. Both can be pickled."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

Span = tuple[str, float, float]  # a phase, its start in seconds since the epoch, and its length


def kind_of(backend: str, files: object, timing: bool, role: str = "") -> str:
    """Tasks of one kind need the same start-up, and take alike times."""
    return f"{backend} {role}".strip() if files is None else "(time)" if timing else "(verify)"


class Task(NamedTuple):
    """One description on one backend: to compile, or, if `files` is given, to verify."""

    id: int
    kernel: str
    data: bytes
    backend: str
    identity: Mapping[str, str]  # `identify(backend)` on the host that asks
    retarget: bool
    attrs: dict[str, Any]
    byproducts: dict[str, bytes]
    timeout: float
    expected_seconds: float = 0.0  # 0 if unknown
    expected_memory: int = 0
    dump: str | None = None  # a folder on the host that asks
    files: dict[str, bytes] | None = None
    timing: bool = (
        False  # `files` are libraries to time while nothing else runs; it "builds" a `.json` of their seconds
    )
    # For a job in parts: "part", with one in `data`; or "join", with the remainder there and results in `byproducts`.
    role: str = ""

    @property
    def kind(self) -> str:
        return kind_of(self.backend, self.files, self.timing, self.role)

    @property
    def phase(self) -> str:
        return (self.role or "compile") if self.files is None else "time" if self.timing else "verify"

    @property
    def size(self) -> int:
        """About how many bytes a task to compile takes in a pipe."""
        return 2048 + len(self.data) + sum(map(len, self.byproducts.values()))


class Outcome(NamedTuple):
    """How a task ended.

    | status | meaning |
    |---|---|
    | built, refused, failed | the backend's answer; `reason` says why for the last two |
    | invalid | the description is at fault, whatever the backend |
    | crashed | the worker died |
    | stopped | it ran out of time or memory, or could not be run; another try might succeed |
    | verified, wrong, not verified | the verdict on `Task.files` |
    """

    status: str
    reason: str = ""
    files: Mapping[str, bytes] = {}
    byproducts: Mapping[str, bytes] = {}
    log: str = ""
    seconds: float = 0.0
    memory: int = 0
    spans: Sequence[Span] = ()
    worker: str = ""
    parts: Sequence[bytes] = ()  # see `Product`
    remainder: bytes = b""


class Executor(Protocol):
    """Runs tasks. It is called from one thread, and a task's failure is an outcome, never an exception."""

    def has_room(self, task: Task) -> bool:
        """Whether to submit this task now. Tasks are offered longest first. True whenever nothing is running."""

    def submit(self, task: Task) -> None: ...

    def wait(self, seconds: float) -> list[tuple[int, Outcome]]:
        """The tasks that have ended, by id, each once. Waits up to `seconds` for the first, and may return sooner."""

    def cancel(self) -> None:
        """Stops and forgets every task."""

    def close(self) -> None:
        """Cancels, and gives back processes and memory. A later `submit` starts again."""


class SharedCache(Protocol):
    """A second cache behind the local one. It holds opaque bytes, which the engine checks. It never raises."""

    def fetch(self, keys: Sequence[str]) -> Mapping[str, bytes]:
        """Those of the keys that it has. The engine asks for as many at once as it knows."""

    def store(self, key: str, blob: bytes) -> None:
        """Must not wait for the store."""

    def flush(self) -> Sequence[str]:
        """Ends a build: finishes the writes, and returns warnings for the user."""

    def close(self) -> None: ...
