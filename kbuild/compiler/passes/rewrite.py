"""Rewrites a graph into one with the same results that moves less data."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.description.builder import Builder
from kbuild.description.dtypes import FLOAT32, FLOAT64
from kbuild.description.graph import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    ELEMENTWISE,
    REDUCTIONS,
    Graph,
    Op,
    Shape,
    Tensor,
)
from kbuild.description.sizes import hint, is_known


def rewrite(graph: Graph, fast_math: bool = False) -> Graph:
    """Ops that the results no longer need are left in; lowering drops them."""
    names = {op.name for op in graph.ops}
    for needs, kind in (("Pad", _JoinPads), ("BroadcastTo", _BroadcastLate), ("Windows", _ChannelsLast)):
        if needs in names:
            graph = kind(graph).run()
    if any(condition.broadcasts for condition in graph.conditions):
        graph = _at_readers_extents(graph)
    return _Reciprocals(graph).run() if fast_math and "Div" in names else graph


def simplified(graph: Graph) -> Graph:
    """With no op that is not needed, and no reshape of a reshape."""
    return without_unused_ops(_JoinReshapes(graph).run())


def without_unused_ops(graph: Graph) -> Graph:
    needed = {x.id for x in graph.results}
    for op in reversed(graph.ops):
        if op.output.id in needed:
            needed.update(x.id for x in op.inputs)
    return graph._replace(ops=tuple(op for op in graph.ops if op.output.id in needed))


def builder_after(graph: Graph) -> Builder:
    """One whose tensors' ids are not the graph's."""
    tensors = (*graph.inputs, *(x for op in graph.ops for x in (*op.inputs, op.output)), *graph.writes.values())
    results = (x for output in graph.outputs for x in output if x)
    return Builder(first_id=1 + max(x.id for x in (*tensors, *results)))


def _at_readers_extents(graph: Graph) -> Graph:
    """Computes an elementwise op over its readers' unknown extents, which its own either equal or are broadcast to.

    Then only what is loaded may be broadcast, and a chain of such ops is one loop.
    """
    wanted: dict[int, Shape] = {x.id: x.shape for x in graph.results}
    ops = []
    for op in reversed(graph.ops):
        if op.name in ELEMENTWISE:
            op = op._replace(output=op.output._replace(shape=wanted.get(op.output.id, op.output.shape)))
        for x in op.inputs:
            pairs = zip(x.shape, op.output.shape[-len(x.shape) :])
            shape = tuple(own if is_known(own) else n for own, n in pairs) if op.name in ELEMENTWISE else x.shape
            wanted[x.id] = shape if wanted.get(x.id, shape) == shape else x.shape
        ops.append(op)
    made = {op.output.id: op.output for op in ops}
    return graph._replace(
        ops=tuple(op._replace(inputs=tuple(made.get(x.id, x) for x in op.inputs)) for op in ops[::-1])
    )


class _Rewriter:
    """Copies a graph op by op. A subclass gives a replacement for the ops that it improves."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.b = builder_after(graph)
        self._replaced: dict[int, Tensor] = {}

    def run(self) -> Graph:
        graph = self._graph
        for op in graph.ops:
            self.b.origin = op.origin
            op = op._replace(inputs=tuple(map(self._current, op.inputs)))
            if replacement := self.improve(op):
                self._replaced[op.output.id] = replacement
            else:
                self.b.append(op)
        outputs = tuple(x._replace(source=x.source and self._current(x.source)) for x in graph.outputs)
        writes = {position: self._current(x) for position, x in graph.writes.items()}
        return graph._replace(ops=tuple(self.b.ops), outputs=outputs, writes=writes)

    def _current(self, x: Tensor) -> Tensor:
        return self._replaced.get(x.id, x)

    def made_by(self, name: str, x: Tensor) -> Op | None:
        op = self.b.producers.get(x.id)
        return op if op and op.name == name else None

    def improve(self, op: Op) -> Tensor | None:
        raise NotImplementedError


class _JoinReshapes(_Rewriter):
    def improve(self, op: Op) -> Tensor | None:
        earlier = op.name == "Reshape" and self.made_by("Reshape", op.inputs[0])
        return self.b.reshape(earlier.inputs[0], op.output.shape) if earlier else None


class _BroadcastLate(_Rewriter):
    """Computes on a tensor before it is broadcast, not after."""

    def improve(self, op: Op) -> Tensor | None:
        if op.name not in ELEMENTWISE or not any(self.made_by("BroadcastTo", x) for x in op.inputs):
            return None
        operands = [made.inputs[0] if (made := self.made_by("BroadcastTo", x)) else x for x in op.inputs]
        return self.b.broadcast(self.b.elementwise(op.name, operands, op.output.dtype), op.output.shape)


