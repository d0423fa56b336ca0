"""Compares a kernel's results with the intervals that hold every right result."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kbuild.description import Graph, Op, Tensor
from kbuild.description.dtypes import BFLOAT16, FLOAT16
from kbuild.reference.arrays import Array, carried
from kbuild.reference.evaluation import Results, Value, walk
from kbuild.reference.structured import STRUCTURED
from kbuild.verify.intervals.bounds import BY_THE_GRAPH, Bounds, Tolerance, exactly
from kbuild.verify.intervals.elementwise import bound_elementwise
from kbuild.verify.intervals.structured import bound_structured

# Four ulps. A result that has been through one of these types is no more precise than that.
_SHORT_CLOSENESS = {FLOAT16: 2.0**-8, BFLOAT16: 2.0**-5}


class Finding(NamedTuple):
    name: str  # such as "output 0"
    size: int
    loose: Array | None  # marks the elements that are not yet compared closely enough; None if there are none
    fault: str | None = None
    is_finite: bool = True  # somewhere; NaN throughout would hide any fault before it

    @property
    def compared(self) -> int:
        return self.size - (0 if self.loose is None else int(np.count_nonzero(self.loose)))


def expect(graph: Graph, inputs: Sequence[Array], tolerance: Tolerance) -> Results[Bounds]:
    def step(op: Op, *operands: Bounds) -> Bounds:
        return (bound_structured if op.name in STRUCTURED else bound_elementwise)(tolerance, op, *operands)

    return walk(graph, inputs, exactly, step)


def compare(
    graph: Graph, expected: Results[Bounds], actual: Results[Array], tolerance: Tolerance = BY_THE_GRAPH
) -> list[Finding]:
    closeness = closeness_by_tensor(graph, tolerance)
    with np.errstate(all="ignore"):
        return [
            _compare(name, x, bounds, got, not tolerance.arithmetic, closeness.get(x.id, tolerance.closeness))
            for (name, x, bounds), (_, _, got) in zip(named(graph, expected), named(graph, actual), strict=True)
        ]


def named(graph: Graph, results: Results[Value]) -> Iterator[tuple[str, Tensor, Value]]:
    """Each result, with the tensor that it comes from in the shape that the caller sees."""
    for position, (value, (declared, source)) in enumerate(zip(results.outputs, graph.outputs)):
        if value is not None and source:
            yield f"output {position}", source._replace(shape=declared.shape), value
    for position in sorted(results.written):
        yield f"input {position}", graph.writes[position], results.written[position]


def closeness_by_tensor(graph: Graph, tolerance: Tolerance) -> dict[int, float]:
    """By the id of each op's result. It follows the least precise type on the way there."""
    found: dict[int, float] = {}
    for op in graph.ops:
        own = _SHORT_CLOSENESS.get(op.output.dtype, tolerance.closeness)
        found[op.output.id] = max([own, *(found.get(x.id, own) for x in op.inputs)])
    return found


def allowance(expected: Array, closeness: float) -> Array:
    """How far each element may be off: a share of its own size, or of the mean size if that is more."""
    if expected.dtype.kind not in "fc":
        return np.zeros(1)
    sizes = np.nan_to_num(np.abs(expected), copy=False, nan=0, posinf=0)
    return np.asarray(closeness * np.maximum(sizes, float(sizes.mean(dtype=np.float64)) if sizes.size else 0))


def as_carried(stored: Array, tensor: Tensor) -> Array:
    """A boolean stays a byte, since a kernel may have written any."""
    return (stored.view(np.uint8) if tensor.dtype.kind == "b" else carried(stored, tensor.dtype)).reshape(tensor.shape)


def describe_fault(name: str, got: Array, wrong: Array, *ends: Array) -> str:
    first = int(np.argmax(wrong))
    place = [int(n) for n in np.unravel_index(first, got.shape)]
    right = " to ".join(dict.fromkeys(str(end.flat[first]) for end in ends))
    count = f"{np.count_nonzero(wrong):,} of {got.size:,} elements are wrong"
    return f"{name} is {got.flat[first]!s} at {place}, not {right}; {count}"


def _compare(name: str, tensor: Tensor, bounds: Bounds, stored: Array, signed_zeros: bool, closeness: float) -> Finding:
    low, high, unknown = bounds
    got = as_carried(stored, tensor).reshape(low.shape)
    right = np.ones(low.shape, bool)
    for part in (np.real, np.imag) if tensor.dtype.kind == "c" else (np.asarray,):
        right &= _within(part(got), part(low), part(high), signed_zeros and low is high)
    if unknown is not None:
        right |= unknown
    if not right.all():
        return Finding(name, tensor.size, None, describe_fault(name, got.reshape(tensor.shape), ~right, low, high))
    loose = unknown
    if low is not high:
        is_float = low.dtype.kind in "fc"
        wide = np.abs(high - low) > allowance(low / 2 + high / 2, closeness) if is_float else low != high
        loose = wide if unknown is None else wide | unknown
    loose = loose.reshape(tensor.shape) if loose is not None and loose.any() else None
    return Finding(name, tensor.size, loose, None, bool(np.isfinite(low).any()))


def _within(got: Array, low: Array, high: Array, bit_for_bit: bool) -> Array:
    if bit_for_bit and got.dtype.kind == "f":
        right = got.view(f"u{got.itemsize}") == low.view(f"u{got.itemsize}")
    else:
        right = (low <= got) & (got <= high)
    return np.asarray(right if right.all() else right | ((got != got) & (low != low)))
