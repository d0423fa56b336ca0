"""exp and expm1. Both write x as n ln 2 + r, with |r| at most half of ln 2."""

import math

from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.math.constants import EXP, EXPM1, LN2
from kbuild.compiler.llvm.math.floats import (
    Exponent,
    Polynomials,
    at_least,
    at_most,
    clamp,
    format_of,
    magnitude,
    polynomial,
)
from kbuild.compiler.llvm.math.pairs import Pair, ordered_sum


def exp_limit(x: Value) -> float:
    """The largest size of argument that `reduce` takes, which is far past overflow and underflow."""
    return (2 * format_of(x).bias - 8) * math.log(2)


def reduce(x: Value) -> tuple[Exponent, Value]:
    n = Exponent.nearest(x, 1 / math.log(2))
    high, low = LN2[x.element]
    return n, n.value.multiply_add(-low, n.value.multiply_add(-high, x))


def reduce_precisely(x: Value, extra: Value | None = None) -> tuple[Exponent, Pair]:
    """Of `x + extra`, where `extra` is about as small as a rounding error of `x`."""
    n = Exponent.nearest(x, 1 / math.log(2))
    high, low = LN2[x.element]
    rest = n.value * -low if extra is None else n.value.multiply_add(-low, extra)
    return n, ordered_sum(n.value.multiply_add(-high, x), rest)


def beyond_linear(r: Pair) -> Value:
    """exp(r) - 1 - r.high, for a reduced argument."""
    return (r.high * r.high).multiply_add(polynomial(r.high, EXPM1), r.low.multiply_add(r.high, r.low))


def exp(x: Value) -> Value:
    n, r = reduce(clamp(x, exp_limit(x)))
    return n.scale(polynomial(r, EXP, 1, 1))


def exp2_normal(x: Value, table: Polynomials) -> Value:
    """2^x, which must be a normal number, as precisely as the table gives it."""
    n = Exponent.nearest(x)
    return n.power() * polynomial(x - n.value, table, 1)


def exp_of_pair(x: Pair) -> Value:
    """So precise before its last rounding that a result which can be exact is. `x.high` may be infinite."""
    limit = exp_limit(x.high)
    n, r = reduce_precisely(clamp(x.high, limit), (magnitude(x.high) < limit).select(x.low, 0))
    high, low = ordered_sum(1, r.high)
    return n.scale(high + (low + beyond_linear(r)))


def expm1(x: Value) -> Value:
    n, r = reduce_precisely(at_least(at_most(x, (format_of(x).bias + 1.25) * math.log(2)), -40))
    half_power = n.plus(-1).power()  # 2^n itself may overflow where the result does not
    high, low = ordered_sum(half_power - 0.5, half_power * r.high)
    half = high + half_power.multiply_add(beyond_linear(r), low)
    return (magnitude(x) < 2.0**-60).select(x, half + half)
