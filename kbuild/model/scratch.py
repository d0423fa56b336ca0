"""Places the tensors that pass between a plan's steps in one block of memory."""

from collections.abc import Hashable

_ALIGNMENT = 64


class Scratch:
    def __init__(self) -> None:
        self.size = 0
        self._taken: dict[Hashable, tuple[int, int]] = {}

    def place(self, tensor: Hashable, size: int) -> int:
        """Gives its offset: the first gap that it fits."""
        start = 0
        for first, stop in sorted(self._taken.values()):
            if first - start >= size:
                break
            start = max(start, stop)
        self._taken[tensor] = start, start + size + -size % _ALIGNMENT
        self.size = max(self.size, self._taken[tensor][1])
        return start

    def free(self, tensor: Hashable) -> None:
        self._taken.pop(tensor, None)
