"""Element types, and the constants that they can hold."""

import math
from collections.abc import Iterable
from typing import NamedTuple

Number = bool | int | float


class DType(NamedTuple):
    name: str
    kind: str  # as in NumPy: b, i, u, f or c
    size: int  # in bytes

    def __repr__(self) -> str:
        return self.name

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def least(self) -> int:
        """The least value of an integer type."""
        return -(1 << 8 * self.size - 1) if self.kind == "i" else 0

    @property
    def greatest(self) -> int:
        """The greatest value of an integer type."""
        return self.least + (1 << 8 * self.size) - 1


BOOL = DType("bool", "b", 1)
INT8, INT16, INT32, INT64 = (DType(f"int{8 * size}", "i", size) for size in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{8 * size}", "u", size) for size in (1, 2, 4, 8))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{8 * size}", "f", size) for size in (2, 4, 8))
BFLOAT16 = DType("bfloat16", "f", 2)
COMPLEX64, COMPLEX128 = (DType(f"complex{8 * size}", "c", size) for size in (8, 16))

INTEGERS = (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
DTYPES = {dtype.name: dtype for dtype in (BOOL, *INTEGERS, *FLOATS, COMPLEX64, COMPLEX128)}
PART_OF = {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}
COMPLEX_OF = {FLOAT32: COMPLEX64, FLOAT64: COMPLEX128}

# Bits of precision, and the exponents (as `math.frexp` counts them) of the least and the greatest normal number.
_FLOAT_FORMATS = {FLOAT16: (11, -13, 16), BFLOAT16: (8, -125, 128), FLOAT32: (24, -125, 128)}
_KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


def promote(dtypes: Iterable[DType]) -> DType:
    """The type in which an op on these types is computed."""
    distinct = set(dtypes)
    if len(distinct) == 1:
        return distinct.pop()
    widest = max(distinct, key=lambda dtype: (_KIND_ORDER[dtype.kind], dtype.size, dtype.name))
    if widest.kind == "u" and any(dtype.kind == "i" for dtype in distinct):
        return DTYPES[f"int{min(64, 16 * widest.size)}"]
    return FLOAT32 if widest == FLOAT16 and BFLOAT16 in distinct else widest


def convert(value: Number, dtype: DType) -> Number:
    """The value of a real type that stands for `value`. Floats round to nearest even and integers wrap."""
    if dtype.kind == "b":
        return bool(value)
    if dtype.is_integer:
        return (int(value) - dtype.least) % (1 << 8 * dtype.size) + dtype.least
    number = float(value)
    if dtype == FLOAT64 or not math.isfinite(number):
        return number
    precision, least_exponent, greatest_exponent = _FLOAT_FORMATS[dtype]
    step = 2.0 ** (max(math.frexp(number)[1], least_exponent) - precision)
    rounded = round(abs(number) / step) * step
    return math.copysign(rounded if rounded < 2.0**greatest_exponent else math.inf, number)
