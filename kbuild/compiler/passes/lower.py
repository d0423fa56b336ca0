"""From the graph of primitives to flat nodes. Reshapes vanish, and a complex tensor becomes two real ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kbuild.compiler.ir import nodes
from kbuild.compiler.ir.layout import Access, Layout, SplitNeededError, broadcast_strides, dense_strides
from kbuild.compiler.ir.nodes import Buffer, Contraction, Dataflow, Node, Result
from kbuild.compiler.ir.reductions import WITHOUT_NAN, identity_of
from kbuild.compiler.ir.weights import is_short_float
from kbuild.description.dtypes import FLOAT32, PART_OF, DType, Number
from kbuild.description.graph import ELEMENTWISE, REDUCTIONS, Graph, Op, Shape, Tensor
from kbuild.description.sizes import hint, is_known, spelled_out

_PANEL_WIDTHS = (16, 32)
_FEW_ROWS, _LARGE_WEIGHTS = range(5, 49), 1 << 16


def lower(graph: Graph) -> Dataflow:
    return _Lowering().run(graph)


def _buffer_for(tensor: Tensor, argument: int, is_input: bool = False) -> Buffer:
    part = PART_OF.get(tensor.dtype)
    return Buffer(part or tensor.dtype, tensor.size * (2 if part else 1), argument, is_input=is_input)


def _part_layouts(tensor: Tensor) -> list[Layout]:
    if tensor.dtype.kind == "c":
        return [Layout.of([tensor.size], [2], part) for part in (0, 1)]
    return [Layout.dense(tensor.size)]


class _Lowering:
    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Node] = {}
        self._parts: dict[int, Sequence[Node]] = {}

    def run(self, graph: Graph) -> Dataflow:
        inputs = [_buffer_for(tensor, position, True) for position, tensor in enumerate(graph.inputs)]
        for tensor, buffer in zip(graph.inputs, inputs):
            memory = self._memory(buffer)
            self._parts[tensor.id] = [self._view(memory, layout) for layout in _part_layouts(tensor)]
        for op in graph.ops:
            self._parts[op.output.id] = self._lower(op)
        wanted = [
            (output.source, _buffer_for(output.source, position), False)
            for position, output in enumerate(graph.outputs, len(inputs))
            if output.source
        ]
        wanted += [(tensor, inputs[position], True) for position, tensor in graph.writes.items()]
        results = [
            Result(node, buffer, layout, in_place)
            for tensor, buffer, in_place in wanted
            for node, layout in zip(self._parts_of(tensor), _part_layouts(tensor))
            if node.size
        ]
        needed = {result.node for result in results}
        for node in reversed(self._known.values()):
            if node in needed:
                needed.update(node.operands)
        return Dataflow([node for node in self._known.values() if node in needed], results)

    def _kept(self, node: Node) -> Node:
        """The first node that was made like this one."""
        key = (type(node), *(getattr(node, field) for field in node.__match_args__))
        is_constant = isinstance(node, nodes.Constant)
        return self._known.setdefault((*key, repr(key[-1])) if is_constant else key, node)  # since -0.0 == 0.0

    def _memory(self, buffer: Buffer) -> Node:
        return self._kept(nodes.Memory(buffer.dtype, buffer.size, (), buffer))

    def _constant(self, value: Number, dtype: DType, size: int) -> Node:
        return self._kept(nodes.Constant(dtype, size, (), value))

    def _parts_of(self, tensor: Tensor) -> Sequence[Node]:
        if tensor.value is None:
            return self._parts[tensor.id]
        if len(tensor.value) == 1:
            return [self._constant(tensor.value[0], tensor.dtype, 1)]
        return [self._memory(Buffer(tensor.dtype, tensor.size, values=tensor.value))]

    def _real(self, tensor: Tensor) -> Node:
        return self._parts_of(tensor)[0]

    def _view(self, source: Node, layout: Layout) -> Node:
        size = layout.size
        if not size:
            return self._constant(0, source.dtype, size)
        if isinstance(source, nodes.Constant):
            return self._constant(source.value, source.dtype, size)
        if size == source.size and layout == Layout.dense(size):
            return source
        return self._kept(nodes.View(source.dtype, size, (source,), layout))

    def _broadcast(self, node: Node, source: Shape, shape: Shape) -> Node:
        return node if source == shape else self._view(node, Layout.of(shape, broadcast_strides(source, shape)))

    def _lower(self, op: Op) -> Sequence[Node]:
        output, name = op.output, op.name
        size, dtype = output.size, PART_OF.get(output.dtype, output.dtype)
        if not size:
            return [self._constant(0, dtype, 0)] * len(_part_layouts(output))
        if name in ("CReal", "CImag"):
            return [self._broadcast(self._parts_of(op.inputs[0])[name == "CImag"], op.inputs[0].shape, output.shape)]
        if name in ELEMENTWISE:
            operands = tuple(self._broadcast(self._real(x), x.shape, output.shape) for x in op.inputs)
            return operands if name == "Complex" else [self._kept(nodes.Apply(dtype, size, operands, name))]
        if name == "Iota":
            return [self._kept(nodes.Iota(dtype, size, ()))]
        if name in REDUCTIONS:
            return [self._reduce(name, self._real(op.inputs[0]), op.inputs[0].shape, output.shape)]
        if name in ("MatMul", "ScatterAdd", "CumSum", "CumProd", "Sweep"):
            return [self._routine(op)]
        if name == "Gather":
            return [self._gather(op, part) for part in self._parts_of(op.inputs[0])]
        return [self._move(op, parts) for parts in zip(*map(self._parts_of, op.inputs))]

    def _move(self, op: Op, operands: Sequence[Node]) -> Node:
        x, source, shape = operands[0], op.inputs[0].shape, op.output.shape
        strides = dense_strides(source)
        if op.name == "Reshape":  # a view only where the two sizes are unknown, and written differently
            return self._view(x, Layout.dense(op.output.size))
        if op.name == "BroadcastTo":
            return self._broadcast(x, source, shape)
        if op.name == "Transpose":
            return self._view(x, Layout.of(shape, [strides[axis] for axis in op.attrs["perm"]]))
        if op.name == "Slice":
            steps = [step * stride for step, stride in zip(op.attrs["steps"], strides)]
            return self._view(x, Layout.of(shape, steps, _region(op.attrs["begin"], shape, strides).offset))
        if op.name == "Windows":
            sliding = [step * stride for step, stride in zip(op.attrs["strides"], strides[1:3])]
            tapping = [gap * stride for gap, stride in zip(op.attrs["dilations"], strides[1:3])]
            return self._view(x, Layout.of(shape, (strides[0], *sliding, *tapping, 1)))
        pieces = self._concatenated(op, operands) if op.name == "Concat" else self._padded(op, *operands)
        parts, layouts = zip(*(piece for piece in pieces if piece[0].size))
        return parts[0] if len(parts) == 1 else self._kept(nodes.Assemble(x.dtype, op.output.size, parts, layouts))

    def _concatenated(self, op: Op, operands: Sequence[Node]) -> list[tuple[Node, Layout]]:
        axis, strides = op.attrs["axis"], dense_strides(op.output.shape)
        pieces, start = [], 0
        for node, tensor in zip(operands, op.inputs):
            pieces.append((node, Layout.of(tensor.shape, strides, start * strides[axis])))
            start += tensor.shape[axis]
        return pieces

    def _padded(self, op: Op, x: Node, filler: Node) -> list[tuple[Node, Layout]]:
        """The interior, and up to two slabs an axis around it."""
        head, inner, outer = op.attrs["head"], op.inputs[0].shape, op.output.shape
        strides = dense_strides(outer)
        pieces = [(x, _region(head, inner, strides))]
        for axis, before in enumerate(head):
            for start, stop in ((0, before), (before + inner[axis], outer[axis])):
                slab = _region(
                    (*head[:axis], start), (*inner[:axis], spelled_out(stop - start), *outer[axis + 1 :]), strides
                )
                pieces.append((self._broadcast(filler, (1,), (slab.size,)), slab))
        return pieces

    def _gather(self, op: Op, table: Node) -> Node:
        (x, indices), axis = op.inputs, op.attrs["axis"]
        if not x.size:
            return self._constant(0, table.dtype, op.output.size)
        before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        shape = (before, indices.size, after)
        spread = self._broadcast(self._real(indices), (indices.size, 1), shape)
        base = Layout.of(shape, (x.shape[axis] * after, 0, 1))
        return self._kept(nodes.Lookup(table.dtype, op.output.size, (spread, table), base, after, x.shape[axis]))

    def _reduce(self, name: str, x: Node, source: Shape, shape: Shape) -> Node:
        size = math.prod(shape)
        if not x.size:
            return self._constant(identity_of(name, x.dtype), x.dtype, size)
        if x.size == size:
            return x
        layout = Layout.of(source, broadcast_strides(shape, source))
        if x.dtype.kind == "f" and name in WITHOUT_NAN and _is_never_nan(x):
            name = WITHOUT_NAN[name]
        return self._kept(nodes.Reduce(x.dtype, size, (x,), name, layout))

    def _routine(self, op: Op) -> Node:
        operands = tuple(map(self._real, op.inputs))
        shape, dtype, size = op.output.shape, op.output.dtype, op.output.size
        operation: nodes.Operation
        if op.name == "Sweep":
            operation = op.attrs["sweep"]
        elif op.name == "ScatterAdd":
            if not operands[1].size:
                return operands[0]
            operation = nodes.Scatter(shape[0], shape[1], operands[1].size)
        elif op.name in ("CumSum", "CumProd"):
            axis = op.attrs["axis"]
            around = (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
            operation = nodes.Scan(op.name, around, op.attrs["exclusive"], op.attrs["reverse"])
        elif not operands[0].size:
            return self._constant(0, dtype, size)
        elif 1 in shape[-2:] and not _panel_of(_operand(operands[1], op.inputs[1].shape, shape[:-2], _is_in_panels)):
            return self._matrix_by_vector(op, *operands)
        elif _is_better_turned(op, operands[1]):
            return self._turned_product(op, *operands)
        else:
            operands, operation = _contraction(op.inputs[0].shape, op.inputs[1].shape, shape[:-2], *operands)
        return self._kept(nodes.Call(dtype, size, operands, operation))

    def _turned_product(self, op: Op, a: Node, b: Node) -> Node:
        """As the transpose of the transposes' product."""
        (rows, depth), columns = op.inputs[0].shape[-2:], op.output.shape[-1]

        def turned(x: Node, outer: int, inner: int) -> Node:
            return self._view(x, Layout.of((inner, outer), (1, inner)))

        operands, shape = _contraction(
            (columns, depth), (depth, rows), (), turned(b, depth, columns), turned(a, rows, depth)
        )
        return turned(self._kept(nodes.Call(op.output.dtype, op.output.size, operands, shape)), columns, rows)

    def _matrix_by_vector(self, op: Op, a: Node, b: Node) -> Node:
        left, right = (tensor.shape for tensor in op.inputs)
        (*batches, rows, columns), depth = op.output.shape, left[-1]
        space = (*batches, rows, depth, columns)
        lefts, rights = (
            self._broadcast(a, (*left, 1), space),
            self._broadcast(b, (*right[:-2], 1, depth, columns), space),
        )
        shape = (*batches, rows, 1, columns)
        # Sums along the axis that is contiguous in memory.
        if _operand(b, right, batches, _is_strided_matrix).rows.last_stride == 1:
            swapped = Layout.of((math.prod(batches) * rows, columns, depth), (depth * columns, 1, columns))
            lefts, rights = self._view(lefts, swapped), self._view(rights, swapped)
            space, shape = (*batches, rows, columns, depth), (*batches, rows, columns, 1)
        products = self._kept(nodes.Apply(a.dtype, lefts.size, (lefts, rights), "Mul"))
        return self._reduce("ReduceSum", products, space, shape)


