"""Logarithms. Each writes x as 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2."""

import math

from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.math.constants import ATANH, ATANH_TAIL, LN2, LOG1P, TWO_THIRDS
from kbuild.compiler.llvm.math.floats import format_of, from_bits, polynomial, to_bits, with_sign_of
from kbuild.compiler.llvm.math.pairs import Pair, divide, exact_product, multiply, ordered_sum


def _decompose_normal(x: Value) -> tuple[Value, Value]:
    form = format_of(x)
    one = form.bias << form.fraction_bits
    lowest = one - round((2 - math.sqrt(2)) * 2**form.fraction_bits)  # the bits of the square root of 1/2
    offset = to_bits(x) - lowest
    f = from_bits((offset & (1 << form.fraction_bits) - 1) + lowest) - 1
    # Through 32 bits, since only AVX-512 converts wider integers.
    top = offset if x.element == "float" else offset.binary("lshr", 32).convert("trunc", "i32")
    return (top >> form.fraction_bits % 32).convert("sitofp", x.element), f


def decompose(x: Value) -> tuple[Value, Value]:
    """n and f. They are finite whatever x is, and mean something if it is positive and finite."""
    form = format_of(x)
    subnormal = x < 2.0 ** (1 - form.bias)
    n, f = _decompose_normal(subnormal.select(x * 2.0**form.fraction_bits, x))
    return subnormal.select(n - form.fraction_bits, n), f


def at_the_ends(x: Value, logarithm: Value) -> Value:
    """Puts in the logarithms of zero, infinity and NaN."""
    return x.equals(0).select(-math.inf, (x < math.inf).select(logarithm, x))


def _combine(x: Value, n: Value, f: Value, correction: Value | None = None) -> Value:
    high, low = LN2[x.element]
    small = n * low if correction is None else n.multiply_add(low, correction)
    if x.element == "float":
        curve = (f * f).multiply_add(polynomial(f, LOG1P), small)
    else:
        # log(1 + f) is 2 atanh(s), and 2 s is f - f^2 / 2 + s f^2 / 2, which keeps s's rounding out of the large terms.
        s = f / (f + 2)
        square, half_f_squared = s * s, f * f * 0.5
        tail = (square + square).multiply_add(polynomial(square, ATANH), half_f_squared)
        curve = s.multiply_add(tail, small) - half_f_squared
    return (x < 0).select(math.nan, at_the_ends(x, n.multiply_add(high, f + curve)))


def log(x: Value) -> Value:
    return _combine(x, *decompose(x))


def log1p(x: Value) -> Value:
    total = x + 1
    lost = x - (total - 1)
    return with_sign_of(_combine(total, *_decompose_normal(total), lost / total), x)


def log_as_pair(x: Value) -> Pair:
    """Of a double that is not negative, to about 64 bits."""
    n, f = decompose(x)
    s = divide(Pair(f, f.like(0)), ordered_sum(2, f))
    square = exact_product(s.high, s.high)
    square = Pair(square.high, (s.high + s.high).multiply_add(s.low, square.low))
    # 2 atanh(s) = 2 s + s^3 (2/3 + 2 s^2 P(s^2))
    factor = ordered_sum(TWO_THIRDS[0], (square.high + square.high) * polynomial(square.high, ATANH_TAIL))
    cubic = multiply(multiply(s, square), Pair(factor.high, factor.low + TWO_THIRDS[1]))
    ln2_high, ln2_low = LN2["double"]
    linear = ordered_sum(n * ln2_high, s.high + s.high)
    total = ordered_sum(linear.high, cubic.high)
    rest = n.multiply_add(ln2_low, s.low.multiply_add(2, cubic.low) + (linear.low + total.low))
    high, low = ordered_sum(total.high, rest)
    return Pair(at_the_ends(x, high), low)
