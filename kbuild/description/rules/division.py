"""Quotients, remainders and powers, with the results that unfused MindSpore gives at their edges."""

import math

from kbuild.description.builder import Builder
from kbuild.description.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64
from kbuild.description.graph import Tensor


def _may_be_zero(x: Tensor) -> bool:
    return x.value is None or 0 in x.value


def _is_positive_constant(x: Tensor) -> bool:
    return x.value is not None and all(value >= 2.0**-126 for value in x.value)  # also where subnormals are flushed


def _is_never_negative(b: Builder, x: Tensor) -> bool:
    op = b.producers.get(x.id)
    return op is not None and (op.name in ("Sqrt", "Exp", "Abs") or (op.name == "Mul" and op.inputs[0] == op.inputs[1]))


def _is_kept_from_zero(b: Builder, x: Tensor) -> bool:
    """True of the usual divisors, such as `sqrt(v) + 1e-8`, `1 + exp(x)` and `max(norm, 1)`."""
    op = b.producers.get(x.id)
    if op is None or op.name not in ("Add", "Maximum"):
        return False
    left, right = op.inputs
    if op.name == "Maximum":
        return _is_positive_constant(left) or _is_positive_constant(right)
    return any(_is_positive_constant(c) and _is_never_negative(b, y) for c, y in ((left, right), (right, left)))


def divide(b: Builder, name: str, x: Tensor, y: Tensor) -> Tensor:
    """`Div` or `FloorDiv`. Over a zero of either sign, the result is the farthest value on the dividend's side."""
    if x.dtype.kind == "f":
        is_plain = not _may_be_zero(y) or _is_kept_from_zero(b, y)
        if name == "FloorDiv":
            # A rounded quotient may be a whole number when the true one is just below it.
            x, y = (b.cast(z, FLOAT32 if z.dtype.size == 2 else FLOAT64) for z in (x, y))
        if is_plain:
            return b.apply(name, x, y)
        dividend, divisor = b.widen(x), b.widen(y)
        if x.value is None or any(map(math.isnan, x.value)):  # NaN is not above zero, so it counts as below
            dividend = b.select(b.apply("Equal", divisor, 0), b.apply("Maximum", dividend, -math.inf), dividend)
        return b.cast(b.apply(name, dividend, b.apply("Add", divisor, 0)), x.dtype)
    quotient = b.apply(name, x, y)
    if not _may_be_zero(y):
        return quotient
    lowest = b.select(b.apply("Less", x, 0), x.dtype.least, x)
    return b.select(b.apply("Equal", y, 0), b.select(b.apply("Greater", x, 0), x.dtype.greatest, lowest), quotient)


def divide_on_gpu(b: Builder, name: str, x: Tensor, y: Tensor) -> Tensor:
    """Floats follow IEEE. `FloorDiv` floors the rounded quotient, which for integers is a float32."""
    if name == "Div":
        return b.apply(name, x, y) if x.dtype.kind == "f" else divide(b, name, x, y)
    floats = (x, y) if x.dtype.kind == "f" else (b.cast(x, FLOAT32), b.cast(y, FLOAT32))
    return b.cast(b.apply("Floor", b.apply("Div", *floats)), x.dtype)


def remainder(b: Builder, name: str, x: Tensor, y: Tensor) -> Tensor:
    """`Mod` or `FloorMod`. MindSpore takes a whole number of `y` from `x` in float64, whatever their type."""
    if x.dtype.kind == "f":
        x, y = b.cast(x, FLOAT64), b.cast(y, FLOAT64)
        quotient = b.apply("Div", x, y)
        if name == "Mod":
            whole = b.apply("Add", b.apply("Trunc", b.select(b.apply("IsNan", quotient), 0, quotient)), 0)
        else:
            whole = b.apply("Floor", quotient)
        return b.apply("Sub", x, b.apply("Mul", whole, y))
    rest = b.apply(name, x, y)
    if x.dtype not in (INT32, INT64) or not _may_be_zero(y):
        return rest
    is_nan = b.apply("Equal", y, 0)
    return b.select(b.apply("And", is_nan, b.apply("NotEqual", x, 0)) if name == "Mod" else is_nan, x.dtype.least, rest)


def power(b: Builder, base: Tensor, exponent: Tensor) -> Tensor:
    """MindSpore raises integers in float64 and casts back, so one that overflows does not wrap."""
    if not base.dtype.is_integer:
        is_square = exponent.value == (2,) and len(exponent.shape) == 1
        return b.apply("Mul", base, base) if is_square else b.apply("Pow", base, exponent)
    through = {INT64: INT64, UINT32: INT64, UINT64: UINT64}.get(base.dtype, INT32)
    estimate = b.apply("Pow", b.apply("Abs", b.cast(base, FLOAT64)), b.cast(exponent, FLOAT64))
    # The margin makes up for the estimate's error, so that 2 ** 63 is too large.
    fits = b.apply("Less", estimate, (through.greatest + 1) * (1 - 2.0**-40))
    return b.select(fits, b.apply("Pow", base, exponent), through.least)
