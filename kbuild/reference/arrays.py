"""Tensors as NumPy arrays. While a graph is evaluated, a 16-bit float is carried in a float32."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kbuild.description.dtypes import BFLOAT16, BOOL, FLOAT16, UINT32, UINT64, DType

Array = NDArray[Any]


def numpy_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if dtype == BFLOAT16 else dtype.name)


def carrier_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype(np.float32 if dtype in (FLOAT16, BFLOAT16) else dtype.name)


def carried(x: Array, dtype: DType) -> Array:
    return x.astype(carrier_type(dtype), copy=False)


def rounded(x: Array, dtype: DType) -> Array:
    """The nearest values of `dtype`. Those of a 16-bit float are reached through float32."""
    x = carried(x, dtype)
    return carried(x.astype(numpy_type(dtype)), dtype) if dtype in (FLOAT16, BFLOAT16) else x


def cast(x: Array, dtype: DType) -> Array:
    if dtype == BOOL:
        return np.asarray(x != 0)
    if x.dtype.kind != "f" or not dtype.is_integer:
        return rounded(x, dtype)
    if dtype == UINT64:
        upper_half = _truncated(x - 2.0**63, 64) ^ np.int64(-(2**63))
        return np.where(x >= 2.0**63, upper_half, _truncated(x, 64)).astype(np.uint64)
    return carried(_truncated(x, 64 if dtype.size == 8 or dtype == UINT32 else 32), dtype)


def _truncated(x: Array, bits: int) -> Array:
    """As x86 converts: the least value stands for NaN and for whatever does not fit."""
    limit = 2.0 ** (bits - 1)
    return np.where(np.abs(x) < limit, x, -limit).astype(f"int{bits}")