def _is_never_nan(node: Node) -> bool:
    """`Maximum` and `Minimum` give their second operand if the first is NaN."""
    if not isinstance(node, nodes.Apply) or node.op not in ("Maximum", "Minimum"):
        return False
    return isinstance(bound := node.operands[1], nodes.Constant) and not math.isnan(bound.value)


def _region(start: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> Layout:
    return Layout.of(shape, strides, sum(position * stride for position, stride in zip(start, strides)))


class _Operand(NamedTuple):
    """Where a product finds its matrices."""

    node: Node
    batches: Layout
    rows: Layout
    columns: Layout


def _is_better_turned(op: Op, b: Node) -> bool:
    """Whether a few rows meet large weights whose depth is contiguous. As the left operand, those need no copy."""
    (rows, columns), weights = op.output.shape[-2:], op.inputs[1]
    if not is_known(op.output.size, weights.size) or op.output.size != rows * columns or rows not in _FEW_ROWS:
        return False
    found = _operand(b, weights.shape, op.output.shape[:-2], _is_strided_matrix)
    return weights.size >= _LARGE_WEIGHTS and found.rows.last_stride == 1 and isinstance(found.node, nodes.Memory)


def _contraction(
    a_shape: Shape, b_shape: Shape, batches: Shape, a: Node, b: Node
) -> tuple[tuple[Node, ...], Contraction]:
    left = _operand(a, a_shape, batches, _has_long_runs)
    stored = _operand(a, a_shape, batches, _has_long_runs, widens=True) if _is_widened(left.node) else left
    if stored.columns.axes == ((a_shape[-1], 1),) and is_known(a_shape[-1]):  # a product widens only whole rows
        left = stored
    right = _operand(b, b_shape, batches, _is_strided_matrix, widens=True)
    if _panel_of(in_panels := _operand(b, b_shape, batches, _is_in_panels)):
        right = in_panels
    if not any(stride for _, stride in right.batches.axes):  # one matrix for all the batches, whose rows it can join
        axes = (*left.batches.axes, *left.rows.axes)
        rows = Layout.of((extent for extent, _ in axes), (stride for _, stride in axes))
        left = left._replace(batches=Layout((), left.batches.offset), rows=rows)
        right = right._replace(batches=Layout((), right.batches.offset))
    b_strides = (right.rows.last_stride, right.columns.last_stride)
    shape = Contraction(left.batches, left.rows, left.columns, right.batches, *b_strides, b_shape[-1])
    return (left.node, right.node), shape._replace(b_panel=_panel_of(right))


def _panel_of(x: _Operand) -> int:
    """The width of the panels that a matrix lies in, as a built model's weights do; or 0."""
    if len(x.columns.axes) != 2 or len(x.rows.axes) != 1 or not isinstance(x.node, nodes.Memory):
        return 0
    (_, between), (width, step) = x.columns.axes
    return (
        width
        if width in _PANEL_WIDTHS and (step, x.rows.last_stride, between) == (1, width, width * x.rows.size)
        else 0
    )


def _is_in_panels(x: _Operand) -> bool:
    return bool(_panel_of(x))


def _has_long_runs(x: _Operand) -> bool:
    """Windows with their channels outermost are better copied: the innermost loop would be a few taps long."""
    return len(x.columns.axes) < 2 or hint(x.columns.axes[-1][0]) >= 8 or x.columns.axes[0][1] != 1


def _is_strided_matrix(x: _Operand) -> bool:
    return len(x.rows.axes) < 2 and len(x.columns.axes) < 2 and 1 in (x.rows.last_stride, x.columns.last_stride)


def _is_widened(node: Node) -> bool:
    is_cast = isinstance(node, nodes.Apply) and node.op == "Cast"
    return is_cast and node.dtype == FLOAT32 and is_short_float(node.operands[0].dtype)


def _operand(
    node: Node, shape: Shape, batches: Sequence[int], suits: Callable[[_Operand], bool], widens: bool = False
) -> _Operand:
    """Looks through as many views as suit, so that a product reads a transpose or a window where it is.

    With `widens`, it also reads 16-bit floats as they are.
    """
    whole = (*batches, *shape[-2:])
    extents, strides = list(whole), broadcast_strides(shape, whole)
    parts, offset = [*[0] * len(batches), 1, 2], 0  # whether each dimension is of the batches, rows or columns

    def here() -> _Operand:
        axes = [[(n, step) for n, step, own in zip(extents, strides, parts) if own == part] for part in range(3)]
        layouts = [Layout.of([n for n, _ in some], [step for _, step in some]) for some in axes]
        return _Operand(node, layouts[0]._replace(offset=offset), *layouts[1:])

    found = here()
    while isinstance(node, nodes.View) or (widens and _is_widened(node)):
        layout = node.layout if isinstance(node, nodes.View) else Layout.dense(node.size)
        try:
            access = layout.follow(Access(offset, tuple(strides)), extents)
        except SplitNeededError as split:
            dim = split.dim
            extents[dim : dim + 1] = extents[dim] // split.inner, split.inner
            strides.insert(dim, strides[dim] * split.inner)
            parts.insert(dim, parts[dim])
            continue
        if access is None:
            break
        node, offset, strides = node.operands[0], access.offset, list(access.strides)
        found = deeper if suits(deeper := here()) else found
    return found
