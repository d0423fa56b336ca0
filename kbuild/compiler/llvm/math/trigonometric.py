"""The trigonometric functions and their inverses."""

import math

from kbuild.compiler.llvm.builder import Value, bits_of
from kbuild.compiler.llvm.math.constants import ASIN, ATAN, COS, HALF_PI, SIN
from kbuild.compiler.llvm.math.floats import (
    from_bits,
    has_sign_bit,
    magnitude,
    odd_polynomial,
    polynomial,
    to_bits,
    with_sign_of,
)
from kbuild.compiler.llvm.math.pairs import Pair, divide, ordered_sum
from kbuild.compiler.llvm.math.quadrants import reduce


def _sine_and_cosine(r: Pair) -> tuple[Pair, Pair]:
    """Of a reduced angle. The low parts are tails, much larger than a rounding error."""
    square = r.high * r.high
    sine = Pair(r.high, (square * r.high).multiply_add(polynomial(square, SIN), r.low))
    high, low = ordered_sum(1, square * -0.5)
    return sine, Pair(high, (square * square).multiply_add(polynomial(square, COS), (-r.high).multiply_add(r.low, low)))


def _is_odd(n: Value) -> Value:
    return (n & 1).compare("ne", 0)


def _negated_by(x: Value, bits: Value) -> Value:
    """Negates the lanes in which the highest of `bits` is set."""
    return from_bits(to_bits(x) ^ (bits & -(1 << bits_of(x.element) - 1)))


def _sine(n: Value, r: Pair) -> Value:
    sine, cosine = _sine_and_cosine(r)
    return _negated_by(_is_odd(n).select(cosine.rounded(), sine.rounded()), n << bits_of(n.element) - 2)


def sin(x: Value) -> Value:
    return _negated_by(_sine(*reduce(magnitude(x))), to_bits(x))


def cos(x: Value) -> Value:
    n, r = reduce(magnitude(x))
    return _sine(n + 1, r)


def tan(x: Value) -> Value:
    n, r = reduce(magnitude(x))
    sine, cosine = (ordered_sum(*parts) for parts in _sine_and_cosine(r))
    odd = _is_odd(n)
    above, below = Pair(*map(odd.select, cosine, sine)), Pair(*map(odd.select, sine, cosine))
    return _negated_by(divide(above, below).rounded(), to_bits(x) ^ n << bits_of(n.element) - 1)


def _right_angles_plus(count: Value, angle: Value) -> Value:
    """For a count of 0, 1 or 2."""
    high, low = HALF_PI[angle.element]
    start = ordered_sum(count * high, angle)
    return start.high + count.multiply_add(low, start.low)


def _arcsine_near_zero(size: Value) -> tuple[Value, Value]:
    """Whether `size` is over 1/2; if so acos(size), by the half-angle formula, and if not asin(size)."""
    far = size > 0.5
    square = far.select(size.multiply_add(-0.5, 0.5), size * size)
    sine = far.select(square.intrinsic("sqrt"), size)
    angle = (sine * square).multiply_add(polynomial(square, ASIN), sine)
    return far, far.select(angle + angle, angle)


def asin(x: Value) -> Value:
    far, angle = _arcsine_near_zero(magnitude(x))
    return with_sign_of(far.select(_right_angles_plus(x.like(1), -angle), angle), x)


def acos(x: Value) -> Value:
    far, angle = _arcsine_near_zero(magnitude(x))
    angle = with_sign_of(angle, x)
    return _right_angles_plus(far.select((x < 0).select(x.like(2), 0), 1), far.select(angle, -angle))


def atan(x: Value) -> Value:
    size = magnitude(x)
    steep = size > 1
    angle = odd_polynomial(steep.select(1 / size, size), ATAN)
    return with_sign_of(steep.select(_right_angles_plus(x.like(1), -angle), angle), x)


def atan2(y: Value, x: Value) -> Value:
    rise, run = magnitude(y), magnitude(x)
    steep, leftward = rise > run, has_sign_bit(x)
    lesser, greater = steep.select(run, rise), steep.select(rise, run)
    # The origin and the infinite corners have angles too, although 0/0 and inf/inf are NaN.
    slope = (rise + run).equals(0).select(0, (lesser.equals(math.inf) & rise.equals(run)).select(1, lesser / greater))
    angle = odd_polynomial(slope, ATAN)
    count = steep.select(1, leftward.select(x.like(2), 0))
    return with_sign_of(_right_angles_plus(count, (steep ^ leftward).select(-angle, angle)), y)
