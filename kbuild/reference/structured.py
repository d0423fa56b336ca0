"""What the primitives that move or combine elements compute."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kbuild.description import Op
from kbuild.reference.arrays import Array


def _slice(op: Op, x: Array) -> Array:
    picks = zip(op.attrs["begin"], op.attrs["steps"])
    return x[tuple(slice(begin, None, step) for begin, step in picks)][tuple(map(slice, op.output.shape))]


def _pad(op: Op, x: Array, value: Array) -> Array:
    result = np.full(op.output.shape, value[0], x.dtype)
    result[tuple(slice(head, head + extent) for head, extent in zip(op.attrs["head"], x.shape))] = x
    return result


def _gather(op: Op, x: Array, indices: Array) -> Array:
    axis = op.attrs["axis"]
    inside = (indices >= 0) & (indices < x.shape[axis])
    if not inside.any():
        return np.zeros(op.output.shape, x.dtype)
    result: Array = np.take(x, np.where(inside, indices, 0).astype(np.intp), axis)
    result[(slice(None),) * axis + (~inside,)] = 0
    return result


def _accumulator(x: Array) -> np.dtype[Any]:
    return np.dtype(np.float64) if x.dtype.kind == "f" else x.dtype


def _scatter_add(op: Op, base: Array, indices: Array, updates: Array) -> Array:
    inside = (indices >= 0) & (indices < len(base))
    width = base.shape[1]
    places = indices[inside].astype(np.intp)[:, None] * width + np.arange(width)
    result = base.astype(_accumulator(base)).ravel()
    np.add.at(result, places.ravel(), updates[inside].astype(result.dtype).ravel())
    return result.reshape(base.shape)


def _reduce(function: np.ufunc) -> Callable[[Op, Array], Array]:
    return lambda op, x: function.reduce(x, op.attrs["axes"], _accumulator(x), keepdims=True)


def _extreme(op: Op, x: Array) -> Array:
    least, greatest = _range_of(x.dtype)
    function, identity = (np.maximum, least) if op.name == "ReduceMax" else (np.minimum, greatest)
    return np.asarray(function.reduce(x, op.attrs["axes"], keepdims=True, initial=identity))


def _range_of(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _scan(op: Op, x: Array) -> Array:
    function, axis = np.add if op.name == "CumSum" else np.multiply, op.attrs["axis"]
    order = slice(None, None, -1 if op.attrs["reverse"] else 1)
    result = function.accumulate(np.moveaxis(x, axis, 0)[order], 0, _accumulator(x))
    if op.attrs["exclusive"]:
        result[1:], result[:1] = result[:-1], function.identity
    return np.moveaxis(result[order], 0, axis)


def _matmul(op: Op, a: Array, b: Array) -> Array:
    return np.asarray(a.astype(_accumulator(a)) @ b.astype(_accumulator(b)))


def _windows(op: Op, x: Array) -> Array:
    (down, across), (tall, wide) = op.attrs["strides"], op.attrs["dilations"]
    rows, columns, tap_rows, tap_columns = np.ix_(*map(np.arange, op.output.shape[1:5]))
    return x[:, rows * down + tap_rows * tall, columns * across + tap_columns * wide]


MOVES: dict[str, Callable[..., Array]] = {
    "Reshape": lambda op, x: x.reshape(op.output.shape),
    "BroadcastTo": lambda op, x: np.broadcast_to(x, op.output.shape),
    "Transpose": lambda op, x: x.transpose(op.attrs["perm"]),
    "Slice": _slice,
    "Windows": _windows,
    "Concat": lambda op, *pieces: np.concatenate(pieces, op.attrs["axis"]),
    "Pad": _pad,
    "Iota": lambda op: np.arange(op.output.size),
    "Gather": _gather,
}
EXTREMES: dict[str, Callable[..., Array]] = dict.fromkeys(("ReduceMax", "ReduceMin"), _extreme)
# These two kinds give floats in float64.
SUMS: dict[str, Callable[..., Array]] = {"ReduceSum": _reduce(np.add), "CumSum": _scan, "ScatterAdd": _scatter_add}
PRODUCTS: dict[str, Callable[..., Array]] = {
    "ReduceProd": _reduce(np.multiply),
    "CumProd": _scan,
    "MatMul": _matmul,
}
STRUCTURED = {**MOVES, **EXTREMES, **SUMS, **PRODUCTS}
