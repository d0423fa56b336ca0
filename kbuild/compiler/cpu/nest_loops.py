"""The loops of a nest: the order, tiles and vector width that a schedule chose, and their code."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kbuild.compiler.cpu.emit_expressions import Evaluator, Lanes
from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.program import Loops, Task
from kbuild.compiler.cpu.traffic import outgrows_cache
from kbuild.compiler.ir.layout import Access
from kbuild.compiler.ir.nest import Nest, Store
from kbuild.compiler.ir.reductions import identity_of
from kbuild.compiler.llvm import conversions, elementwise
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import (
    Index,
    as_value,
    count,
    count_if_any,
    digits,
    least,
    plus,
    power_of_two_above,
    times,
)
from kbuild.description.dtypes import FLOAT32
from kbuild.description.sizes import is_known, smaller, surely_at_least

LONGEST_FLOAT_CHAIN = 64  # a longer sum of float32 is kept in float64
_UNROLLED_WEIGHT = 48

Step = Callable[[list[Value]], list[Value]]


class Tiling(NamedTuple):
    # The blocks that threads share out: a dimension and its tile's extent, outermost first.
    # A reduced dimension here makes a partial result for each tile, along one more dimension of the nest's stores.
    grid: Sequence[tuple[int, int]]
    # The loops in a block, outermost first: every dimension whose tile is not 1. Reduced ones come last and total in
    # registers, but for one that may come before a kept one and totals in memory.
    loops: Sequence[int]
    vector: int  # the dimension that vectors run along; its tile is a multiple of `width`
    width: int
    aligned: Store | None = None  # vectors are shifted so that this store's do not straddle cache lines
    streamed: Sequence[Store] = ()  # these stores bypass the cache
    together: int = 1  # where totals are in memory, so many rows are summed in registers first


class _Span(NamedTuple):
    """A dimension's range in one block."""

    start: Index
    stop: Index
    is_last: Value | bool


