"""Inputs on which a graph's results are finite, and tell a right kernel from a wrong one."""

from typing import NamedTuple

import numpy as np

from kbuild.description import Graph, Op, Tensor
from kbuild.description.dtypes import DType
from kbuild.description.graph import COMPARISONS, ROUNDING
from kbuild.reference.arrays import Array, numpy_type
from kbuild.reference.structured import MOVES
from kbuild.verify.scaling import scaled

# A long input repeats a random block. Its length is prime, so no stride of a loop lines up with it.
_PERIOD = 16381
_KEPT = 64


class _Domain(NamedTuple):
    urgency: int  # of several wishes for one tensor, the most urgent is granted
    low: float
    high: float
    step: float = 0  # half of the values are multiples of this


_ANY = _Domain(0, -2, 2)
_TIES = _Domain(1, -3, 3, step=0.5)
_DIVISOR = _Domain(1, -2, 2)  # ties would make it 0
_POSITIVE = _Domain(2, 0.1, 0.9)
_ABOVE_ONE = _Domain(3, 1.1, 2)
_SMALL = _Domain(4, 0.1, 0.45)
_INDEX_URGENCY = 6
_FIRST_OPERAND = {
    **dict.fromkeys(("Sqrt", "Log", "Log1p"), _POSITIVE),
    **dict.fromkeys(("Asin", "ACos", "Atanh"), _Domain(2, -0.9, 0.9)),
    **dict.fromkeys(("Sign", "ReduceMax", "ReduceMin", *ROUNDING), _TIES),
    "Acosh": _ABOVE_ONE,
}
_PASSING = frozenset({
    "Add", "Mul", "Div", "Cast", "Maximum", "Minimum", "Select", "Pow", "Tanh", "Mod", "FloorMod", "FloorDiv",
    "ReduceSum", "ReduceMax", "ReduceMin", "CumSum", "ScatterAdd", "MatMul", *MOVES, *ROUNDING,
})  # fmt: skip


