"""Shorter float32 functions for `--fast-math`. NaN, infinities and overflow give what the exact ones give."""

import math

from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.math.constants import EXPM1_FAST
from kbuild.compiler.llvm.math.floats import Exponent, at_most, clamp, magnitude, polynomial, with_sign_of


def exp(x: Value) -> Value:
    x = clamp(x, 110)
    n = Exponent.nearest(x, 1 / math.log(2))
    return n.scale(polynomial(n.value.multiply_add(-math.log(2), x), EXPM1_FAST, 1, 1))


def tanh(x: Value) -> Value:
    """q / (q + 2), where q is exp(2 |x|) - 1."""
    twice = at_most(magnitude(x + x), 20)
    n = Exponent.nearest(twice, 1 / math.log(2))
    r, power = n.value.multiply_add(-math.log(2), twice), n.power()
    q = (power * r).multiply_add(polynomial(r, EXPM1_FAST, 1), power - 1)
    return with_sign_of(q / (q + 2), x)
