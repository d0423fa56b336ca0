"""The compiler's one IR. A node is a flat tensor of a real type; shapes live on only in layouts."""

from dataclasses import dataclass
from typing import NamedTuple

from kbuild.compiler.ir.layout import Layout
from kbuild.compiler.ir.sweeps import Sweep
from kbuild.description.dtypes import DType, Number
from kbuild.description.sizes import hint


class Buffer:
    """Memory: an argument of the kernel, a table of constants, or else a part of the workspace."""

    __slots__ = ("argument", "dtype", "is_input", "is_private", "size", "values")

    def __init__(
        self,
        dtype: DType,
        size: int,
        argument: int | None = None,
        values: tuple[Number, ...] | None = None,
        is_private: bool = False,
        is_input: bool = False,
    ) -> None:
        self.dtype = dtype
        self.size = size
        self.argument = argument  # its position among the inputs and outputs
        self.values = values
        self.is_input = is_input  # a read of it means its value before the call, even if the kernel writes into it
        self.is_private = is_private  # each thread has its own, which lasts for one task

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    @property
    def is_scratch(self) -> bool:
        return self.argument is None and self.values is None


class Scan(NamedTuple):
    name: str
    shape: tuple[int, int, int]  # the middle axis is scanned
    exclusive: bool
    reverse: bool


class Scatter(NamedTuple):
    """Operands: base [rows, width], indices [count], updates [count, width]."""

    rows: int
    width: int
    count_: int


class Contraction(NamedTuple):
    """result[batch, row, column] = sum over depth of a[batch, row, depth] * b[batch, depth, column].

    A matrix product or a convolution. The result is dense. Each layout below gives a part of an operand's offset.
    """

    a_batches: Layout
    a_rows: Layout
    a_depth: Layout
    b_batches: Layout
    b_depth: int  # a stride
    b_columns: int  # a stride
    columns: int
    b_panel: int = 0  # if not 0, `b` lies in panels of so many columns, one after another, each with all of the depth

    @property
    def likely(self) -> "Contraction":
        """With a guess in the place of each unknown size."""
        left = (self.a_batches.likely, self.a_rows.likely, self.a_depth.likely)
        right = (self.b_batches.likely, hint(self.b_depth), hint(self.b_columns))
        return Contraction(*left, *right, hint(self.columns), self.b_panel)


Operation = Contraction | Scan | Scatter | Sweep


@dataclass(eq=False, slots=True)
class Node:
    """It is computed where it is used, unless the planner stores it."""

    dtype: DType
    size: int
    operands: tuple["Node", ...]


@dataclass(eq=False, slots=True)
class Constant(Node):
    value: Number  # of all its elements


@dataclass(eq=False, slots=True)
class Iota(Node):
    """0, 1, 2 and so on."""


@dataclass(eq=False, slots=True)
class Apply(Node):
    op: str  # an elementwise primitive


@dataclass(eq=False, slots=True)
class View(Node):
    layout: Layout  # in its operand


@dataclass(eq=False, slots=True)
class Lookup(Node):
    """Its operands are the indices and the table."""

    base: Layout  # in the table, for index 0
    stride: int
    limit: int


@dataclass(eq=False, slots=True)
class Stored(Node):
    """A node that is always in memory."""


@dataclass(eq=False, slots=True)
class Memory(Stored):
    """An input, or a table of constants."""

    buffer: Buffer


@dataclass(eq=False, slots=True)
class Assemble(Stored):
    layouts: tuple[Layout, ...]  # of each operand in the result


@dataclass(eq=False, slots=True)
class Reduce(Stored):
    op: str
    layout: Layout  # of the operand's elements in the result; reduced axes have stride 0


@dataclass(eq=False, slots=True)
class Call(Stored):
    """It has loops of its own, over operands in memory."""

    operation: Operation


class Result(NamedTuple):
    """A value that the kernel must leave in one of its arguments."""

    node: Node
    buffer: Buffer
    layout: Layout
    in_place: bool  # the buffer is an input


class Dataflow(NamedTuple):
    nodes: list[Node]  # each after its operands, and each needed by some result
    results: list[Result]
