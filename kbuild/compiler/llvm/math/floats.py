"""The parts of a floating-point number, and the small operations that every function here is made of."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.compiler.llvm.builder import Operand, Value

Polynomials = Mapping[str, Sequence[float]]  # coefficients, by element type


class Format(NamedTuple):
    integer: str  # the element type of the same width
    fraction_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this to a small number rounds it to an integer, which is then in the sum's lowest bits."""
        return 1.5 * 2.0**self.fraction_bits


FORMATS = {"float": Format("i32", 23, 127), "double": Format("i64", 52, 1023)}


def format_of(x: Value) -> Format:
    return FORMATS[x.element]


def to_bits(x: Value) -> Value:
    return x.convert("bitcast", format_of(x).integer)


def from_bits(bits: Value) -> Value:
    return bits.convert("bitcast", "float" if bits.element == "i32" else "double")


def magnitude(x: Value) -> Value:
    return x.intrinsic("fabs")


def with_sign_of(size: Value, x: Value) -> Value:
    return size.intrinsic("copysign", x)


def has_sign_bit(x: Value) -> Value:
    return to_bits(x) < 0


def at_most(x: Value, limit: float) -> Value:
    """Keeps NaN. In this form it is one instruction on x86."""
    return (x > limit).select(limit, x)


def at_least(x: Value, limit: float) -> Value:
    return (x < limit).select(limit, x)


def clamp(x: Value, limit: float) -> Value:
    return at_least(at_most(x, limit), -limit)


def leading(x: Value, bits: int) -> Value:
    """`x`, cut to so many significant bits."""
    return from_bits(to_bits(x) & -(1 << format_of(x).fraction_bits + 1 - bits))


def polynomial(x: Value, table: Polynomials, *lowest: Operand) -> Value:
    """The table's polynomial for this type, by Horner's rule. `lowest` are coefficients to put before the table's."""
    coefficients: list[Operand] = [*lowest, *table[x.element]]
    total = x.like(coefficients.pop())
    for coefficient in reversed(coefficients):
        total = x.multiply_add(total, coefficient)
    return total


def odd_polynomial(x: Value, table: Polynomials) -> Value:
    """x + x^3 P(x^2)"""
    square = x * x
    return (x * square).multiply_add(polynomial(square, table), x)


class Exponent(NamedTuple):
    """An integer n of at most twice the format's bias in size, held so that 2^n is cheap to make."""

    value: Value
    shifted: Value  # its lowest bits hold n plus twice the bias

    @staticmethod
    def nearest(x: Value, factor: float = 1) -> "Exponent":
        """The integer nearest to `x * factor`."""
        shift = format_of(x).rounder + 2 * format_of(x).bias
        shifted = x + shift if factor == 1 else x.multiply_add(factor, shift)
        return Exponent(shifted - shift, shifted)

    def plus(self, step: int) -> "Exponent":
        return Exponent(self.value + step, self.shifted + step)

    def power(self) -> Value:
        """2^n, which must be a normal number."""
        form = format_of(self.value)
        return from_bits((to_bits(self.shifted) - form.bias) << form.fraction_bits)

    def scale(self, x: Value) -> Value:
        """x 2^n for an x near 1, rounded once: to a subnormal number, zero or infinity if need be."""
        both, shift = to_bits(self.shifted), format_of(x).fraction_bits
        half = both.binary("lshr", 1)
        return x * from_bits(half << shift) * from_bits((both - half) << shift)
