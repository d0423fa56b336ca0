"""Numbers of twice the precision, each held as the sum of two."""

from typing import NamedTuple

from kbuild.compiler.llvm.builder import Operand, Value
from kbuild.compiler.llvm.math.floats import format_of, leading


class Pair(NamedTuple):
    high: Value
    low: Value

    def rounded(self) -> Value:
        return self.high + self.low


def exact_sum(a: Value, b: Value) -> Pair:
    total = a + b
    from_b = total - a
    return Pair(total, (a - (total - from_b)) + (b - from_b))


def ordered_sum(large: Operand, small: Value) -> Pair:
    """Exact if `large` is zero, or its exponent is at least `small`'s."""
    total = small + large
    return Pair(total, (large - total) + small)


def halves(x: Value) -> Pair:
    """Two parts, each with about half of the significant bits."""
    high = leading(x, (format_of(x).fraction_bits + 1) // 2)
    return Pair(high, x - high)


def exact_product(a: Value, b: Value) -> Pair:
    product = a * b
    if a.code.target.has_fma:
        return Pair(product, a.multiply_add(b, -product))
    a_parts = halves(a)
    b_parts = a_parts if b is a else halves(b)
    error = -product
    for a_part in a_parts:
        for b_part in b_parts:
            error = a_part.multiply_add(b_part, error)
    return Pair(product, error)


def multiply(a: Pair, b: Pair) -> Pair:
    high, low = exact_product(a.high, b.high)
    return Pair(high, a.high.multiply_add(b.low, a.low.multiply_add(b.high, low)))


def divide(a: Pair, b: Pair) -> Pair:
    quotient = a.high / b.high
    back = exact_product(quotient, b.high)
    remainder = (a.high - back.high) - back.low + (-quotient).multiply_add(b.low, a.low)
    return Pair(quotient, remainder / b.high)
