"""Bounds on the result of an elementwise primitive, from the bounds on its operands."""

import functools
import itertools

import ml_dtypes
import numpy as np

from kbuild.description import Op
from kbuild.description.dtypes import BOOL, FLOAT64
from kbuild.reference.arrays import Array, carrier_type, numpy_type
from kbuild.reference.elementwise import finished, is_approximated, unrounded
from kbuild.verify.intervals.bounds import Bounds, Tolerance, all_finite, any_of, exactly, settled, widened

ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Sqrt"})
# These never fall when an operand rises.
_RISING = frozenset({
    "Add", "Maximum", "Minimum", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Tanh", "Erf", "Atan", "Sinh", "Asinh",
    "Floor", "Ceil", "Trunc", "Round", "Sign", "Complex", "CReal", "CImag", "Cast",
})  # fmt: skip


def bound_elementwise(tolerance: Tolerance, op: Op, *operands: Bounds) -> Bounds:
    if op.name == "Select":
        return _select(*operands)
    if all(x.is_exact for x in operands):
        low = high = unrounded(op, *(x.low for x in operands))
        doubts = []
    elif op.name in ("Equal", "NotEqual") or (op.name == "Cast" and op.output.dtype == BOOL):
        return _equality(op.name == "Equal", *operands)
    elif op.name == "IsMinusZero":  # bounds do not tell the zeros apart
        return settled(np.zeros(operands[0].low.shape, bool), operands[0].holds_zero(), operands[0].unknown)
    else:
        low, high = _extremes(op, operands)
        doubts = [*(x.unknown for x in operands), _jumps(op, operands), _doubtful_nan(low, high, operands)]
    if op.name in ("Sin", "Cos") and doubts:
        # Between two points, neither strays from their chord by more than this.
        low, high = widened(low, high, np.fmax(np.square(operands[0].high - operands[0].low) / 8, 0))
    low, high = _with_own_error(tolerance, op, low, high)
    result = finished(op, low)
    return settled(result, result if high is low else finished(op, high), *doubts)


def _extremes(op: Op, operands: tuple[Bounds, ...]) -> tuple[Array, Array]:
    """They lie at corners of the operands' bounds or, for some ops, at zero; unless `_jumps` says otherwise."""
    first = operands[0]
    if op.name in _RISING:
        return unrounded(op, *(x.low for x in operands)), unrounded(op, *(x.high for x in operands))
    if op.name == "Sub":
        return first.low - operands[1].high, first.high - operands[1].low
    is_square = op.name == "Mul" and first is operands[1]
    points = [x.ends for x in operands]
    if (is_square or op.name in ("Abs", "Cosh", "Pow")) and first.low is not first.high and first.holds_zero().any():
        points[0] += (np.minimum(np.maximum(first.low, 0), first.high),)
    corners = zip(points[0], points[0]) if is_square else itertools.product(*points)
    results = [unrounded(op, *corner) for corner in corners]
    return functools.reduce(np.minimum, results), functools.reduce(np.maximum, results)


def _jumps(op: Op, operands: tuple[Bounds, ...]) -> Array | None:
    """Where the op has a pole or a step, or wraps around, within its operands' bounds."""
    first, last = operands[0], operands[-1]
    if op.output.dtype.is_integer and op.name not in ("Maximum", "Minimum"):
        return _any_wide(operands) if op.name != "Cast" else _leaves_range(op, first)
    if op.name in ("Div", "FloorDiv") and last.low is not last.high:
        return last.holds_zero()
    if op.name == "Mod":
        falls = unrounded(op, first.low, last.low) > unrounded(op, first.high, last.low)
        return np.asarray(last.is_wide() | falls | (first.high - first.low > np.abs(last.low) / 2))
    if op.name == "Tan":
        return np.asarray((first.high - first.low > 1) | (unrounded(op, first.low) > unrounded(op, first.high)))
    if op.name == "Atan2":
        return np.asarray(first.holds_zero() & (last.low <= 0))
    if op.name == "Pow":
        at_pole, off_integers = first.holds_zero() & (last.low < 0), (first.low <= 0) & last.is_wide()
        # NaN to the power 0 is 1, and so is 1 to the power NaN.
        return np.asarray(at_pole | off_integers | (np.isnan(first.low + last.low) & _any_wide(operands)))
    return None


def _leaves_range(op: Op, x: Bounds) -> Array | None:
    if x.low.dtype.kind == "b":
        return None
    dtype = op.output.dtype
    return np.asarray(x.is_wide() & ((x.low <= float(dtype.least - 1)) | (x.high >= float(dtype.greatest))))


def _any_wide(operands: tuple[Bounds, ...]) -> Array | None:
    return any_of(x.is_wide() for x in operands)


def _doubtful_nan(low: Array, high: Array, operands: tuple[Bounds, ...]) -> Array | None:
    """A NaN at a corner says nothing of the points between, unless an operand is NaN itself."""
    if low.dtype.kind != "f" or all_finite(low, high):
        return None
    doubtful = np.isnan(low) & _any_wide(operands)
    for x in operands:
        doubtful &= x.low == x.low
    return np.asarray(doubtful)


def _with_own_error(tolerance: Tolerance, op: Op, low: Array, high: Array) -> tuple[Array, Array]:
    dtype = op.output.dtype
    if is_approximated(op):
        # In float64 the reference is no better than the kernel.
        ulps, at_zero = tolerance.functions + 4 * (dtype == FLOAT64), tolerance.functions_at_zero
        computed_in = carrier_type(dtype)
    elif tolerance.arithmetic and dtype.kind == "f" and op.name in ARITHMETIC:
        ulps, at_zero = tolerance.arithmetic, 0
        computed_in = numpy_type(dtype)
    else:
        return low, high
    floats = ml_dtypes.finfo(computed_in)  # type: ignore[no-untyped-call]
    least = ulps * float(floats.smallest_subnormal) + at_zero * float(floats.eps)
    return widened(low, high, Bounds(low, high).magnitude() * (ulps * float(floats.eps)) + least)


def _equality(wants_equal: bool, a: Bounds, b: Bounds | None = None) -> Bounds:
    b = b or exactly(np.zeros(1, a.low.dtype))
    surely = (a.low == b.high) & (a.high == b.low)
    perhaps = (a.low <= b.high) & (a.high >= b.low)
    low, high = (surely, perhaps) if wants_equal else (~perhaps, ~surely)
    return settled(low, high, a.unknown, b.unknown)


def _select(condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
    surely, perhaps = condition.low, condition.high
    low = np.where(surely, a.low, b.low)
    high = low if a.low is a.high and b.low is b.high else np.where(surely, a.high, b.high)
    doubts = [None if a.unknown is None else a.unknown & perhaps, None if b.unknown is None else b.unknown & ~surely]
    if surely is not perhaps and (either := surely != perhaps).any():
        low, high = np.where(either, np.minimum(a.low, b.low), low), np.where(either, np.maximum(a.high, b.high), high)
        doubts.append(either & (low != low))
    return settled(low, high, *doubts)
