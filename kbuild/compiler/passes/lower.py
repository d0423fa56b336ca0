"""From the graph of primitives to flat nodes. Reshapes vanish, and a complex tensor becomes two real ones."""

import math
from collections.abc import Sequence
from typing import Any

from kbuild.compiler.ir import nodes
from kbuild.compiler.ir.layout import Access, Layout, SplitNeededError, dense_strides
from kbuild.compiler.ir.nodes import Buffer, Contraction, Dataflow, Node, Result
from kbuild.compiler.llvm.elementwise import WITHOUT_NAN, identity_of
from kbuild.description.dtypes import PART_OF, DType, Number
from kbuild.description.graph import ELEMENTWISE, REDUCTIONS, Graph, Op, Shape, Tensor


def lower(graph: Graph) -> Dataflow:
    return _Lowering().run(graph)


def _buffer_for(tensor: Tensor, argument: int) -> Buffer:
    part = PART_OF.get(tensor.dtype)
    return Buffer(part, 2 * tensor.size, argument) if part else Buffer(tensor.dtype, tensor.size, argument)


def _part_layouts(tensor: Tensor) -> list[Layout]:
    if tensor.dtype.kind == "c":
        return [Layout.of([tensor.size], [2], part) for part in (0, 1)]
    return [Layout.dense(tensor.size)]


def _broadcast_strides(source: Shape, shape: Shape, strides: Sequence[int] = ()) -> list[int]:
    own = [0 if extent == 1 else stride for extent, stride in zip(source, strides or dense_strides(source))]
    return [0] * (len(shape) - len(source)) + own


