"""Writes an angle as n pi/2 + r, with |r| at most pi/4, keeping r's precision however large the angle is."""

import math
from collections.abc import Callable

from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.math.constants import DIGIT_BITS, HALF_PI, HALF_PI_SHORT, TWO_OVER_PI_DIGITS
from kbuild.compiler.llvm.math.floats import FORMATS, to_bits
from kbuild.compiler.llvm.math.pairs import Pair, exact_sum, halves, multiply

_ROUNDER = FORMATS["double"].rounder
_MODERATE = 2.0**23  # up to here, n's product with each short piece of pi/2 is exact
_DIGIT_STEP = 2.0**-DIGIT_BITS
_FLOAT_DIGITS = 9  # enough for the largest float, even if it is as close to a multiple of pi/2 as any is

# From an angle in doubles to n plus the rounder, and then the parts of r.
_Reduction = Callable[[Value], list[Value]]


def _nearest_quadrant(angle: Value) -> tuple[Value, Value]:
    shifted = angle.multiply_add(2 / math.pi, _ROUNDER)
    return shifted, shifted - _ROUNDER


def _less_whole_turns(quarters: Value) -> Value:
    return (quarters * 0.25).intrinsic("rint").multiply_add(-4, quarters)


def _for_each_digit(count: int, initial: list[Value], add: Callable[..., list[Value]]) -> list[Value]:
    """Multiplies by 2/pi one digit at a time. Each product is exact, so its whole turns can be dropped."""
    code = initial[0].code
    digits = code.table(TWO_OVER_PI_DIGITS[:count], "double")

    def step(carried: list[Value]) -> tuple[list[Value], Value]:
        position, *state = carried
        digit = code.load(code.offset(digits, position, "double"), "double").splat(state[0].lanes)
        position += 1
        return [position, *add(digit, *state)], position < count

    return code.repeat([code.constant(0, "i64"), *initial], step)[1:]


def _moderate_float(angle: Value) -> list[Value]:
    shifted, n = _nearest_quadrant(angle)
    first, last = HALF_PI_SHORT["float"]
    return [shifted, n.multiply_add(-last, n.multiply_add(-first, angle))]


def _huge_float(angle: Value) -> list[Value]:
    def add(digit: Value, shifted: Value, fraction: Value, scaled: Value) -> list[Value]:
        scaled *= _DIGIT_STEP
        fraction += _less_whole_turns(scaled * digit)
        whole = fraction.intrinsic("rint")
        return [shifted + whole, fraction - whole, scaled]

    shifted, fraction, _ = _for_each_digit(_FLOAT_DIGITS, [angle.like(_ROUNDER), angle.like(0), angle], add)
    return [shifted, fraction * (math.pi / 2)]


def _moderate_double(angle: Value) -> list[Value]:
    shifted, n = _nearest_quadrant(angle)
    first, *middle, last = HALF_PI_SHORT["double"]
    rest, lost = n.multiply_add(-first, angle), n * -last
    for piece in middle:
        rest, error = exact_sum(rest, n * -piece)
        lost += error
    return [shifted, rest, lost]


def _huge_double(angle: Value) -> list[Value]:
    def add(digit: Value, shifted: Value, high: Value, low: Value, *parts: Value) -> list[Value]:
        scaled = [part * _DIGIT_STEP for part in parts]
        for part in scaled:
            high, error = exact_sum(high, _less_whole_turns(part * digit))
            low += error
        whole = high.intrinsic("rint")
        return [shifted + whole, *exact_sum(high - whole, low), *scaled]

    initial = [angle.like(_ROUNDER), angle.like(0), angle.like(0), *halves(angle)]
    shifted, high, low, *_ = _for_each_digit(len(TWO_OVER_PI_DIGITS), initial, add)
    return [shifted, *multiply(Pair(high, low), Pair(*map(angle.like, HALF_PI["double"])))]


def _either(size: Value, moderate: _Reduction, huge: _Reduction) -> list[Value]:
    angle, is_huge = size.convert("fpext", "double"), size > _MODERATE
    usual = moderate(angle)
    return size.code.when(is_huge.any(), lambda: [*map(is_huge.select, huge(angle), usual)], usual)


def reduce(size: Value) -> tuple[Value, Pair]:
    """Of an angle that is not negative: an integer whose two lowest bits are n's, and r."""
    if size.element == "double":
        shifted, high, low = _either(size, _moderate_double, _huge_double)
        return to_bits(shifted), Pair(high, low)
    shifted, rest = _either(size, _moderate_float, _huge_float)
    high = rest.convert("fptrunc", "float")
    low = (rest - high.convert("fpext", "double")).convert("fptrunc", "float")
    return to_bits(shifted).convert("trunc", "i32"), Pair(high, low)