def sample_inputs(graph: Graph, seed: int = 0, stray: bool = True, sparse: bool = False) -> list[Array]:
    """Seeds 2n and 2n + 1 give opposite booleans, so that a pair takes both sides of a single flag.

    With `stray`, a few indices are out of range and a few integer divisors are 0. With `sparse`, long floats are
    mostly 0, so that each of the other elements still stands out in a long sum.
    """
    domains, inputs = _domains(graph), []
    for position, tensor in enumerate(graph.inputs):
        domain = domains.get(tensor.id, _ANY)
        random = np.random.default_rng([seed // 2 if tensor.dtype.kind == "b" else seed, position])
        block = _block(random, min(tensor.size, _PERIOD), tensor.dtype, domain, stray)
        x = np.resize(block ^ bool(seed % 2) if tensor.dtype.kind == "b" else block, tensor.shape)
        if sparse and tensor.dtype.kind == "f" and tensor.size > 4 * _KEPT and domain in (_ANY, _TIES):
            _thin_out(random, x.reshape(-1))
        inputs.append(x)
    if sparse or not any(op.name in ("MatMul", "Windows") for op in graph.ops):
        return inputs
    floats = ((n, x) for n, x in enumerate(graph.inputs) if x.dtype.kind == "f")
    return scaled(
        graph, inputs, {n for n, x in floats if domains.get(x.id, _ANY) in (_ANY, _TIES, _DIVISOR, _POSITIVE)}
    )


def _domains(graph: Graph) -> dict[int, _Domain]:
    """Carries each op's wishes for its operands back toward the inputs."""
    domains: dict[int, _Domain] = {}
    counts = {}  # of the tensors that hold 0, 1, 2...
    after_product: set[int] = set()
    for op in graph.ops:
        if op.name == "Iota" or (op.name in ("Reshape", "Cast") and op.inputs[0].id in counts):
            counts[op.output.id] = op.output.size
        if op.name == "MatMul" or any(x.id in after_product for x in op.inputs):
            after_product.add(op.output.id)
    for op in reversed(graph.ops):
        wishes = _own_wishes(op) + _passed_on(op, domains.get(op.output.id, _ANY))
        if op.name == "MatMul" and any(x.id in after_product for x in op.inputs):
            wishes = []  # weights of one sign would make every row of a deep graph alike
        if op.name == "Equal" and op.inputs[1].id in counts:
            wishes.append((op.inputs[0], _index(counts[op.inputs[1].id])))
        for tensor, domain in wishes:
            known = domains.get(tensor.id, _ANY)
            if (domain.urgency, -domain.high) > (known.urgency, -known.high):
                domains[tensor.id] = domain
    return domains


def _index(extent: float) -> _Domain:
    return _Domain(_INDEX_URGENCY, 0, extent)


def _own_wishes(op: Op) -> list[tuple[Tensor, _Domain]]:
    if not op.inputs:
        return []
    first, last = op.inputs[0], op.inputs[-1]
    if op.name in _FIRST_OPERAND:
        return [(first, _FIRST_OPERAND[op.name])]
    if op.name in ("Gather", "ScatterAdd"):
        return [(op.inputs[1], _index(first.shape[op.attrs.get("axis", 0)]))]
    if op.name == "Less" and first.dtype.is_integer and last.value and 0 < last.value[0] < 2**31:
        return [(first, _index(last.value[0]))]  # as in the check of a coordinate
    if op.name in COMPARISONS or (op.name == "Cast" and op.output.dtype.kind != "f"):
        return [(x, _TIES) for x in op.inputs]
    if op.name == "Pow" and not (last.value and all(float(value).is_integer() for value in last.value)):
        return [(first, _POSITIVE), (last, _POSITIVE)] if first.dtype.is_integer else [(first, _POSITIVE)]
    if op.name in ("ReduceProd", "CumProd"):
        spread = min(0.5, 16 * op.output.size / max(1, first.size)) if op.name == "ReduceProd" else 0.05
        return [(first, _Domain(5, 1 - spread, 1 + spread))]
    if op.name in ("Div", "FloorDiv", "Mod", "FloorMod"):
        return [(last, _DIVISOR)]
    return []


def _passed_on(op: Op, domain: _Domain) -> list[tuple[Tensor, _Domain]]:
    if op.name == "Sub" and domain in (_POSITIVE, _ABOVE_ONE):
        return [(op.inputs[0], _ABOVE_ONE), (op.inputs[1], _SMALL)]
    if op.name == "Neg":
        return [(op.inputs[0], domain._replace(low=-domain.high, high=-domain.low))]
    if op.name == "Mul" and op.inputs[0] == op.inputs[1] and domain.low > 0:
        return []
    passes = op.name in _PASSING or (op.name == "Sub" and domain.urgency in (1, _INDEX_URGENCY))
    return [(x, domain) for x in op.inputs] if passes else []


def _block(random: np.random.Generator, count: int, dtype: DType, domain: _Domain, stray: bool) -> Array:
    block: Array
    if dtype.kind == "b":
        block = random.random(count) < 0.5
    elif dtype.is_integer:
        low, high = _integer_range(domain, stray)
        block = np.floor(random.uniform(max(low, dtype.least), min(high, dtype.greatest), count))
        if domain == _DIVISOR and not stray:
            block[block == 0] = 1
    elif dtype.kind == "c":
        block = random.uniform(domain.low, domain.high, 2 * count).view(np.complex128)
    else:
        block = random.uniform(domain.low, domain.high, count)
        if domain.step:
            block = np.where(random.random(count) < 0.5, np.rint(block / domain.step) * domain.step, block)
    return block.astype(numpy_type(dtype))


def _integer_range(domain: _Domain, stray: bool) -> tuple[float, float]:
    if domain.urgency == _INDEX_URGENCY:
        margin = domain.high / 64 if stray else 0
        return -margin, domain.high + margin
    if domain == _ANY:
        return -100, 100
    return (1, 8) if domain.low > 0 else (-7, 8)


def _thin_out(random: np.random.Generator, flat: Array) -> None:
    """Keeps both ends, where loops go wrong, and a few elements between; none of them small."""
    places = np.r_[:_KEPT, -_KEPT:0, random.integers(flat.size, size=2 * _KEPT)]
    kept = flat[places]
    flat[:] = 0
    flat[places] = np.where(np.abs(kept) < 1, 1.5, kept)
