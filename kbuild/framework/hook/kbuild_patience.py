"""Decides which of an eager program's calls are traced, and which traces are worth a compile."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

_FREE_PER_SITE, _FREE_SECONDS, _LONGEST_FREE = 3, 10.0, 60.0
_MOST_COMPILES = 256
_SHARE = 0.05  # of the time in eager mode, which may go to compiles that never pay
_MISSES_BEFORE_PAUSE, _MISSES_AFTER_HIT, _LONGEST_PAUSE = 6, 64, 32


class Site:
    """A function that is differentiated, or a class of cell."""

    def __init__(self, name: str, place: str) -> None:
        self.name, self.place, self.compiles, self.patterns = name, place, 0, 0
        self.weight = 1  # how many calls the latest traced one stands for
        self._misses = self._pause = 0

    def is_due(self) -> bool:
        """Whether to trace this call."""
        self._pause -= 1
        return self._pause < 0

    def note(self, is_hit: bool) -> None:
        """The longer no call runs compiled, the fewer are traced. An odd pause keeps clear of most periods."""
        self._misses = -_MISSES_AFTER_HIT if is_hit else self._misses + 1
        self._pause = min(max(0, self._misses - _MISSES_BEFORE_PAUSE), _LONGEST_PAUSE + self._misses % 5)
        self.weight = 1 + self._pause


class Trace:
    """What is known of the tapes that end at one step."""

    def __init__(self) -> None:
        self.compiled: Any = None
        self.sightings = self.doubts = self.checks = 0
        self.seconds = 0.0  # in eager mode, since it was last compiled
        self.eager_seconds = 0.0  # of one run
        self.refusal = ""


class Budget:
    def __init__(self) -> None:
        self._families: set[Hashable] = set()
        self._credit = self._spent = 0.0
        self._compiles = 0

    def note_eager(self, seconds: float) -> None:
        self._credit += _SHARE * seconds

    def note_saved(self, seconds: float) -> None:
        self._credit += max(0.0, seconds)

    def allows_pattern(self, site: Site, estimate: float) -> bool:
        """Whether a family may be compiled for any sizes."""
        site.patterns += 1
        return estimate < _LONGEST_FREE and site.patterns <= _FREE_PER_SITE

    def allows(self, trace: Trace, site: Site, family: Hashable, estimate: float) -> bool:
        """A trace's `family` is the same for every size of its inputs. The first of each is compiled once it repeats.

        Any other must have taken as long in eager mode as its compile will, and the credit must cover that.
        """
        if trace.sightings < 2 or self._compiles >= _MOST_COMPILES:
            return False
        is_first = family not in self._families and estimate < _LONGEST_FREE
        if not (is_first and (site.compiles < _FREE_PER_SITE or self._spent < _FREE_SECONDS)):
            if min(trace.seconds, self._credit) < estimate:
                return False
            self._credit -= estimate
        self._families.add(family)
        self._compiles, self._spent, site.compiles = self._compiles + 1, self._spent + estimate, site.compiles + 1
        return True
