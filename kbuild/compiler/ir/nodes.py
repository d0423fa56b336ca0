"""The compiler's one IR. A node is a flat tensor of a real type; shapes live on only in layouts."""

from typing import Any, NamedTuple

from kbuild.compiler.ir.layout import Layout
from kbuild.description.dtypes import DType, Number
from kbuild.description.sizes import hint

# Computed where they are used, unless the planner stores them.
CONSTANT = "constant"  # detail: the one value of all its elements
IOTA = "iota"
APPLY = "apply"  # detail: an elementwise primitive's name
VIEW = "view"  # detail: its Layout in the operand
LOOKUP = "lookup"  # operands: indices, table; detail: a Lookup
# Always in memory.
MEMORY = "memory"  # an input or a table of constants
ASSEMBLE = "assemble"  # detail: each operand's Layout in the result
REDUCE = "reduce"  # detail: a Reduction
ROUTINE = "routine"  # has loops of its own over operands in memory; detail: a Contraction, Scan or Scatter

IN_MEMORY = frozenset({MEMORY, ASSEMBLE, REDUCE, ROUTINE})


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


class Node:
    __slots__ = ("buffer", "detail", "dtype", "kind", "operands", "size")

    def __init__(
        self, kind: str, dtype: DType, size: int, operands: tuple["Node", ...] = (), detail: Any = None
    ) -> None:
        self.kind = kind
        self.dtype = dtype
        self.size = size
        self.operands = operands
        self.detail = detail
        self.buffer: Buffer | None = None  # of a MEMORY node


class Lookup(NamedTuple):
    base: Layout  # in the table, for index 0
    stride: int
    limit: int


class Reduction(NamedTuple):
    name: str
    layout: Layout  # of the operand's elements in the result; reduced axes have stride 0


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


class Result(NamedTuple):
    """A value that the kernel must leave in one of its arguments."""

    node: Node
    buffer: Buffer
    layout: Layout
    in_place: bool  # the buffer is an input


class Dataflow(NamedTuple):
    nodes: list[Node]  # each after its operands, and each needed by some result
    results: list[Result]
