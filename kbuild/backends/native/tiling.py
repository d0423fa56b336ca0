"""Emits the loops of a nest in the order, tiles and vector width that a schedule chose."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.backends.native import formats, operations
from kbuild.backends.native.evaluator import Evaluator, Lanes
from kbuild.backends.native.frame import Frame, Task
from kbuild.backends.native.indexing import Index, count, digits, least, plus, power_of_two_above, times
from kbuild.backends.native.ir import Value
from kbuild.backends.native.nest import Nest, Store
from kbuild.description.dtypes import FLOAT32

_LONGEST_FLOAT_CHAIN = 64  # a longer sum of float32 is kept in float64

Step = Callable[[list[Value]], list[Value]]


class Tiling(NamedTuple):
    # The blocks that threads share out: a dimension and its tile's extent, outermost first.
    # A reduced dimension here makes a partial result for each tile, along one more dimension of the nest's stores.
    grid: Sequence[tuple[int, int]]
    # The loops in a block, outermost first: every dimension whose tile is not 1, the kept ones before the reduced.
    loops: Sequence[int]
    vector: int  # the dimension that vectors run along; its tile is a multiple of `width`
    width: int


class _Span(NamedTuple):
    """A dimension's range in one block."""

    start: Index
    stop: Index
    is_last: Value | bool


class TiledLoops:
    def __init__(self, nest: Nest, tiling: Tiling) -> None:
        self.nest, self.tiling = nest, tiling
        extent = nest.extents[tiling.vector]
        self._width = min(tiling.width, power_of_two_above(extent))
        # Stepping back to end on a whole vector saves a second copy of the body.
        self._steps_back = tiling.vector in nest.kept and not nest.in_place and extent > self._width
        self._rest = 0 if self._steps_back else extent % self._width
        self._ends = [*nest.extents]
        self._ends[tiling.vector] -= self._rest
        self.tile_counts = [max(1, -(-self._ends[dim] // tile)) for dim, tile in tiling.grid]

    def task(self, cycles: float) -> Task:
        return Task(self._emit, math.prod(self.tile_counts), cycles, self.nest.buffers)

    def _emit(self, frame: Frame, first: Index, stop: Index) -> None:
        self._code, self._evaluator = frame.code, Evaluator(frame, self.nest)
        self._spans = [_Span(0, end, True) for end in self._ends]
        grid, loops = self.tiling.grid, self.tiling.loops
        if len(grid) == 1 and loops and grid[0][0] == loops[0] and loops[0] in self.nest.kept:
            self._span(0, first, stop)  # neighbouring blocks are one range
            self._kept(loops)
        else:
            count(self._code, first, stop, 1, self._block)

    def _span(self, position: int, first: Index, stop: Index) -> None:
        (dim, tile), tiles = self.tiling.grid[position], self.tile_counts[position]
        if tiles > 1:
            end = times(stop, tile) if self._ends[dim] % tile == 0 else least(times(stop, tile), self._ends[dim])
            has_rest = dim == self.tiling.vector and self._rest and isinstance(stop, Value)
            self._spans[dim] = _Span(times(first, tile), end, stop >= tiles if has_rest else stop == tiles)

    def _block(self, block: Index, _: list[Value]) -> None:
        fixed = {}
        for position, number in enumerate(digits(block, self.tile_counts)):
            dim = self.tiling.grid[position][0]
            if dim in self.tiling.loops:
                self._span(position, number, plus(number, 1))
            else:
                fixed[dim] = number
            if dim in self.nest.reduced:
                fixed[len(self.nest.extents)] = number
        self._evaluator.at(fixed, lambda: self._kept(self.tiling.loops))

    def _loop(self, dim: int, step: Step, carried: list[Value]) -> list[Value]:
        evaluator, (start, stop, is_last), extent = self._evaluator, self._spans[dim], self.nest.extents[dim]
        if dim != self.tiling.vector:
            return count(self._code, start, stop, 1, lambda i, now: evaluator.at({dim: i}, lambda: step(now)), carried)
        width, rest = self._width, self._rest

        def whole(index: Index, now: list[Value]) -> list[Value]:
            index = least(index, extent - width) if self._steps_back and extent % width else index
            return evaluator.at({dim: index}, lambda: step(now), Lanes(dim, width, width))

        def partial() -> list[Value]:
            return evaluator.at({dim: extent - rest}, lambda: step(carried), Lanes(dim, power_of_two_above(rest), rest))

        if extent >= width:
            carried = count(self._code, start, stop, width, whole, carried)
        if not rest:
            return carried
        return self._code.when(is_last, partial, carried) if isinstance(is_last, Value) else partial()

    def _kept(self, loops: Sequence[int]) -> list[Value]:
        if loops and loops[0] in self.nest.kept:
            return self._loop(loops[0], lambda _: self._kept(loops[1:]), [])
        reductions = self.nest.reductions
        totals = self._reduced(loops, [self._empty_total(store) for store in reductions])
        for store, total in zip(reductions, totals):
            if self.tiling.vector in self.nest.reduced:
                total = operations.fold(store.reduction, total, store.term.dtype, 1)
            self._evaluator.store(store.buffer, store.access, total.convert("fptrunc", _element_of(store)))
        return []

    def _reduced(self, loops: Sequence[int], totals: list[Value]) -> list[Value]:
        if loops:
            return self._loop(loops[0], lambda now: self._reduced(loops[1:], now), totals)
        evaluator = self._evaluator
        values = list(zip(self.nest.stores, evaluator.values()))  # every load comes before an input is written
        for store, value in values:
            if not store.reduction:
                evaluator.store(store.buffer, store.access, value)
        reduced = [pair for pair in values if pair[0].reduction]
        return [self._accumulate(store, total, value) for total, (store, value) in zip(totals, reduced)]

    def _empty_total(self, store: Store) -> Value:
        nest, tiles = self.nest, dict(self.tiling.grid)
        chain = math.prod(tiles.get(dim, nest.extents[dim]) for dim in nest.reduced)
        lanes = self._evaluator.lanes.width
        if self.tiling.vector in nest.reduced:
            # A row's vector is folded to one register before it joins the total, which keeps the chain short.
            lanes = min(self._width, self._code.target.vector_bytes // nest.element_size)
            chain //= self._width
        long_sum = store.reduction == "ReduceSum" and store.term.dtype == FLOAT32 and chain > _LONGEST_FLOAT_CHAIN
        identity = operations.identity_of(store.reduction, store.term.dtype)
        return self._code.constant(identity, "double" if long_sum else _element_of(store), lanes)

    def _accumulate(self, store: Store, total: Value, x: Value) -> Value:
        used = self._evaluator.lanes.used if self.tiling.vector in self.nest.reduced else x.lanes
        return operations.accumulate(store.reduction, total, x, store.term.dtype, used)


def _element_of(store: Store) -> str:
    return formats.held_element(store.term.dtype)