class _Reciprocals(_Rewriter):
    """Multiplies by the reciprocal of a divisor that serves many elements. This changes the rounding."""

    def improve(self, op: Op) -> Tensor | None:
        if (
            op.name != "Div"
            or op.output.dtype not in (FLOAT32, FLOAT64)
            or hint(op.inputs[1].size) * 4 > hint(op.output.size)
        ):
            return None
        x, divisor = op.inputs
        return self.b.apply("Mul", x, self.b.apply("Div", self.b.constant([1], x.dtype, (1,)), divisor))


class _Piece(NamedTuple):
    start: int
    tensor: Tensor


class _JoinPads(_Rewriter):
    """The gradient of slices is a sum of tensors that are padded with zeros. If they fill an axis, it is a `Concat`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._sums: dict[int, tuple[int, list[_Piece]]] = {}  # the axis, and the pieces along it

    def _pieces(self, x: Tensor) -> tuple[int, list[_Piece]] | None:
        pad = self.made_by("Pad", x)
        if not pad or repr(pad.inputs[1].value) not in ("(0,)", "(0.0,)"):
            return self._sums.pop(x.id, None)
        axes = [axis for axis, extent in enumerate(x.shape) if extent != pad.inputs[0].shape[axis]]
        return (axes[0], [_Piece(pad.attrs["head"][axes[0]], pad.inputs[0])]) if len(axes) == 1 else None

    def improve(self, op: Op) -> Tensor | None:
        if op.name != "Add" or op.inputs[0].shape != op.inputs[1].shape:
            return None
        left, right = map(self._pieces, op.inputs)
        if not left or not right or left[0] != right[0]:
            return None
        axis, pieces = left[0], left[1]
        pieces += right[1]
        self._sums[op.output.id] = (axis, pieces)
        if len(pieces) > op.output.shape[axis] or sum(x.tensor.shape[axis] for x in pieces) != op.output.shape[axis]:
            return None
        ordered = sorted(pieces, key=lambda piece: piece.start)
        if any(x.start + x.tensor.shape[axis] != following.start for x, following in itertools.pairwise(ordered)):
            return None
        return self.b.concat([self.b.apply("Add", x.tensor, 0) for x in ordered], axis)  # as a sum does, -0 gives 0


def _last(values: Sequence[int]) -> Shape:
    return tuple(values[axis] for axis in CHANNELS_LAST)


class _ChannelsLast(_Rewriter):
    """Convolutions work with the channels last. This keeps the ops between them so, and drops the transposes."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._inputs = {x.id for x in graph.inputs}

    def _twin(self, x: Tensor) -> Tensor | None:
        """The same with its channels last, if that is how it was made."""
        op = self.made_by("Transpose", x)
        return (
            op.inputs[0] if op and op.attrs["perm"] == CHANNELS_FIRST and op.inputs[0].id not in self._inputs else None
        )

    def _turned(self, x: Tensor) -> Tensor:
        if x.size == 1 and len(x.shape) == 1:
            return x
        return self._twin(x) or self.b.transpose(self.b.reshape(x, (1,) * (4 - len(x.shape)) + x.shape), CHANNELS_LAST)

    def improve(self, op: Op) -> Tensor | None:
        b, attrs, shape = self.b, op.attrs, op.output.shape
        if op.name == "Transpose":
            return self._twin(op.inputs[0]) if attrs["perm"] == CHANNELS_LAST else None
        if len(shape) != 4 or not any(map(self._twin, op.inputs)):
            return None
        if op.name in ELEMENTWISE:
            if not any(self._twin(x) and x.shape == shape for x in op.inputs):
                return None
            turned = b.elementwise(op.name, list(map(self._turned, op.inputs)), op.output.dtype)
        elif op.name in REDUCTIONS:
            turned = b.reduce(op.name, self._turned(op.inputs[0]), map(CHANNELS_LAST.index, attrs["axes"]))
        elif op.name == "Concat":
            turned = b.concat(list(map(self._turned, op.inputs)), CHANNELS_LAST.index(attrs["axis"]))
        elif op.name in ("Pad", "Slice"):
            moved = {name: _last(values) for name, values in attrs.items()}
            turned = b.add(op.name, map(self._turned, op.inputs), _last(shape), op.output.dtype, **moved)
        else:
            return None
        return b.transpose(turned, CHANNELS_FIRST)