@dataclass(frozen=True)
class NestLoops(Loops):
    nest: Nest
    tiling: Tiling
    fills_vector: bool = False  # the loops are run only if their vector dimension is at least as long as a vector

    @functools.cached_property
    def outer_loops(self) -> int:
        """How many of the loops lie around those that total in registers."""
        return max((position + 1 for position, dim in enumerate(self.tiling.loops) if dim in self.nest.kept), default=0)

    @functools.cached_property
    def in_memory(self) -> int | None:
        """The reduced dimension whose totals are in memory."""
        return next((dim for dim in self.tiling.loops[: self.outer_loops] if dim in self.nest.reduced), None)

    @functools.cached_property
    def width(self) -> int:
        extent = self.nest.extents[self.tiling.vector]
        return min(self.tiling.width, power_of_two_above(extent)) if is_known(extent) else self.tiling.width

    @property
    def is_repeatable(self) -> bool:
        return self.tiling.vector in self.nest.kept and not self.nest.in_place and self.in_memory is None

    @functools.cached_property
    def steps_back(self) -> bool:
        """The last vector steps back to be a whole one, which saves a second copy of the body."""
        extent = self.nest.extents[self.tiling.vector]
        return (
            self.is_repeatable and extent != self.width and (self.fills_vector or surely_at_least(extent, self.width))
        )

    @functools.cached_property
    def rest(self) -> int:
        """The elements of a short last vector. If that is unknown, it is masked."""
        return 0 if self.steps_back else self.nest.extents[self.tiling.vector] % self.width

    @functools.cached_property
    def ends(self) -> list[int]:
        """The extents without a short last vector of a known length."""
        rest = self.rest if is_known(self.rest) else 0
        return [n - rest * (dim == self.tiling.vector) for dim, n in enumerate(self.nest.extents)]

    @functools.cached_property
    def tile_counts(self) -> list[int]:
        return [-(-self.ends[dim] // tile) or 1 for dim, tile in self.tiling.grid]

    def task(self, cycles: float) -> Task:
        return Task(self, math.prod(self.tile_counts), cycles, self.nest.buffers)

    def describe(self) -> Iterator[str]:
        tiling, tiles = self.tiling, dict(self.tiling.grid)
        loops = [f"{smaller(tiles.get(dim, n), n)} of i{dim}" for dim in tiling.loops for n in [self.nest.extents[dim]]]
        notes = [", stores past the cache"] * bool(tiling.streamed) + [", aligned stores"] * bool(tiling.aligned)
        yield f"loops over {', '.join(loops) or 'nothing'}; {self.width} lanes along i{tiling.vector}{''.join(notes)}"

    def emit(self, frame: Frame, first: Index, stop: Index) -> None:
        NestEmitter(self, frame).blocks(first, stop)


class NestEmitter:
    """A schedule may change `loop` or `point` in a subclass."""

    unrolls = True

    def __init__(self, loops: NestLoops, frame: Frame) -> None:
        self.nest, self.tiling, self.tile_counts = loops.nest, loops.tiling, loops.tile_counts
        self.code, self.evaluator = frame.code, Evaluator(frame, loops.nest)
        self._outer, self._in_memory, self._width, self._ends = (
            loops.outer_loops,
            loops.in_memory,
            loops.width,
            loops.ends,
        )
        self._is_repeatable, self._steps_back = loops.is_repeatable, loops.steps_back
        self._rest, self._masks_rest = (loops.rest, False) if is_known(loops.rest) else (0, True)
        self._bypasses = outgrows_cache(self.nest, frame.code.target) if self.tiling.streamed else 0
        self.spans = [_Span(0, end, True) for end in self._ends]

    def blocks(self, first: Index, stop: Index) -> None:
        grid, loops = self.tiling.grid, self.tiling.loops
        if len(grid) == 1 and loops and grid[0][0] == loops[0] and loops[0] in self.nest.kept:
            self._span(0, first, stop)  # neighbouring blocks are one range
            self._from(0)
        else:
            count(self.code, first, stop, 1, self._block)
        fence = functools.partial(self.code.call, "llvm.x86.sse.sfence", (), "void")
        if self._bypasses == 1:
            fence()
        elif self._bypasses != 0:
            self.code.only_if(as_value(self.code, self._bypasses) > 0, fence)

    def _span(self, position: int, first: Index, stop: Index) -> None:
        (dim, tile), tiles = self.tiling.grid[position], self.tile_counts[position]
        if tiles != 1:
            end = times(stop, tile) if self._ends[dim] % tile == 0 else least(times(stop, tile), self._ends[dim])
            has_rest = dim == self.tiling.vector and self._rest and isinstance(stop, Value)
            self.spans[dim] = _Span(times(first, tile), end, stop >= tiles if has_rest else stop == tiles)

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
        self.evaluator.at(fixed, lambda: self._from(0))

    def loop(self, dim: int, step: Step, carried: list[Value]) -> list[Value]:
        if dim == self.tiling.vector:
            return self._vector_loop(step, carried)
        start, stop, _ = self.spans[dim]
        gap = self._gap if dim == self._in_memory else 1
        return count(
            self.code, start, stop, gap, lambda i, now: self.evaluator.at({dim: i}, lambda: step(now)), carried
        )

    def _vector_loop(self, step: Step, carried: list[Value]) -> list[Value]:
        dim, evaluator, width, rest = self.tiling.vector, self.evaluator, self._width, self._rest
        (start, stop, is_last), extent = self.spans[dim], self.nest.extents[dim]
        shift = self._misalignment(self.tiling.aligned) if self.tiling.aligned and self._steps_back else None

        def whole(index: Index, now: list[Value], hoists: bool = False) -> list[Value]:
            if shift and isinstance(index, Value):
                index = index.intrinsic("smax", 0)
            if shift or (self._steps_back and extent % width):
                index = least(index, extent - width)
            return evaluator.at({dim: index}, lambda: step(now), Lanes(dim, width, width), hoists)

        def partial() -> list[Value]:
            return evaluator.at({dim: extent - rest}, lambda: step(carried), Lanes(dim, power_of_two_above(rest), rest))

        if self._masks_rest and self.nest.may_be_empty:
            return self._masked_loop(start, stop, step, carried)
        if self._masks_rest:
            end = plus(start, as_value(self.code, stop - start) & -width)
            return self._masked_loop(end, stop, step, count_if_any(self.code, start, end, width, whole, carried))
        if not shift and isinstance(start, int) and isinstance(stop, int) and self._is_short(stop - start):
            for index in range(start, stop, width):
                carried = whole(index, carried, hoists=True)
        elif not is_known(extent) or extent >= width:
            carried = count(self.code, start - shift if shift else start, stop, width, whole, carried)
        if not rest:
            return carried
        return self.code.when(is_last, partial, carried) if isinstance(is_last, Value) else partial()

    def _masked_loop(self, start: Index, stop: Index, step: Step, carried: list[Value]) -> list[Value]:
        """Along an unknown extent, one register at a time."""
        dim, width = self.tiling.vector, min(self._width, self.code.target.vector_bytes // self.nest.element_size)

        def some(index: Index, now: list[Value]) -> list[Value]:
            if self._is_repeatable and not self.code.target.has_fast_masks:  # then only a short row needs its mask
                index = as_value(self.code, least(index, stop - width)).intrinsic("smax", 0)
            lanes = Lanes(dim, width, least(stop - index, width))
            return self.evaluator.at({dim: index}, lambda: step(now), lanes)

        return (count if self.nest.may_be_empty else count_if_any)(self.code, start, stop, width, some, carried)

    def _is_short(self, length: int) -> bool:
        """Whether straight code for the innermost loop is no slower to compile than the loop."""
        registers = -(-length * self.nest.element_size // self.code.target.vector_bytes)
        innermost = self.tiling.loops[-1] == self.tiling.vector and self.unrolls
        return innermost and registers * self.nest.weight(self.tiling.vector) <= _UNROLLED_WEIGHT

    def _misalignment(self, store: Store) -> Value:
        """By how many elements the row starts past a vector's boundary."""
        strides = tuple(0 if dim == self.tiling.vector else stride for dim, stride in enumerate(store.access.strides))
        address = self.evaluator.address(store.buffer, Access(store.access.offset, strides)).convert("ptrtoint", "i64")
        size = store.buffer.dtype.size
        return address.binary("udiv", size) & min(self._width, self.code.target.vector_bytes // size) - 1

    def _from(self, position: int) -> list[Value]:
        loops, evaluator = self.tiling.loops, self.evaluator
        if position < self._outer and loops[position] == self._in_memory:
            return self._row_groups(loops[position], lambda: self._from(position + 1))
        if position < self._outer:
            return self.loop(loops[position], lambda _: self._from(position + 1), [])
        reductions, inner = self.nest.reductions, loops[position:]
        if self._in_memory is not None and self.tiling.together > 1:
            inner = [self._in_memory, *inner]
        totals = self._reduced(inner, [self._empty_total(store) for store in reductions])
        for store, total in zip(reductions, totals):
            dtype = store.term.dtype
            if self.tiling.vector in self.nest.reduced:
                total = elementwise.fold(store.reduction, total, dtype, 1)
            total = total.convert("fptrunc", conversions.held_element(dtype))
            if self._in_memory is not None:
                total = self._with_earlier(store, total)
            evaluator.store(store.buffer, store.access, total)
        return []

    def _row_groups(self, dim: int, body: Callable[[], object]) -> list[Value]:
        """The rows of a group lie far apart, so that each is a stream of its own to the prefetcher."""
        whole = self.spans[dim]
        self._gap = -(-dict(self.tiling.grid)[dim] // self.tiling.together)

        def group(first: Index, _: list[Value]) -> None:
            self._has_earlier = as_value(self.code, first) > whole.start
            self.spans[dim] = whole._replace(start=first)
            self.evaluator.at({dim: first}, body)
            self.spans[dim] = whole

        return count(self.code, whole.start, least(plus(whole.start, self._gap), whole.stop), 1, group)

    def _with_earlier(self, store: Store, total: Value) -> Value:
        earlier = self.evaluator.load(store.buffer, store.access, total.lanes)
        return self._has_earlier.select(elementwise.combine(store.reduction, earlier, total, store.term.dtype), total)

    def _in_parts(self, dim: int, length: int, step: Step, carried: list[Value]) -> list[Value]:
        """Runs `step` with the dimension's span cut down to each `length` of it in turn."""
        whole = self.spans[dim]

        def part(start: Index, now: list[Value]) -> list[Value]:
            stop = least(plus(start, length), whole.stop)
            is_last = whole.is_last
            if dim == self.tiling.vector and self._rest:
                is_last = stop.equals(self._ends[dim]) if isinstance(stop, Value) else stop == self._ends[dim]
            self.spans[dim] = _Span(start, stop, is_last)
            following = step(now)
            self.spans[dim] = whole
            return following

        return count(self.code, whole.start, whole.stop, length, part, carried)

    def _reduced(self, loops: Sequence[int], totals: list[Value]) -> list[Value]:
        if not loops:
            return self.point(totals)
        dim, *inner = loops
        widened = [
            total.element != conversions.held_element(x.term.dtype) for x, total in zip(self.nest.reductions, totals)
        ]
        if inner or not any(widened):
            return self.loop(dim, lambda now: self._reduced(inner, now), totals)

        def short_sums(now: list[Value]) -> list[Value]:
            first = [self.code.constant(0, "float", x.lanes) if wide else x for x, wide in zip(now, widened)]
            sums = self.loop(dim, self.point, first)
            return [x + more.convert("fpext", x.element) if wide else more for x, more, wide in zip(now, sums, widened)]

        each = self._width if dim == self.tiling.vector else 1
        return self._in_parts(dim, LONGEST_FLOAT_CHAIN * each, short_sums, totals)

    def point(self, totals: list[Value]) -> list[Value]:
        evaluator = self.evaluator
        following: list[Value] = []
        streams: dict[int, list[Value]] = {}  # by element size, since others do not keep their distance
        for store, x in evaluator.values():
            if not store.reduction:
                alike = streams.setdefault(store.buffer.dtype.size, []) if store in self.tiling.streamed else None
                evaluator.store(store.buffer, store.access, x, alike, self._bypasses)
            else:
                used = evaluator.lanes.used if self.tiling.vector in self.nest.reduced else x.lanes
                following.append(
                    elementwise.accumulate(store.reduction, totals[len(following)], x, store.term.dtype, used)
                )
        return following

    def _empty_total(self, store: Store) -> Value:
        nest, tiles = self.nest, dict(self.tiling.grid)
        chain = math.prod(tiles.get(dim, nest.extents[dim]) for dim in self.tiling.loops[self._outer :])
        chain *= self.tiling.together
        lanes = self.evaluator.lanes.width
        if self.tiling.vector in nest.reduced:
            # A row's vector is folded to one register before it joins the total, which keeps the chain short.
            lanes = min(self._width, self.code.target.vector_bytes // nest.element_size)
            chain //= self._width
        dtype = store.term.dtype
        long_sum = (
            store.reduction == "ReduceSum" and dtype == FLOAT32 and not surely_at_least(LONGEST_FLOAT_CHAIN, chain)
        )
        identity = identity_of(store.reduction, dtype)
        return self.code.constant(identity, "double" if long_sum else conversions.held_element(dtype), lanes)
