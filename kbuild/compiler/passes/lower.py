"""From the graph of primitives to flat nodes. Reshapes vanish, and a complex tensor becomes two real ones."""

import math
from collections.abc import Sequence
from typing import Any

from kbuild.compiler.ir import nodes
from kbuild.compiler.ir.layout import Layout, broadcast_strides, dense_strides
from kbuild.compiler.ir.nodes import Buffer, Dataflow, Node, Result
from kbuild.compiler.ir.reductions import WITHOUT_NAN, identity_of
from kbuild.compiler.passes.operands import contraction, has_contiguous_depth, is_better_turned, is_in_panels
from kbuild.description.dtypes import PART_OF, DType, Number
from kbuild.description.graph import ELEMENTWISE, REDUCTIONS, Graph, Op, Shape, Tensor
from kbuild.description.sizes import spelled_out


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
        elif 1 in shape[-2:] and not is_in_panels(op, operands[1]):
            return self._matrix_by_vector(op, *operands)
        elif is_better_turned(op, operands[1]):
            return self._turned_product(op, *operands)
        else:
            operands, operation = contraction(op.inputs[0].shape, op.inputs[1].shape, shape[:-2], *operands)
        return self._kept(nodes.Call(dtype, size, operands, operation))

    def _turned_product(self, op: Op, a: Node, b: Node) -> Node:
        """As the transpose of the transposes' product."""
        (rows, depth), columns = op.inputs[0].shape[-2:], op.output.shape[-1]

        def turned(x: Node, outer: int, inner: int) -> Node:
            return self._view(x, Layout.of((inner, outer), (1, inner)))

        operands, shape = contraction(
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
        if has_contiguous_depth(op, b):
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