class _Lowering:
    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._known: dict[tuple[Any, ...], Node] = {}
        self._parts: dict[int, Sequence[Node]] = {}

    def run(self, graph: Graph) -> Dataflow:
        inputs = [_buffer_for(tensor, position) for position, tensor in enumerate(graph.inputs)]
        for tensor, buffer in zip(graph.inputs, inputs):
            memory = self._memory(buffer)
            self._parts[tensor.id] = [self._view(memory, layout) for layout in _part_layouts(tensor)]
        for op in graph.ops:
            self._parts[op.output.id] = self._lower(op)
        wanted = [
            (output.source, _buffer_for(output.declared, position), False)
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
        for node in reversed(self._nodes):
            if node in needed:
                needed.update(node.operands)
        return Dataflow([node for node in self._nodes if node in needed], results)

    def _node(self, kind: str, dtype: DType, size: int, operands: tuple[Node, ...] = (), detail: Any = None) -> Node:
        key = (kind, dtype.name, size, operands, repr(detail) if kind == nodes.CONSTANT else detail)  # -0.0 == 0.0
        node = self._known.get(key)
        if node is None:
            node = self._known[key] = Node(kind, dtype, size, operands, detail)
            self._nodes.append(node)
        return node

    def _memory(self, buffer: Buffer) -> Node:
        node = self._node(nodes.MEMORY, buffer.dtype, buffer.size, (), buffer)
        node.buffer = buffer
        return node

    def _constant(self, value: Number, dtype: DType, size: int) -> Node:
        return self._node(nodes.CONSTANT, dtype, size, (), value)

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
        if source.kind == nodes.CONSTANT or not size:
            return self._constant(source.detail if size else 0, source.dtype, size)
        if size == source.size and layout == Layout.dense(size):
            return source
        return self._node(nodes.VIEW, source.dtype, size, (source,), layout)

    def _broadcast(self, node: Node, source: Shape, shape: Shape) -> Node:
        return node if source == shape else self._view(node, Layout.of(shape, _broadcast_strides(source, shape)))

    def _lower(self, op: Op) -> Sequence[Node]:
        output, name = op.output, op.name
        size, dtype = output.size, PART_OF.get(output.dtype, output.dtype)
        if not size:
            return [self._constant(0, dtype, 0)] * len(_part_layouts(output))
        if name in ("CReal", "CImag"):
            return [self._parts_of(op.inputs[0])[name == "CImag"]]
        if name in ELEMENTWISE:
            operands = tuple(self._broadcast(self._real(x), x.shape, output.shape) for x in op.inputs)
            return operands if name == "Complex" else [self._node(nodes.APPLY, dtype, size, operands, name)]
        if name == "Iota":
            return [self._node(nodes.IOTA, dtype, size)]
        if name in REDUCTIONS:
            return [self._reduce(name, self._real(op.inputs[0]), op.inputs[0].shape, output.shape)]
        if name in ("MatMul", "Conv2D", "ScatterAdd", "CumSum", "CumProd"):
            return [self._routine(op)]
        if name == "Gather":
            return [self._gather(op, part) for part in self._parts_of(op.inputs[0])]
        return [self._move(op, parts) for parts in zip(*map(self._parts_of, op.inputs))]

    def _move(self, op: Op, operands: Sequence[Node]) -> Node:
        x, source, shape = operands[0], op.inputs[0].shape, op.output.shape
        strides = dense_strides(source)
        if op.name == "Reshape":
            return x
        if op.name == "BroadcastTo":
            return self._broadcast(x, source, shape)
        if op.name == "Transpose":
            return self._view(x, Layout.of(shape, [strides[axis] for axis in op.attrs["perm"]]))
        if op.name == "Slice":
            steps = [step * stride for step, stride in zip(op.attrs["steps"], strides)]
            return self._view(x, Layout.of(shape, steps, _region(op.attrs["begin"], shape, strides).offset))
        pieces = self._concatenated(op, operands) if op.name == "Concat" else self._padded(op, *operands)
        parts, layouts = zip(*(piece for piece in pieces if piece[0].size))
        return parts[0] if len(parts) == 1 else self._node(nodes.ASSEMBLE, x.dtype, op.output.size, parts, layouts)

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
                slab = _region((*head[:axis], start), (*inner[:axis], stop - start, *outer[axis + 1 :]), strides)
                pieces.append((self._broadcast(filler, (1,), (slab.size,)), slab))
        return pieces

    def _gather(self, op: Op, table: Node) -> Node:
        (x, indices), axis = op.inputs, op.attrs["axis"]
        if not x.size:
            return self._constant(0, table.dtype, op.output.size)
        before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        shape = (before, indices.size, after)
        spread = self._broadcast(self._real(indices), (indices.size, 1), shape)
        lookup = nodes.Lookup(Layout.of(shape, (x.shape[axis] * after, 0, 1)), after, x.shape[axis])
        return self._node(nodes.LOOKUP, table.dtype, op.output.size, (spread, table), lookup)

    def _reduce(self, name: str, x: Node, source: Shape, shape: Shape) -> Node:
        size = math.prod(shape)
        if not x.size:
            return self._constant(identity_of(name, x.dtype), x.dtype, size)
        if x.size == size:
            return x
        layout = Layout.of(source, _broadcast_strides(shape, source))
        if x.dtype.kind == "f" and name in WITHOUT_NAN and _is_never_nan(x):
            name = WITHOUT_NAN[name]
        return self._node(nodes.REDUCE, x.dtype, size, (x,), nodes.Reduction(name, layout))

    def _routine(self, op: Op) -> Node:
        operands = tuple(map(self._real, op.inputs))
        shape, dtype, size = op.output.shape, op.output.dtype, op.output.size
        detail: Any
        if op.name == "ScatterAdd":
            if not operands[1].size:
                return operands[0]
            detail = nodes.Scatter(shape[0], shape[1], operands[1].size)
        elif op.name in ("CumSum", "CumProd"):
            axis = op.attrs["axis"]
            around = (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
            detail = nodes.Scan(op.name, around, op.attrs["exclusive"], op.attrs["reverse"])
        elif not operands[0].size:
            return self._constant(0, dtype, size)
        elif op.name == "MatMul" and 1 in shape[-2:]:
            return self._matrix_by_vector(op, *operands)
        else:
            operands, detail = (self._matmul if op.name == "MatMul" else self._convolution)(op, *operands)
        return self._node(nodes.ROUTINE, dtype, size, operands, detail)

    def _matrix_by_vector(self, op: Op, a: Node, b: Node) -> Node:
        left, right = (tensor.shape for tensor in op.inputs)
        (*batches, rows, columns), depth = op.output.shape, left[-1]
        space = (*batches, rows, depth, columns)
        lefts, rights = (
            self._broadcast(a, (*left, 1), space),
            self._broadcast(b, (*right[:-2], 1, depth, columns), space),
        )
        shape = (*batches, rows, 1, columns)
        if _strided(b, right)[1][-2] == 1:  # sum along the axis that is contiguous in memory
            swapped = Layout.of((math.prod(batches) * rows, columns, depth), (depth * columns, 1, columns))
            lefts, rights = self._view(lefts, swapped), self._view(rights, swapped)
            space, shape = (*batches, rows, columns, depth), (*batches, rows, columns, 1)
        products = self._node(nodes.APPLY, a.dtype, lefts.size, (lefts, rights), "Mul")
        return self._reduce("ReduceSum", products, space, shape)

    def _matmul(self, op: Op, a: Node, b: Node) -> tuple[tuple[Node, ...], Contraction]:
        (left, right), (*batches, rows, columns) = (tensor.shape for tensor in op.inputs), op.output.shape
        (source, a_strides), (b, b_strides) = _strided(a, left), _strided(b, right)
        # Each panel reads all of the left operand, so one that jumps far at each step is better copied first.
        jumps = abs(a_strides[-1]) * a.dtype.size >= 1024 and columns >= 128
        a, a_strides = (a, dense_strides(left)) if jumps else (source, a_strides)
        a_batches = Layout.of(batches, _broadcast_strides(left, left, a_strides))
        b_batches = Layout.of(batches, _broadcast_strides(right, right, b_strides))
        a_rows, a_depth = Layout.of([rows], a_strides[-2:]), Layout.of(left[-1:], a_strides[-1:])
        return (a, b), Contraction(a_batches, a_rows, a_depth, b_batches, b_strides[-2], b_strides[-1], columns)

    def _convolution(self, op: Op, x: Node, weights: Node) -> tuple[tuple[Node, ...], Contraction]:
        image, window = (tensor.shape for tensor in op.inputs)
        each, down, across, _ = dense_strides(image)
        (step_down, step_across), (gap_down, gap_across) = op.attrs["strides"], op.attrs["dilations"]
        rows = Layout.of(op.output.shape[:3], (each, down * step_down, across * step_across))
        depth = Layout.of(window[:3], (down * gap_down, across * gap_across, 1))
        weights, strides = _strided(weights, (depth.size, window[3]))
        return (x, weights), Contraction(Layout(()), rows, depth, Layout(()), strides[0], strides[1], window[3])


def _is_never_nan(node: Node) -> bool:
    """`Maximum` and `Minimum` give their second operand if the first is NaN."""
    if node.kind != nodes.APPLY or node.detail not in ("Maximum", "Minimum"):
        return False
    return node.operands[1].kind == nodes.CONSTANT and not math.isnan(node.operands[1].detail)


def _region(start: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> Layout:
    return Layout.of(shape, strides, sum(position * stride for position, stride in zip(start, strides)))


def _strided(node: Node, shape: Shape) -> tuple[Node, Sequence[int]]:
    """Looks through a transpose, so that a routine reads its operand where it is."""
    strides = dense_strides(shape)
    if node.kind == nodes.VIEW:
        try:
            moving = tuple(_broadcast_strides(shape, shape))
            access = node.detail.follow(Access(0, moving), shape)
        except SplitNeededError:
            access = None
        if access and not access.offset:
            return node.operands[0], access.strides
    return node, strides
