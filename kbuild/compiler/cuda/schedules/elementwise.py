"""Nests that reduce nothing: neighbouring threads take neighbouring points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kbuild.compiler.cuda.points import Point, lanes_for
from kbuild.compiler.cuda.schedules import Launch
from kbuild.compiler.cuda.target import WARP
from kbuild.compiler.cuda.threads import Thread
from kbuild.compiler.ir import terms
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, count, digits, plus, times

_MOST_TURNED = 4


def schedule(nest: Nest, threads: int) -> Launch:
    lanes = lanes_for(nest)
    return _transpose(nest) or InOrder(nest, lanes, -(-nest.size // (lanes * threads)))


@dataclass(frozen=True)
class InOrder(Launch):
    nest: Nest
    lanes: int  # points for each thread
    blocks: int
    schedule = "elementwise"

    def describe(self) -> str:
        return f"{self.lanes} neighbouring point{'s' * (self.lanes > 1)} for each thread"

    def emit(self, thread: Thread, block: Value) -> None:
        nest, lanes, shares = self.nest, self.lanes, self.nest.size // self.lanes
        share = block * thread.threads + thread.number
        is_inside = share < shares if shares % thread.threads else None
        thread.only_if(is_inside, lambda: Point(thread, nest, digits(times(share, lanes), nest.extents), lanes).run())


def _transpose(nest: Nest) -> Launch | None:
    *outer, last = range(len(nest.extents))
    crossing = [x for x in nest.loads if isinstance(x, terms.Load) and abs(x.access.strides[last]) > 1]
    across = next((dim for x in crossing for dim in outer if x.access.strides[dim] == 1), None)
    if across is None or min(nest.extents[across], nest.extents[last]) < WARP // 2:
        return None
    turned = [x for x in crossing if x.access.strides[across] == 1][:_MOST_TURNED]
    squares = [-(-n // WARP) if dim in (across, last) else n for dim, n in enumerate(nest.extents)]
    return Squares(nest, across, turned, squares, math.prod(squares))


@dataclass(frozen=True)
class Squares(Launch):
    """A block reads a square along its source's rows into shared memory, and writes it along the result's."""

    nest: Nest
    across: int  # the dimension that the source's rows lie along
    turned: Sequence[terms.Load]
    squares: Sequence[int]  # along each dimension
    blocks: int
    schedule = "transpose"

    def describe(self) -> str:
        return f"a square of {WARP}x{WARP} for each block, turned over in shared memory"

    def emit(self, thread: Thread, block: Value) -> None:
        nest, across, turned, squares, threads = self.nest, self.across, self.turned, self.squares, thread.threads
        last = len(nest.extents) - 1
        corner = [times(n, WARP) if dim in (across, last) else n for dim, n in enumerate(digits(block, squares))]
        lane, first = thread.number & WARP - 1, thread.number >> 5
        # The spare column puts the elements of a column into different banks.
        tiles = {x: thread.shared(WARP * (WARP + 1) * x.dtype.size) for x in turned}

        def slot(x: terms.Load, down: Index, along: Index) -> Value:
            position = plus(times(along, WARP + 1), down)
            return thread.code.offset(tiles[x], position, conversions.stored_element(x.dtype))

        def indices(down: Index, along: Index) -> tuple[list[Index], Value]:
            at = [plus(n, down if dim == across else along if dim == last else 0) for dim, n in enumerate(corner)]
            return at, (thread.index(at[across]) < nest.extents[across]) & (thread.index(at[last]) < nest.extents[last])

        def read(along: Index, _: list[Value]) -> None:
            at, is_inside = indices(lane, along)

            def copy() -> None:
                for x in turned:
                    value = Point(thread, nest, at).load(x.buffer, x.access)
                    thread.store(slot(x, lane, along), conversions.to_stored(value))

            thread.only_if(is_inside, copy)

        def write(down: Index, _: list[Value]) -> None:
            at, is_inside = indices(down, lane)

            def value(x: terms.Load) -> Value:
                stored = thread.load(slot(x, down, lane), conversions.stored_element(x.dtype))
                return conversions.from_stored(stored, x.dtype)

            thread.only_if(is_inside, lambda: Point(thread, nest, at, given={x: value(x) for x in turned}).run())

        count(thread.code, first, WARP, threads // WARP, read)
        thread.barrier()
        count(thread.code, first, WARP, threads // WARP, write)
