"""Bounds on the result of a primitive that moves or combines elements."""

import math
from collections.abc import Callable

import numpy as np

from kbuild.description import Op
from kbuild.description.dtypes import FLOAT64
from kbuild.reference.arrays import Array, carried
from kbuild.reference.evaluation import compute
from kbuild.reference.structured import EXTREMES, MOVES, STRUCTURED, SUMS
from kbuild.verify.intervals.bounds import Bounds, Tolerance, any_of, exactly, settled, widened

_INDEXED = ("Gather", "ScatterAdd")  # their second operand holds positions
_ADDING = {"ReduceMax": "ReduceSum", "ReduceMin": "ReduceSum", "ReduceProd": "ReduceSum", "CumProd": "CumSum"}


def bound_structured(tolerance: Tolerance, op: Op, *operands: Bounds) -> Bounds:
    is_float = op.output.dtype.kind == "f"
    if op.name in MOVES or op.name in EXTREMES or not is_float:
        low = high = compute(op, *(x.low for x in operands))
        if not all(x.is_exact for x in operands):
            high = carried(_apply(op, operands, lambda x: x.high), op.output.dtype)
        elif op.name in EXTREMES and is_float and not low.all():
            high = low.view()  # of 0 and -0, either may win
        doubt = _reached(op, operands)
        return Bounds(low, high) if doubt is None and op.name in MOVES else settled(low, high, doubt)
    low, high, magnitude = _sum(op, operands) if op.name in SUMS else _product(op, operands)
    floats = np.finfo(op.output.dtype.name)
    terms = _terms(op, operands)
    ulps = np.minimum(terms / 2, tolerance.sums) if op.name == "ReduceSum" else terms / 2
    if op.output.dtype == FLOAT64:
        ulps = terms  # there is no wider type for the kernel to sum in, or for the reference
    slack = magnitude * np.expm1(ulps * float(floats.eps)) + terms * float(floats.smallest_subnormal)
    low, high = (carried(x, op.output.dtype) for x in widened(low, high, slack))
    return settled(low, high, _reached(op, operands), magnitude + slack > floats.max, _leaves_range(op, operands))


def _apply(op: Op, operands: tuple[Bounds, ...], view: Callable[[Bounds], Array]) -> Array:
    """The op on one view of its operands. Positions stay positions."""
    arrays = (x.low if position == 1 and op.name in _INDEXED else view(x) for position, x in enumerate(operands))
    return STRUCTURED[op.name](op, *arrays)


def _sum(op: Op, operands: tuple[Bounds, ...]) -> tuple[Array, Array, Array]:
    low = _apply(op, operands, lambda x: x.low)
    high = low if all(x.low is x.high for x in operands) else _apply(op, operands, lambda x: x.high)
    return low, high, _apply(op, operands, Bounds.magnitude)


def _product(op: Op, operands: tuple[Bounds, ...]) -> tuple[Array, Array, Array]:
    """A sum of products moves from its middle by no more than it would if every factor were positive."""
    magnitude = _apply(op, operands, Bounds.magnitude)
    middle = _apply(op, operands, _middle)
    if all(x.low is x.high for x in operands):
        return middle, middle, magnitude
    radius = magnitude - _apply(op, operands, lambda x: np.abs(_middle(x)))
    return middle - radius, middle + radius, magnitude


def _middle(x: Bounds) -> Array:
    return x.low if x.low is x.high else x.low / np.float64(2) + x.high / np.float64(2)


def term_count(op: Op) -> int:
    """How many elements or products the op adds or multiplies into one result, whatever its operands' values."""
    if op.name in ("ReduceSum", "ReduceProd"):
        return math.prod(op.inputs[0].shape[axis] for axis in op.attrs["axes"])
    if op.name in ("CumSum", "CumProd", "MatMul"):
        return op.inputs[0].shape[int(op.attrs.get("axis", -1))]
    return 0


def _terms(op: Op, operands: tuple[Bounds, ...]) -> Array:
    """The most roundings, of half an ulp each, that lie between an operand's element and the result."""
    if op.name != "ScatterAdd":
        return np.array(term_count(op) + 1)
    rows, indices = np.ones((op.output.shape[0], 1)), operands[1].low
    return STRUCTURED[op.name](op, rows, indices, np.ones((len(indices), 1)))


def _leaves_range(op: Op, operands: tuple[Bounds, ...]) -> Array | None:
    """Where some order of a product's factors overflows or underflows on the way."""
    if op.name in SUMS:
        return None
    if op.name == "MatMul":
        # An infinity times a factor that may be 0 may be NaN.
        inexact = not all(x.is_exact for x in operands)
        return np.array(inexact and any(np.isinf(x.low).any() for x in operands))
    floats, (x,) = np.finfo(op.output.dtype.name), operands
    greatest = STRUCTURED[op.name](op, np.maximum(x.magnitude(), 1))
    least = STRUCTURED[op.name](op, np.where(x.magnitude() == 0, 1, np.minimum(x.magnitude(), 1)))
    return np.asarray((greatest > floats.max / 2) | (least < floats.smallest_normal * 2))


def _reached(op: Op, operands: tuple[Bounds, ...]) -> Array | None:
    """The elements of the result that depend on an unknown one."""
    # Positions are no use unless they are known, and integers that are added or multiplied may wrap.
    wraps = op.output.dtype.is_integer and op.name not in MOVES and op.name not in EXTREMES
    masks = [
        any_of((x.unknown, x.is_wide()))
        if x.low is not x.high and (wraps or (position == 1 and op.name in _INDEXED))
        else x.unknown
        for position, x in enumerate(operands)
    ]
    if not any(mask is not None and mask.any() for mask in masks):
        return None
    if op.name == "MatMul" or (op.name == "ScatterAdd" and masks[1] is not None and masks[1].any()):
        return np.array(True)
    marks = [exactly(np.zeros(x.low.shape, bool) if mask is None else mask) for x, mask in zip(operands, masks)]
    lost = None
    if op.name in _INDEXED:
        if op.name == "Gather":
            lost = marks[1].low.reshape(operands[1].low.shape + (1,) * (operands[0].low.ndim - 1 - op.attrs["axis"]))
        marks[1] = operands[1]
    # A sum of booleans is "any".
    return any_of((_apply(op._replace(name=_ADDING.get(op.name, op.name)), tuple(marks), lambda x: x.low), lost))
