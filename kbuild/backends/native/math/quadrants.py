"""Writes an angle as n pi/2 + r, with |r| at most pi/4, keeping r's precision however large the angle is."""

import math

from kbuild.backends.native.ir import Value
from kbuild.backends.native.math.constants import DIGIT_BITS, HALF_PI, HALF_PI_SHORT, TWO_OVER_PI_DIGITS
from kbuild.backends.native.math.floats import FORMATS, format_of, to_bits
from kbuild.backends.native.math.pairs import Pair, exact_sum, halves, multiply

_ROUNDER = FORMATS["double"].rounder
_MODERATE = 2.0**23  # up to here, n's product with each short piece of pi/2 is exact
# Enough for the largest number, with a full result left after the closest that any comes to a multiple of pi/2.
_DIGITS_NEEDED = {"float": 9, "double": 50}


def _reduce_moderate(angle: Value, element: str) -> list[Value]:
    shifted = angle.multiply_add(2 / math.pi, _ROUNDER)
    n = shifted - _ROUNDER
    first, *middle, last = HALF_PI_SHORT[element]
    rest = n.multiply_add(-first, angle)
    if element == "float":
        return [shifted, n.multiply_add(-last, rest)]
    lost = n * -last
    for piece in middle:
        rest, error = exact_sum(rest, n * -piece)
        lost += error
    return [shifted, rest, lost]


def _reduce_huge(angle: Value, element: str) -> list[Value]:
    """Multiplies by 2/pi one digit at a time. Each product is exact, so its whole turns can be dropped."""
    code = angle.code
    digits = code.table(TWO_OVER_PI_DIGITS[: _DIGITS_NEEDED[element]], "double")

    def step(carried: list[Value]) -> tuple[list[Value], Value]:
        position, n, high, low, *parts = carried
        digit = code.load(code.offset(digits, position, "double"), "double").splat(angle.lanes)
        parts = [part * 2.0**-DIGIT_BITS for part in parts]
        for part in parts:
            quarters = part * digit
            high, error = exact_sum(high, (quarters * 0.25).intrinsic("rint").multiply_add(-4, quarters))
            low += error
        whole = high.intrinsic("rint")
        position += 1
        return [position, n + whole, *exact_sum(high - whole, low), *parts], position < _DIGITS_NEEDED[element]

    zero = angle.like(0)
    parts = [angle] if element == "float" else halves(angle)
    _, shifted, high, low, *_ = code.repeat([code.constant(0, "i64"), angle.like(_ROUNDER), zero, zero, *parts], step)
    if element == "float":
        return [shifted, high * (math.pi / 2)]
    return [shifted, *multiply(Pair(high, low), Pair(*map(angle.like, HALF_PI["double"])))]


def reduce(size: Value) -> tuple[Value, Pair]:
    """Of an angle that is not negative: an integer whose two lowest bits are n's, and r. The work is in doubles."""
    angle = size.convert("fpext", "double")

    def finish(shifted: Value, rest: Value, lost: Value | None = None) -> list[Value]:
        n = to_bits(shifted).convert("trunc", format_of(size).integer)
        if lost is not None:
            return [n, rest, lost]
        high = rest.convert("fptrunc", "float")
        return [n, high, (rest - high.convert("fpext", "double")).convert("fptrunc", "float")]

    huge = size > _MODERATE
    usual = _reduce_moderate(angle, size.element)
    wide = size.code.when(
        huge.any(), lambda: [huge.select(*both) for both in zip(_reduce_huge(angle, size.element), usual)], usual
    )
    n, high, low = finish(*wide)
    return n, Pair(high, low)
