"""Works out every tensor's extents from those of the inputs."""

import functools
import math
from collections.abc import Callable

from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, as_value, times
from kbuild.description.graph import ELEMENTWISE, REDUCTIONS, UNKNOWN, Graph, Op, Tensor, same_layout

Shape = tuple[Index, ...]


class Extents:
    """Extents that must be equal are the same object, so tensors of equal shapes can share loops."""

    def __init__(self, code: Code, graph: Graph, read: Callable[[int, int], Value]) -> None:
        """`read(argument, axis)` gives an extent that the caller passed."""
        self._code, self._graph, self._read = code, graph, read
        self._shapes: dict[int, Shape] = {}
        self._broadcast_from: dict[Value, frozenset[Value]] = {}
        self._broadcasts: dict[frozenset[Value], Value] = {}
        for position, tensor in enumerate(graph.inputs):
            if UNKNOWN in tensor.shape:
                self._shapes[tensor.id] = self._given(position, tensor)
        for op in graph.ops:
            if UNKNOWN in op.output.shape:
                self._shapes[op.output.id] = self._after(op)

    def misfit(self) -> Value | None:
        """Whether the sizes of this call break an op's rule, or do not fill the results' buffers exactly."""
        graph, code = self._graph, self._code
        equal: dict[tuple[Index, Index], bool] = {}  # for each pair, whether the first may also be 1
        for op in graph.ops:
            result = self.of(op.output)
            if op.name in ELEMENTWISE or op.name == "BroadcastTo":
                for x in op.inputs:
                    equal |= {pair: equal.get(pair, True) for pair in zip(reversed(self.of(x)), reversed(result))}
            elif op.name == "Reshape" and not same_layout(op.inputs[0].shape, op.output.shape):
                equal[self.size(op.inputs[0]), self.size(op.output)] = False
        for position, x in graph.writes.items():
            equal |= dict.fromkeys(zip(self.of(x), self.of(graph.inputs[position])), False)
        for position, (declared, source) in enumerate(graph.outputs, len(graph.inputs)):
            if source and UNKNOWN in (*declared.shape, *source.shape):
                equal[self.size(source), functools.reduce(times, self._given(position, declared))] = False
        faults = []
        for (first, second), may_be_one in equal.items():
            if first is not second and Value in (type(first), type(second)) and not (may_be_one and first == 1):
                differs = ~as_value(code, first).equals(second)
                faults.append(differs & ~as_value(code, first).equals(1) if may_be_one else differs)
        return functools.reduce(Value.__or__, faults) if faults else None

    def _given(self, position: int, tensor: Tensor) -> Shape:
        return tuple(self._read(position, axis) if n == UNKNOWN else n for axis, n in enumerate(tensor.shape))

    def of(self, tensor: Tensor) -> Shape:
        return self._shapes.get(tensor.id, tensor.shape)

    def unknown(self) -> list[Value]:
        return [extent for shape in self._shapes.values() for extent in shape if isinstance(extent, Value)]

    def size(self, tensor: Tensor) -> Index:
        return functools.reduce(times, self.of(tensor))

    def _after(self, op: Op) -> Shape:
        source, shape = self.of(op.inputs[0]), op.output.shape
        if op.name == "Transpose":
            return tuple(source[axis] for axis in op.attrs["perm"])
        if op.name == "Iota":
            return (source[op.attrs["axis"]],)
        if op.name in REDUCTIONS:
            return tuple(extent if declared == UNKNOWN else declared for extent, declared in zip(source, shape))
        if op.name in ELEMENTWISE or op.name == "BroadcastTo":
            operands = [self.of(x) for x in op.inputs]
            aligned = zip(*((1,) * (len(shape) - len(operand)) + operand for operand in operands))
            return tuple(self._broadcast(extents) if n == UNKNOWN else n for n, extents in zip(shape, aligned))
        unknown = [extent for extent in source if isinstance(extent, Value)]
        if not same_layout(op.inputs[0].shape, shape):
            unknown = [as_value(self._code, self.size(op.inputs[0])).binary("udiv", -math.prod(shape))]
        return tuple(unknown.pop(0) if extent == UNKNOWN else extent for extent in shape)

    def _broadcast(self, extents: Shape) -> Value:
        unknown = [extent for extent in extents if isinstance(extent, Value)]
        sources = [self._broadcast_from.get(extent, frozenset([extent])) for extent in unknown]
        joint = frozenset().union(*sources)
        if joint in sources:
            return unknown[sources.index(joint)]
        if joint not in self._broadcasts:
            self._broadcasts[joint] = functools.reduce(lambda a, b: a.equals(1).select(b, a), unknown)
            self._broadcast_from[self._broadcasts[joint]] = joint
        return self._broadcasts[joint]
