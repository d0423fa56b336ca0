"""The part of a product's result that an inner kernel sums in registers, and what the kernel is given."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kbuild.compiler.ir.nodes import Contraction
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, power_of_two_above
from kbuild.description.dtypes import DType
from kbuild.description.sizes import hint, is_known, surely_at_least

_SCATTERED_HEIGHT = 8  # rows that are not evenly spaced each take a register for their address

Sums = list[Value]  # a tile's vectors, row after row


class Types(NamedTuple):
    """An operand has the type of the sums, or else is a 16-bit float where they are float32."""

    left: DType
    right: DType
    sums: DType


class Tile(NamedTuple):
    kernel: str  # its name in `inner_kernels`
    cycles: float  # for one step of depth
    height: int
    columns: int
    lanes: int  # of a vector; the last one steps back to end at the tile's edge
    line: int  # rows come in lines of this many, and a tile stays within one
    is_even: bool  # its rows are evenly spaced
    # The last tile along an axis steps back to end at its edge. Where an unknown size may be too small for that, it
    # overhangs instead: it repeats the last row, or masks the columns past the edge.
    overhangs_rows: bool = False
    overhangs_columns: bool = False

    @property
    def vectors(self) -> int:
        return -(-self.columns // self.lanes)

    @property
    def used(self) -> int:
        """The elements in a vector."""
        return min(self.columns, self.lanes)

    @property
    def width(self) -> int:
        """The lanes of the registers that hold them."""
        return power_of_two_above(self.used)

    @property
    def starts(self) -> list[int]:
        """The first column of each vector."""
        return [min(n * self.lanes, self.columns - self.used) for n in range(self.vectors)]


def tiles_of(kernel: str, cycles: float, shape: Contraction, height: int, vectors: int, lanes: int) -> Iterator[Tile]:
    """Each way in which so many rows of so many vectors can cover the product."""
    rows, line = shape.a_rows.size, shape.a_rows.axes[-1][0] if shape.a_rows.axes else 1
    columns = min(shape.columns, vectors * lanes) if is_known(shape.columns) else vectors * lanes
    overhangs, is_short = not surely_at_least(shape.columns, columns), height > 1 and not surely_at_least(rows, height)
    if height == 1 or surely_at_least(line, height):
        yield Tile(kernel, cycles, height, columns, lanes, line, True, False, overhangs)
    if (line != rows or is_short) and height <= min(hint(rows), _SCATTERED_HEIGHT):
        yield Tile(kernel, cycles, height, columns, lanes, rows, False, is_short, overhangs)


class Run(NamedTuple):
    """Where the factors of some evenly spaced steps of depth start."""

    rows: list[Value]  # in the left operand; only the first, if the rows are `Factors.row_stride` apart
    right: Value
    done: Index  # the steps before it


class Factors(NamedTuple):
    """What an inner kernel multiplies: so many runs, each of so many steps of depth. Strides are in elements."""

    types: Types  # of what it reads, which may be a copy
    runs: Index
    steps: Index
    run: Callable[[Index], Run]
    row_stride: int
    left_stride: int  # for a step
    right_stride: int  # for a step
    column_stride: int | None  # None if the right operand is a packed copy, whose vectors lie one after another
    ahead: Value | None  # what is worth fetching into the cache meanwhile,
    ahead_stride: int  # and how far that moves for each step
