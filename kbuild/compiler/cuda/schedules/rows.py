"""Reductions, and what uses them. A team of threads in one block takes a row through all the nests.

Along a last axis that is reduced, a team's threads are neighbours. Where it is kept, neighbours have neighbouring rows.
"""

import functools
import math
from dataclasses import dataclass

from kbuild.compiler.cuda.points import Point, lanes_for
from kbuild.compiler.cuda.rows import Rows
from kbuild.compiler.cuda.schedules import Launch
from kbuild.compiler.cuda.target import WARP
from kbuild.compiler.cuda.threads import Thread
from kbuild.compiler.ir.nest import Nest, Store
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.reductions import identity_of
from kbuild.compiler.llvm import conversions, elementwise
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, count, digits, least, plus, power_of_two_above, times
from kbuild.description.dtypes import FLOAT32

FULL_GPU = 1 << 17  # threads that keep a large GPU busy
_LONGEST_FLOAT_CHAIN = 64  # a longer sum of float32 is kept in float64
_LEAST_TRIPS = 8  # of each thread, before a row is shared with another block


def schedule(rows: Rows, threads: int, accumulation: Store | None) -> Launch:
    largest = max(rows.nests, key=lambda nest: nest.size)
    is_across = len(largest.extents) - 1 in rows.dims(largest)[0]
    shares = largest.size // rows.number // _lanes(rows, largest)
    # Short rows and many of them need only small teams, which spend less of their time combining.
    wanted = min(shares, max(8 * (not is_across), shares // 16, FULL_GPU // rows.number, 1))
    most = threads // min(WARP, power_of_two_above(rows.number)) if is_across else threads
    team = min(most, power_of_two_above(wanted))
    groups = -(-rows.number // (threads // team))
    splits = max(1, min(FULL_GPU // threads // groups, shares // team // _LEAST_TRIPS)) if accumulation else 1
    name = ("columns" if is_across else "rows") + " atomic" * (splits > 1)
    return Teams(rows, accumulation, is_across, team, splits, name, groups * splits)


def _lanes(rows: Rows, nest: Nest) -> int:
    return lanes_for(nest) if len(nest.extents) - 1 in rows.dims(nest)[1] else 1


@dataclass(frozen=True)
class Teams(Launch):
    rows: Rows
    accumulation: Store | None
    is_across: bool  # neighbouring threads have neighbouring rows
    team: int  # the threads for each row
    splits: int  # the blocks for each row
    schedule: str
    blocks: int

    def describe(self) -> str:
        shared = f", in each of {self.splits} blocks" * (self.splits > 1)
        return f"{self.team} threads for each of {self.rows.number} rows{shared}"

    def emit(self, thread: Thread, block: Value) -> None:
        _Emitter(self, thread.threads).emit(thread, block)


class _Emitter:
    def __init__(self, teams: Teams, threads: int) -> None:
        self._rows, self._accumulation, self._team = teams.rows, teams.accumulation, teams.team
        self.is_across, self.splits, self.blocks = teams.is_across, teams.splits, teams.blocks
        self._rows_in_block = threads // teams.team

    def emit(self, thread: Thread, block: Value) -> None:
        self._thread, rows = thread, self._rows
        if self.is_across:
            self._member, slot = digits(thread.number, (self._team, self._rows_in_block))
        else:
            slot, self._member = digits(thread.number, (self._rows_in_block, self._team))
        group, self._split = digits(block, (self.blocks // self.splits, self.splits))
        self._row = thread.index(plus(times(group, self._rows_in_block), slot))
        self._has_row = self._row < rows.number
        self._places: dict[Buffer, Value] = {}
        for buffer in (buffer for buffer in rows.passed if buffer.is_scratch and not self._accumulation):
            room = thread.shared(self._rows_in_block * buffer.dtype.size)
            self._places[buffer] = thread.code.offset(room, slot, conversions.stored_element(buffer.dtype))
        crosses_warps = self._team > (1 if self.is_across else WARP) and any(x.reductions for x in rows.nests)
        self._totals = thread.shared(8 * thread.threads) if crosses_warps else None
        for position, nest in enumerate(rows.nests[: 1 if self._accumulation else None]):
            if position:
                thread.barrier()
            self._nest(nest)

    def _point(self, nest: Nest, within: Index, lanes: int = 1) -> Point:
        indices: list[Index] = [0] * len(nest.extents)
        for dims, position in zip(self._rows.dims(nest), (self._row, within)):
            for dim, index in zip(dims, digits(position, [nest.extents[dim] for dim in dims])):
                indices[dim] = index
        return Point(self._thread, nest, indices, lanes, self._places)

    def _nest(self, nest: Nest) -> None:
        thread, code, lanes = self._thread, self._thread.code, _lanes(self._rows, nest)
        shares, step = nest.size // self._rows.number // lanes, self._team * self.splits
        first = thread.index(plus(self._member, times(self._split, self._team)))
        is_long = shares > step * _LONGEST_FLOAT_CHAIN

        def empty(store: Store, widens: bool) -> Value:
            dtype = store.term.dtype
            widens = widens and store.reduction == "ReduceSum" and dtype == FLOAT32
            identity = identity_of(store.reduction, dtype)
            return code.constant(identity, "double" if widens else conversions.held_element(dtype))

        def taken_in(totals: list[Value], values: list[Value]) -> list[Value]:
            return [
                elementwise.accumulate(store.reduction, total, x, store.term.dtype, x.lanes)
                for store, total, x in zip(nest.reductions, totals, values)
            ]

        def chain(start: Index, stop: Index) -> list[Value]:
            def one(share: Index, totals: list[Value]) -> list[Value]:
                return taken_in(totals, self._point(nest, times(share, lanes), lanes).run())

            if shares <= step:
                return one(start, [empty(x, False) for x in nest.reductions])
            return count(code, start, stop, step, one, [empty(x, False) for x in nest.reductions])

        def chains() -> list[Value]:
            def one(start: Index, totals: list[Value]) -> list[Value]:
                return taken_in(totals, chain(start, least(plus(start, step * _LONGEST_FLOAT_CHAIN), shares)))

            wide = count(
                code, first, shares, step * _LONGEST_FLOAT_CHAIN, one, [empty(x, True) for x in nest.reductions]
            )
            return [x.convert("fptrunc", like.element) for x, like in zip(wide, nothing)]

        nothing = [empty(store, False) for store in nest.reductions]
        body = chains if is_long and nest.reductions else functools.partial(chain, first, shares)
        for store, total in zip(nest.reductions, code.when(self._has_row & (first < shares), body, nothing)):
            self._combine(store, total, nest)

    def _combine(self, store: Store, total: Value, nest: Nest) -> None:
        """Within a warp by shuffles, and then between warps through shared memory."""
        thread, code, dtype = self._thread, self._thread.code, store.term.dtype
        nearest = self._rows_in_block if self.is_across else 1  # the distance between a team's threads
        end, gap = nearest * self._team, max(nearest, WARP)
        for bit in range(int(math.log2(nearest)), int(math.log2(min(end, WARP)))):
            total = elementwise.combine(store.reduction, total, thread.shuffle(total, 1 << bit), dtype)

        def take(distance: Index, so_far: list[Value]) -> list[Value]:
            assert self._totals
            place = code.offset(self._totals, plus(thread.number, distance), "i64")
            other = conversions.from_stored(thread.load(place, conversions.stored_element(dtype)), dtype)
            return [elementwise.combine(store.reduction, so_far[0], other, dtype)]

        def finish() -> None:
            whole = count(code, thread.index(gap), end, gap, take, [total])[0] if end > gap else total
            if self._accumulation:
                self._accumulate(self._accumulation, whole)
            else:
                self._point(nest, 0).store(store, whole)

        if end > gap:
            assert self._totals
            thread.store(code.offset(self._totals, thread.number, "i64"), conversions.to_stored(total))
            thread.barrier()
        code.only_if(self._has_row & thread.index(self._member).equals(0), finish)
        if end > gap and store is not nest.reductions[-1]:
            thread.barrier()

    def _accumulate(self, store: Store, total: Value) -> None:
        thread = self._thread
        place = thread.address(store.buffer, self._row)
        if total.is_float:
            thread.add_atomically(place, total)
        else:  # a flag that other kernels may have raised
            one = conversions.to_stored(conversions.constant(thread.code, 1, store.buffer.dtype))
            thread.only_if(total, lambda: thread.store(place, one))
