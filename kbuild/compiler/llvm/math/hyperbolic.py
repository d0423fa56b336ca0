"""The hyperbolic functions and their inverses."""

import math

from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.math.constants import COSH, EXP, SINH, TANH
from kbuild.compiler.llvm.math.exponential import exp_limit, reduce, reduce_precisely
from kbuild.compiler.llvm.math.floats import Exponent, at_most, magnitude, odd_polynomial, polynomial, with_sign_of
from kbuild.compiler.llvm.math.logarithm import log1p
from kbuild.compiler.llvm.math.pairs import ordered_sum

_HUGE = 2.0**60  # past this, adding 1 changes nothing; up to it, a square does not overflow


def tanh(x: Value) -> Value:
    size = at_most(magnitude(x), 20)
    n, r = reduce(size + size)
    far = 1 - 2 / (n.power().multiply_add(polynomial(r, EXP, 1, 1), 1))
    return with_sign_of((size < 0.625).select(odd_polynomial(size, TANH), far), x)


def _half_sum(x: Value, sign: int) -> Value:
    """(exp(|x|) + sign exp(-|x|)) / 2, as 2^(n - 1) ((1 + w) cosh r + (1 - w) sinh r) with w = sign 4^-n."""
    n, r = reduce_precisely(at_most(magnitude(x), exp_limit(x)))
    w = Exponent.nearest(at_most(n.value, 40), -2).power() * sign
    square = r.high * r.high
    cosh_tail = square * polynomial(square, COSH)
    sinh_tail = (square * r.high).multiply_add(polynomial(square, SINH), r.low)
    of_cosh = ordered_sum(1, w)
    high, low = ordered_sum(of_cosh.high, r.high)
    tails = of_cosh.high.multiply_add(cosh_tail, (1 - w).multiply_add(sinh_tail, of_cosh.low + low))
    return n.plus(-1).scale(high + (-w).multiply_add(r.high, tails))


def sinh(x: Value) -> Value:
    return with_sign_of(_half_sum(x, -1), x)


def cosh(x: Value) -> Value:
    return _half_sum(x, 1)


def _log1p_or_log_of_twice(x: Value, argument: Value) -> Value:
    """log(1 + argument), or log(2 x) where x is huge."""
    huge = x > _HUGE
    logarithm = log1p(huge.select(x, argument))
    return huge.select(logarithm + math.log(2), logarithm)


def asinh(x: Value) -> Value:
    size = magnitude(x)
    square = size * size
    return with_sign_of(_log1p_or_log_of_twice(size, size + square / ((square + 1).intrinsic("sqrt") + 1)), x)


def acosh(x: Value) -> Value:
    excess = x - 1
    root = excess.multiply_add(excess, excess + excess).intrinsic("sqrt")
    return (x < 1).select(math.nan, _log1p_or_log_of_twice(x, excess + root))


def atanh(x: Value) -> Value:
    size = magnitude(x)
    twice = size + size
    ratio = twice / (1 - size)
    # The same number; for small arguments this form makes the ratio's rounding count for less.
    return with_sign_of(log1p((size < 0.5).select(ratio.multiply_add(size, twice), ratio)) * 0.5, x)
