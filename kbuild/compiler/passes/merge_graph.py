"""A dependency graph whose vertices are merged, best saving first, without ever making a cycle."""

from collections.abc import Callable, Iterable
from typing import Self

_MOST_VISITS = 256  # a merge that would move more of the graph is refused, which keeps the pass linear


class Vertex:
    """Its level is above those of all the vertices before it. Dicts serve as sets that keep their order."""

    def __init__(self, producers: Iterable[Self]) -> None:
        self.before: dict[Self, None] = dict.fromkeys(producer.current() for producer in producers)
        self.after: dict[Self, None] = {}
        self.level: int = 1 + max((producer.level for producer in self.before), default=-1)
        self.merged_into: Self | None = None
        for producer in self.before:
            producer.after[self] = None

    def current(self) -> Self:
        """The vertex that it is now a part of."""
        vertex = self
        while vertex.merged_into:
            vertex = vertex.merged_into
        return vertex

    def absorb(self, other: Self) -> None:
        """Takes over the work of a vertex that was merged into this one."""
        raise NotImplementedError

    def merge_greedily(self, others: Iterable[Self], judge: Callable[[Self, Self], float | str]) -> None:
        """Merges with its producers and `others`. `judge` gives a pair's saving, or the reason to keep them apart."""
        vertex, candidates = self, dict.fromkeys([*self.before, *(other.current() for other in others)])
        while candidates:
            verdicts = ((judge(other, vertex), other) for other in candidates if other is not vertex)
            allowed = sorted(((x, other) for x, other in verdicts if not isinstance(x, str)), key=lambda pair: -pair[0])
            chosen = next((other for _, other in allowed if other._merge(vertex)), None)
            if chosen is None:
                return
            vertex, candidates = chosen, {other: None for _, other in allowed if other is not chosen}

    def _level_without(self, other: Self) -> int:
        if other not in self.before:
            return self.level
        return 1 + max((producer.level for producer in self.before if producer is not other), default=-1)

    def _merge(self, other: Self) -> bool:
        level = max(self._level_without(other), other._level_without(self))
        raised: dict[Self, int] = {}
        pair = (self, other)
        waiting = [(x, level + 1) for one in pair if one.level < level for x in one.after if x not in pair]
        for _ in range(_MOST_VISITS):
            if not waiting:
                break
            vertex, least = waiting.pop()
            if vertex in pair:
                return False  # a third vertex lies between the two
            if raised.get(vertex, vertex.level) < least:
                raised[vertex] = least
                waiting += [(x, least + 1) for x in vertex.after]
        if waiting:
            return False
        for vertex, least in raised.items():
            vertex.level = least
        for producer in other.before:
            del producer.after[other]
            producer.after[self] = self.before[producer] = None
        for consumer in other.after:
            del consumer.before[other]
            consumer.before[self] = self.after[consumer] = None
        self.before.pop(self, None)
        self.after.pop(self, None)
        self.level, other.merged_into = level, self
        self.absorb(other)
        return True
