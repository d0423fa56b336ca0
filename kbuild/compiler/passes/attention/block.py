"""Builds the graph for one block of scores, from the ops that work on all of them."""

import math
from enum import Enum

from kbuild.compiler.ir.layout import Layout, broadcast_strides
from kbuild.compiler.ir.sweeps import BlockGraph, Grid, State, Window
from kbuild.compiler.passes.attention.region import Phases, Region, matrix_of, swaps_last_axes
from kbuild.compiler.passes.links import Links
from kbuild.description.builder import Builder, Span
from kbuild.description.graph import ELEMENTWISE, Graph, Op, Output, Shape, Tensor

_MOST_REPEATED_OPS = 40  # in a chain that makes a mask, as dropout's does; what is further back is computed once, whole


class Axis(Enum):
    """What one of a matrix's two axes runs along."""

    ROWS = "the queries"
    COLUMNS = "the keys"
    OTHER = "anything else"


Axes = tuple[Axis, Axis]
_SCORES = (Axis.ROWS, Axis.COLUMNS)


class Scope:
    """What the graphs of one sweep share."""

    def __init__(self, links: Links, region: Region, phases: Phases, phase: int) -> None:
        self.links, self.region, self.phases, self.phase = links, region, phases, phase
        self.operands: dict[int, Tensor] = {}  # by id, in their order

    def window(self, x: Tensor, batches: Shape, grid: Grid, row_stride: int, column_stride: int = 0) -> Window:
        """`x` becomes an operand. Its leading axes are broadcast to `batches`."""
        self.operands.setdefault(x.id, x)
        strides = [stride * math.prod(matrix_of(x)) for stride in broadcast_strides(x.shape[:-2], batches)]
        starts = Layout.of((*batches, grid.segments), (*strides, 0))
        return Window(list(self.operands).index(x.id), starts, row_stride, column_stride)

    def scores_and_other(self, product: Op) -> tuple[Tensor, Tensor, bool]:
        """A sink's two operands, and whether the scores are the right one."""
        left, right = product.inputs
        return (right, left, True) if right.id in self.region.members else (left, right, False)

    def sums_over_rows(self, sink: Op) -> bool:
        """Whether it gives a result for each key."""
        if sink.name != "MatMul":
            return False
        scores, _, is_right = self.scores_and_other(sink)
        return self.region.members[scores.id] != is_right


