"""Evaluates a graph, op by op."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from kbuild.description import Graph, Op, Tensor
from kbuild.reference.arrays import Array, carried, carrier_type, numpy_type
from kbuild.reference.elementwise import finished, unrounded
from kbuild.reference.structured import STRUCTURED

Value = TypeVar("Value")


class Results(NamedTuple, Generic[Value]):
    outputs: list[Value | None]  # None for an output that is not written
    written: dict[int, Value]  # what is left in each written input, by its position


def evaluate(graph: Graph, inputs: Sequence[Array]) -> Results[Array]:
    """Every op rounds to its own type. Functions, sums and products are worked out in float64 first."""
    outputs, written = walk(graph, inputs, lambda x: x, compute)

    def stored(x: Array, tensor: Tensor) -> Array:
        return x.astype(numpy_type(tensor.dtype), order="C").reshape(tensor.shape)

    with np.errstate(all="ignore"):
        return Results(
            [None if x is None else stored(x, output.declared) for x, output in zip(outputs, graph.outputs)],
            {position: stored(x, graph.inputs[position]) for position, x in written.items()},
        )


def status_of(graph: Graph, inputs: Sequence[Array]) -> int:
    """See `Graph.status`."""
    if not graph.status:
        return 0
    needed = {graph.status.id}
    for op in reversed(graph.ops):
        needed.update(x.id for x in op.inputs if op.output.id in needed)
    ops = tuple(op for op in graph.ops if op.output.id in needed)
    (status,) = evaluate(graph._replace(ops=ops, outputs=(), writes={}).with_status_output(), inputs).outputs
    assert status is not None
    return int(status[0])


def compute(op: Op, *operands: Array) -> Array:
    if op.name in STRUCTURED:
        return carried(STRUCTURED[op.name](op, *operands), op.output.dtype)
    return finished(op, unrounded(op, *operands))


def last_uses(graph: Graph) -> dict[int, int]:
    """For each tensor that is read, the position of the last op that needs it."""
    last = {tensor.id: position for position, op in enumerate(graph.ops) for tensor in op.inputs}
    return last | {tensor.id: len(graph.ops) for tensor in graph.results}


def walk(
    graph: Graph, inputs: Sequence[Array], lift: Callable[[Array], Value], step: Callable[..., Value]
) -> Results[Value]:
    """Calls `step(op, *operands)` for each op, and keeps a value only while it is needed."""
    given = {tensor.id: x for tensor, x in zip(graph.inputs, inputs, strict=True)}
    last = last_uses(graph)
    values: dict[int, Value] = {}

    def value_of(tensor: Tensor) -> Value:
        if tensor.id not in values:
            x = given[tensor.id] if tensor.value is None else np.array(tensor.value, carrier_type(tensor.dtype))
            values[tensor.id] = lift(carried(x, tensor.dtype).reshape(tensor.shape))
        return values[tensor.id]

    with np.errstate(all="ignore"):
        for position, op in enumerate(graph.ops):
            if op.output.id in last:
                values[op.output.id] = step(op, *map(value_of, op.inputs))
            for tensor in op.inputs:
                if last[tensor.id] == position:
                    values.pop(tensor.id, None)
        return Results(
            [value_of(output.source) if output.source else None for output in graph.outputs],
            {position: value_of(tensor) for position, tensor in graph.writes.items()},
        )
