"""A job whose backend has handed back parts, which are built and cached apart and then joined."""

from kbuild.engine.jobs import Outcome
from kbuild.store.entry import PART


class Parts:
    def __init__(self, first: Outcome) -> None:
        """`first` is the outcome of the task that made the parts."""
        self._first, self._ended = first, dict[int, Outcome]()

    def end(self, number: int, outcome: Outcome) -> bool:
        """Whether this was the last one."""
        self._ended[number] = outcome
        return len(self._ended) == len(self._first.parts)

    @property
    def failure(self) -> Outcome | None:
        return next((outcome for outcome in self._ended.values() if outcome.status != "built"), None)

    @property
    def remainder(self) -> bytes:
        return self._first.remainder

    @property
    def results(self) -> dict[str, bytes]:
        """In the parts' order."""
        return {str(number): self._ended[number].files[PART] for number in sorted(self._ended)}

    def summed(self, last: Outcome) -> Outcome:
        """As the outcome of the whole job."""
        every = [self._first, *self._ended.values(), last]
        seconds, memory = sum(x.seconds for x in every), max(x.memory for x in every)
        return last._replace(seconds=seconds, memory=memory, log=self._first.log + last.log)
