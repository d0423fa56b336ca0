"""The time and memory that jobs took, so that the next build can plan for them."""

import contextlib
import json

from kbuild.store.cache import Cache

# A job below both is not worth planning for.
_NOTABLE_SECONDS = 0.05
_NOTABLE_BYTES = 32 << 20
_MAX_JOBS = 100_000


class History:
    """Jobs go by backend and kernel name, so what is known outlives a change of compiler or description."""

    def __init__(self, cache: Cache | None) -> None:
        self._cache = cache
        self._known: dict[str, tuple[float, int]] | None = None
        self._new: dict[str, tuple[float, int]] = {}

    def expect(self, backend: str, kernel: str) -> tuple[float, int]:
        """Seconds and bytes; zeros if unknown."""
        if self._known is None:
            self._known = self._load()
        return self._known.get(f"{backend}/{kernel}", (0.0, 0))

    def note(self, backend: str, kernel: str, seconds: float, memory: int) -> None:
        if seconds > _NOTABLE_SECONDS or memory > _NOTABLE_BYTES or any(self.expect(backend, kernel)):
            self._new[f"{backend}/{kernel}"] = (round(seconds, 3), memory)

    def save(self) -> None:
        if self._new and self._cache:
            older = [item for item in self._load().items() if item[0] not in self._new]
            self._cache.write_file("history", json.dumps(dict([*older, *self._new.items()][-_MAX_JOBS:])).encode())

    def _load(self) -> dict[str, tuple[float, int]]:
        with contextlib.suppress(ValueError, TypeError, AttributeError, ArithmeticError):
            written = json.loads(self._cache.read_file("history") if self._cache else b"{}")
            return {job: (float(seconds), int(memory)) for job, (seconds, memory) in written.items()}
        return {}
