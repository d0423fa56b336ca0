"""Compares a kernel's results with the bounds on them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kbuild.description import Graph, Op, Tensor
from kbuild.reference.arrays import Array, carried
from kbuild.reference.evaluation import Results, Value, walk
from kbuild.reference.structured import STRUCTURED
from kbuild.verify.intervals.bounds import Bounds, Tolerance, exactly
from kbuild.verify.intervals.elementwise import bound_elementwise
from kbuild.verify.intervals.structured import bound_structured


class Finding(NamedTuple):
    name: str  # such as "output 0"
    size: int
    compared: int  # the elements that could have been found wrong
    fault: str | None


def expect(graph: Graph, inputs: Sequence[Array], tolerance: Tolerance) -> Results[Bounds]:
    def step(op: Op, *operands: Bounds) -> Bounds:
        return (bound_structured if op.name in STRUCTURED else bound_elementwise)(tolerance, op, *operands)

    return walk(graph, inputs, exactly, step)


def compare(graph: Graph, expected: Results[Bounds], actual: Results[Array], signed_zeros: bool) -> list[Finding]:
    with np.errstate(all="ignore"):
        return [
            _compare(name, tensor, bounds, got, signed_zeros)
            for (name, tensor, bounds), (_, _, got) in zip(_named(graph, expected), _named(graph, actual), strict=True)
        ]


def _named(graph: Graph, results: Results[Value]) -> Iterator[tuple[str, Tensor, Value]]:
    for position, value in enumerate(results.outputs):
        if value is not None:
            yield f"output {position}", graph.outputs[position].declared, value
    for position in sorted(results.written):
        yield f"input {position}", graph.inputs[position], results.written[position]


def _compare(name: str, tensor: Tensor, bounds: Bounds, stored: Array, signed_zeros: bool) -> Finding:
    low, high, unknown = bounds
    is_flag = tensor.dtype.kind == "b"
    got = (stored.view(np.uint8) if is_flag else carried(stored, tensor.dtype)).reshape(low.shape)
    parts = (np.real, np.imag) if tensor.dtype.kind == "c" else (np.asarray,)
    right = np.ones(low.shape, bool)
    for part in parts:
        right &= _within(part(got), part(low), part(high), signed_zeros and low is high)
    if unknown is not None:
        right |= unknown
    left_out = low != high if is_flag else unknown
    compared = tensor.size - (0 if left_out is None else int(np.count_nonzero(left_out)))
    if right.all():
        return Finding(name, tensor.size, compared, None)
    first = int(np.argmin(right))
    place = [int(n) for n in np.unravel_index(first, tensor.shape)]
    ends = " to ".join(dict.fromkeys(str(end.flat[first]) for end in (low, high)))
    count = f"{tensor.size - np.count_nonzero(right):,} of {tensor.size:,} elements are wrong"
    return Finding(name, tensor.size, compared, f"{name} is {got.flat[first]!s} at {place}, not {ends}; {count}")


def _within(got: Array, low: Array, high: Array, bit_for_bit: bool) -> Array:
    if bit_for_bit and got.dtype.kind == "f":
        right = got.view(f"u{got.itemsize}") == low.view(f"u{got.itemsize}")
    else:
        right = (low <= got) & (got <= high)
    return np.asarray(right if right.all() else right | ((got != got) & (low != low)))
