"""Scales the weights among sample inputs, so that a deep graph's values neither grow nor saturate."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from kbuild.description import Graph, Op
from kbuild.reference.arrays import Array
from kbuild.reference.evaluation import compute, walk
from kbuild.reference.structured import MOVES

_MOST_DOUBLINGS = 24
_TOLERATED_DOUBLINGS = {"MatMul": 0, "Mul": 2}  # the ops that are linear in each operand


class _Traced(NamedTuple):
    array: Array
    source: int | None = None  # the position of the input that this only rearranges, as it was before any scaling


def scaled(graph: Graph, inputs: Sequence[Array], free: Collection[int]) -> list[Array]:
    """An input in `free` whose first use is in a product gets the power of two that brings the product nearest 1."""
    factors: dict[int, float] = {}
    positions = {tensor.id: position for position, tensor in enumerate(graph.inputs) if position in free}

    def step(op: Op, *values: _Traced) -> _Traced:
        operands = [value._replace(source=positions.get(x.id, value.source)) for x, value in zip(op.inputs, values)]
        sources = [x.source for x in operands if x.source is not None]
        moves = op.name in MOVES or (op.name == "Cast" and op.output.dtype.kind == "f")
        if moves and op.name != "Concat" and operands and sources == [operands[0].source]:
            return _Traced(compute(op, *(x.array for x in operands)), sources[0])
        arrays = [x.array * factors[x.source] if x.source in factors else x.array for x in operands]
        result = np.matmul(*arrays) if op.name == "MatMul" else compute(op, *arrays)
        fresh = [source for source in sources if source not in factors]
        factors.update(dict.fromkeys(fresh, 1.0))
        if fresh and op.name in _TOLERATED_DOUBLINGS and sources.count(fresh[-1]) == 1 and result.size:
            size = math.sqrt(np.square(result, dtype=np.float64).mean())
            doublings = -round(math.log2(size)) if 0 < size < math.inf else 0
            if _TOLERATED_DOUBLINGS[op.name] < abs(doublings) <= _MOST_DOUBLINGS:
                factors[fresh[-1]] = 2.0**doublings
                result = result * 2.0**doublings
        return _Traced(result)

    walk(graph, inputs, _Traced, step)
    return [(x * factors[n]).astype(x.dtype) if factors.get(n, 1) != 1 else x for n, x in enumerate(inputs)]
