"""Nests of unknown sizes, on however many blocks the loader launches.

There is no workspace. So a thread that needs a reduction's result computes it, or its warp does if the reduction is
along the last axis.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kbuild.compiler.cuda.points import Point
from kbuild.compiler.cuda.schedules import Launch
from kbuild.compiler.cuda.target import WARP
from kbuild.compiler.cuda.threads import Thread
from kbuild.compiler.ir.nest import Nest, Store
from kbuild.compiler.ir.reductions import identity_of
from kbuild.compiler.ir.stages import Stage
from kbuild.compiler.ir.terms import Load, Read, Term
from kbuild.compiler.llvm import conversions, elementwise
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, digits
from kbuild.description.dtypes import FLOAT32
from kbuild.description.sizes import hint


def schedule(stages: Sequence[Stage]) -> list[Launch] | None:
    """One for each nest that writes an output. None if one needs more of another than a result for each of its own."""
    nests = [stage for stage in stages if isinstance(stage, Nest)]
    writers = {store.buffer: (nest, store) for nest in nests for store in nest.stores}
    launches: list[Launch] = []
    for nest in nests:
        sources = {term: writers[term.buffer] for term in nest.loads if term.buffer in writers}
        for term, (_, store) in sources.items():
            if (
                nest.reduced
                or not store.reduction
                or not isinstance(term, Load)
                or hint(nest.size) > hint(store.buffer.size)
            ):
                return None
        is_along_rows = any(
            len(x.extents) - 1 in x.reduced for x in (nest, *(source for source, _ in sources.values()))
        )
        if any(not store.buffer.is_scratch for store in nest.stores):
            launches.append(AnySizes(nest, sources, WARP if is_along_rows else 1))
    return launches if len(nests) == len(stages) else None


@dataclass(frozen=True)
class AnySizes(Launch):
    nest: Nest
    sources: Mapping[Read, tuple[Nest, Store]]  # the reduction behind each load that is not of an input
    team: int  # the threads for each result
    schedule = "dynamic"
    blocks = 0  # the loader works them out

    @property
    def results(self) -> int:
        return math.prod(self.nest.extents[dim] for dim in self.nest.kept)

    def describe(self) -> str:
        return f"{'a warp' if self.team > 1 else 'a thread'} for each of {self.results} results"

    def emit(self, thread: Thread, block: Value) -> None:
        nest = self.nest

        def one_result(row: Value, _: list[Value]) -> list[Value]:
            place, given = _point(thread, nest, row, 0), dict[Term, Value]()
            for term, (source, store) in self.sources.items():
                totals = self._totals(thread, source, place.position(term.access), False)
                given[term] = totals[source.reductions.index(store)]
            if nest.reduced:
                found = list(zip(nest.reductions, self._totals(thread, nest, row, True)))
            else:
                found = list(zip(nest.stores, _point(thread, nest, row, 0, given).values()))

            def write() -> None:
                for store, x in found:
                    if not store.buffer.is_scratch:
                        place.store(store, x)

            thread.only_if((thread.number & WARP - 1).equals(0) if self.team > 1 else None, write)
            return []

        # The loader works the number of blocks out in float32, so it may come out short.
        first = (block * thread.threads + thread.number).binary("udiv", self.team)
        _loop(thread, first, self.results, thread.register("nctaid") * (thread.threads // self.team), one_result, [])

    def _totals(self, thread: Thread, nest: Nest, row: Index, does_stores: bool) -> list[Value]:
        """Of one row of a nest that reduces, in every thread of the team."""

        def take(within: Value, totals: list[Value]) -> list[Value]:
            point = _point(thread, nest, row, within)
            values = list(zip(nest.stores, point.values()))
            for store, x in values if does_stores else ():
                if not store.reduction and not store.buffer.is_scratch:
                    point.store(store, x)
            taken = zip((pair for pair in values if pair[0].reduction), totals)
            return [
                elementwise.accumulate(store.reduction, total, x, store.term.dtype, 1) for (store, x), total in taken
            ]

        member: Index = thread.number & WARP - 1 if self.team > 1 else 0
        length, empty = (
            math.prod(nest.extents[dim] for dim in nest.reduced),
            [_empty(thread, x) for x in nest.reductions],
        )
        totals = _loop(thread, member, length, self.team, take, empty)
        return [self._of_team(thread, store, total) for store, total in zip(nest.reductions, totals)]

    def _of_team(self, thread: Thread, store: Store, total: Value) -> Value:
        for bit in range(self.team.bit_length() - 1):
            total = elementwise.combine(store.reduction, total, thread.shuffle(total, 1 << bit), store.term.dtype)
        return total.convert("fptrunc", conversions.held_element(store.term.dtype))


def _point(thread: Thread, nest: Nest, row: Index, within: Index, given: Mapping[Term, Value] | None = None) -> Point:
    indices: dict[int, Index] = {}
    for dims, position in ((nest.kept, row), (nest.reduced, within)):
        extents = [nest.extents[dim] for dim in dims]
        indices |= zip(dims, digits(thread.index(position), extents))
    return Point(thread, nest, [indices[dim] for dim in range(len(nest.extents))], given=given)


def _empty(thread: Thread, store: Store) -> Value:
    dtype = store.term.dtype
    running = "double" if store.reduction == "ReduceSum" and dtype == FLOAT32 else conversions.held_element(dtype)
    return thread.code.constant(identity_of(store.reduction, dtype), running)


def _loop(
    thread: Thread,
    first: Index,
    stop: int,
    step: Index,
    body: Callable[[Value, list[Value]], list[Value]],
    carried: list[Value],
) -> list[Value]:
    """Over a range that may be empty."""

    def iteration(now: list[Value]) -> tuple[list[Value], Value]:
        following = [now[0] + step, *body(now[0], now[1:])]
        return following, following[0] < stop

    start = thread.index(first)
    return thread.code.when(start < stop, lambda: thread.code.repeat([start, *carried], iteration)[1:], carried)