class Block:
    """Its tensors are matrices. Those of scores have their rows first, however the whole graph has them."""

    def __init__(self, scope: Scope, grid: Grid, rows: int, columns: int) -> None:
        self.b, self.scope, self._grid = Builder(), scope, grid
        self.extents = {Axis.ROWS: rows, Axis.COLUMNS: columns}
        self.known: dict[int, Tensor] = {}  # the parts of scores and of their sums, by the whole tensor's id
        self._others: dict[tuple[int, Shape, Axes], Tensor] = {}
        self._inputs: list[tuple[Tensor, Window | State]] = []
        self._outputs: list[tuple[Tensor, Window]] = []
        self._writes: dict[int, Tensor] = {}

    def input(self, like: Tensor, shape: Shape, place: Window | State) -> Tensor:
        self._inputs.append((x := self.b.tensor(shape, like.dtype), place))
        return x

    def update(self, old: Tensor, new: Tensor) -> None:
        self._writes[[x.id for x, _ in self._inputs].index(old.id)] = new

    def output(self, x: Tensor, place: Window) -> None:
        self._outputs.append((x, place))

    def done(self) -> BlockGraph:
        inputs, outputs = tuple(x for x, _ in self._inputs), tuple(Output(x, x) for x, _ in self._outputs)
        places = tuple(place for _, place in (*self._inputs, *self._outputs))
        return BlockGraph(Graph(inputs, tuple(self.b.ops), outputs, self._writes), places)

    def sink(self, op: Op, scores: Tensor | None = None) -> Tensor:
        """This block's part of a sink's sum, as [rows, n] or [columns, n]. `scores` stands in for its operand."""
        if op.name != "MatMul":
            return self.b.reduce(op.name, scores or self.scores(op.inputs[0]), [1])
        whole, other, is_right = self.scope.scores_and_other(op)
        scores, over_rows = scores or self.scores(whole), self.scope.sums_over_rows(op)
        depth = Axis.ROWS if over_rows else Axis.COLUMNS
        factor = self.part(other, op.output.shape[:-2], (Axis.OTHER, depth) if is_right else (depth, Axis.OTHER))
        return self.b.matmul(
            self.b.swap_last_axes(scores) if over_rows else scores,
            self.b.swap_last_axes(factor) if is_right else factor,
        )

    def scores(self, x: Tensor) -> Tensor:
        """The part of a member of the region."""
        if x.id not in self.known:
            op, batches = self.scope.links.producers[x.id], x.shape[:-2]
            if op.name == "MatMul":
                left = self.part(op.inputs[0], batches, (Axis.ROWS, Axis.OTHER))
                self.known[x.id] = self.b.matmul(left, self.part(op.inputs[1], batches, (Axis.OTHER, Axis.COLUMNS)))
            elif op.name in ELEMENTWISE:
                self.known[x.id] = self.b.elementwise(op.name, [self.part(y, batches) for y in op.inputs], x.dtype)
            else:
                self.known[x.id] = self.scores(op.inputs[0])
        return self.known[x.id]

    def part(self, x: Tensor, batches: Shape, axes: Axes = _SCORES, depth: int = 0) -> Tensor:
        """Of any tensor whose leading axes are broadcast to `batches`."""
        if x.value is not None and len(x.value) == 1:
            return self.b.tensor((1, 1), x.dtype, x.value)
        if x.id in self.scope.region.members:
            return self.scores(x)
        if axes == _SCORES and x.id in self.known:
            return self.known[x.id]
        if (x.id, batches, axes) not in self._others:
            self._others[x.id, batches, axes] = self._computed(x, batches, axes, depth + 1) or self._read(
                x, batches, axes
            )
        return self._others[x.id, batches, axes]

    def _computed(self, x: Tensor, batches: Shape, axes: Axes, depth: int) -> Tensor | None:
        """None for a tensor that is better read from memory."""
        scope, op = self.scope, self.scope.links.producers.get(x.id)
        is_ready = scope.phases.before[x.id] <= scope.phase
        if not op or (is_ready and depth > _MOST_REPEATED_OPS):
            return None
        if op.name in ("ReduceSum", "ReduceMax") and not is_ready:
            self.known[x.id] = self.sink(op)
            return self.known[x.id]
        if op.name in ELEMENTWISE and (
            not is_ready or (axes == _SCORES and min(matrix_of(x)) > 1 and x.id in scope.phases.within)
        ):
            return self.b.elementwise(op.name, [self.part(y, batches, axes, depth) for y in op.inputs], x.dtype)
        if op.name == "BroadcastTo":
            return self.b.broadcast(self.part(op.inputs[0], batches, axes, depth), self._shape(x, axes))
        if swaps_last_axes(op) and (axes != _SCORES or 1 in matrix_of(x)):
            return self.b.swap_last_axes(self.part(op.inputs[0], batches, (axes[1], axes[0]), depth))
        if op.name != "Reshape" or matrix_of(source := op.inputs[0]) != matrix_of(x):
            return None
        if x.size == scope.region.batches * math.prod(matrix_of(x)):
            return self.part(source, source.shape[:-2], axes, depth)
        return self.part(source, batches, axes, depth) if x.shape[-len(source.shape) :] == source.shape else None

    def _shape(self, x: Tensor, axes: Axes) -> Shape:
        return tuple(self.extents.get(axis, n) if n > 1 else n for axis, n in zip(axes, matrix_of(x)))

    def _read(self, x: Tensor, batches: Shape, axes: Axes) -> Tensor:
        (outer, inner), shape = matrix_of(x), self._shape(x, axes)
        strides = {axes[1]: int(inner > 1), axes[0]: inner * (outer > 1)}
        window = self.scope.window(x, batches, self._grid, strides.get(Axis.ROWS, 0), strides.get(Axis.COLUMNS, 0))
        rows = self.input(x, (shape[0], inner), window)
        return rows if shape[1] == inner else self.b.slice(rows, [None, Span(0, shape[1])])
