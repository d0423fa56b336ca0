"""C's pow and fmod."""

import math

from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.math.constants import EXP2_SHORT, LOG2_SHORT
from kbuild.compiler.llvm.math.exponential import exp2_normal, exp_of_pair
from kbuild.compiler.llvm.math.floats import (
    clamp,
    format_of,
    leading,
    magnitude,
    polynomial,
    with_sign_of,
)
from kbuild.compiler.llvm.math.logarithm import at_the_ends, decompose, log_as_pair
from kbuild.compiler.llvm.math.pairs import Pair, exact_product, halves

_TWO_ROUNDINGS = (-1, -0.5, 0.5, 1, 1.5, 2, 3)  # exponents that are precise enough without a wider type


def _float_power(base: Value, y: Value) -> Value:
    """Works in doubles, with polynomials just long enough for a float result."""
    n, f = decompose(base)
    n, f, y = (value.convert("fpext", "double") for value in (at_the_ends(base, n), f, y))
    s = f / (f + 2)
    exponent = clamp(s.multiply_add(polynomial(s * s, LOG2_SHORT), n) * y, 300)
    return exp2_normal(exponent, EXP2_SHORT).convert("fptrunc", "float")


def _double_power(base: Value, y: Value) -> Value:
    logarithm = log_as_pair(base)
    high, low = exact_product(logarithm.high, y)
    return exp_of_pair(Pair(high, logarithm.low.multiply_add(y, low)))


def power(x: Value, y: Value) -> Value:
    base = magnitude(x)
    size = _float_power(base, y) if x.element == "float" else _double_power(base, y)
    size = (base.equals(1) | y.equals(0)).select(1, size)
    whole = y.intrinsic("trunc")
    half = whole * 0.5
    is_odd = whole.equals(y) & half.intrinsic("trunc").compare("une", half)
    undefined = (x < 0) & (x > -math.inf) & whole.compare("une", y)
    return undefined.select(math.nan, is_odd.select(with_sign_of(size, x), size))


def _whole_power(x: Value, count: int) -> Value:
    if count == 1:
        return x
    root = _whole_power(x, count // 2)
    return root * root * x if count % 2 else root * root


def constant_power(x: Value, y: float) -> Value:
    """`power`, for an exponent known now. Whole and half exponents, which models use, take a few instructions."""
    if y == 0:
        return x.like(1)
    if y == -2:
        return 1 / x / x
    base = x
    if y not in _TWO_ROUNDINGS:
        if x.element == "double" or not (abs(y) <= 64 and (2.0 * y).is_integer()):
            return power(x, x.like(y))
        base = x.convert("fpext", "double")
    count, half = divmod(abs(y), 1)
    if half:
        base = base.equals(-math.inf).select(math.inf, base + 0.0)  # unlike sqrt, pow has no sign for -0 and -inf
        size = _whole_power(base, int(count)) * base.intrinsic("sqrt") if count else base.intrinsic("sqrt")
    else:
        size = _whole_power(base, int(count))
    return (size if y > 0 else 1 / size).convert("fptrunc", x.element)


def _less_multiple(rest: Value, divisor: Value) -> Value:
    """Takes off a whole multiple of `divisor` that leaves little, with no rounding. What is left may change sign."""
    quotient = rest / divisor
    if rest.code.target.has_fma:
        return (-quotient.intrinsic("trunc")).multiply_add(divisor, rest)
    short = leading(quotient, format_of(rest).fraction_bits // 2).intrinsic("trunc")
    high, low = halves(divisor)
    return rest - short * high - short * low


def remainder(x: Value, y: Value) -> Value:
    """Long division. One step is enough unless the quotient is huge, and a lane with no answer turns NaN in it."""
    dividend, divisor = magnitude(x), magnitude(y)

    def step(carried: list[Value]) -> tuple[list[Value], Value]:
        (rest,) = carried
        size, multiple = magnitude(rest), divisor
        for _ in range(2):  # so that the quotient cannot overflow
            larger = multiple * 2.0 ** (format_of(x).bias - 1)
            multiple = (larger <= size).select(larger, multiple)
        rest = _less_multiple(rest, multiple)
        left = magnitude(rest)
        return [rest], ((left >= divisor) & (left < size)).any()  # a thread that flushes subnormals may get no further

    (rest,) = x.code.repeat([dividend], step)
    return (dividend < divisor).select(x, with_sign_of((rest < 0).select(rest + divisor, rest), x))
