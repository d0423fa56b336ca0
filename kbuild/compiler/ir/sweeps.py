"""A sweep runs a small graph on one block after another, so that a large tensor never exists as a whole.

That tensor is attention's scores, or a convolution's padded images.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from kbuild.compiler.ir.layout import Layout
from kbuild.description.dtypes import DType, Number
from kbuild.description.graph import Graph

KEYS_GRANULE = 32  # hidden keys are skipped so many at a time


class Window(NamedTuple):
    """Where a block finds its part of a tensor. The strides are for the block's first row and first column."""

    operand: int | None  # its position among the sweep's; None for the result
    segments: Layout  # where each segment's matrix starts
    row_stride: int = 0
    column_stride: int = 0
    layout: Layout | None = None  # of an output's elements, if they are not next to one another


class State(NamedTuple):
    """A running total of some rows, which goes from one block of keys to the next."""

    number: int
    dtype: DType
    size: int  # for the most rows
    start: Number


class BlockGraph(NamedTuple):
    """The work for one block. Its sizes may be `sizes.block_extent`s."""

    graph: Graph
    places: tuple[Window | State, ...]  # of its inputs, and then its outputs


class Grid(NamedTuple):
    """A space of [batches, rows, columns] in blocks of [height, width]. The last along each axis may be short.

    A segment is every `segments`th block of rows in one batch. One thread takes all of a segment's blocks, in order.
    """

    batches: int
    rows: int
    columns: int
    height: int
    width: int
    segments: int

    @property
    def row_blocks(self) -> int:
        return -(-self.rows // self.height)

    @property
    def column_blocks(self) -> int:
        return -(-self.columns // self.width)


@dataclass(frozen=True)
class Sweep:
    digest: str  # of all the rest
    kind: str = field(compare=False, repr=False)  # the schedule that takes it
    pin_key: str = field(compare=False, repr=False)  # the same under every tiling, if it has several
    grid: Grid = field(compare=False, repr=False)
    body: BlockGraph = field(compare=False, repr=False)
    finish: BlockGraph | None = field(compare=False, repr=False)  # after a block of rows has met all its keys
    totals: tuple[tuple[Window, int], ...] = field(
        compare=False, repr=False
    )  # so many elements start as 0 in a segment
    # For each block of rows, an int32: the columns past so many cannot change any result. Its stride is for a block.
    visible: Window | None = field(compare=False, repr=False)
