"""What each elementwise primitive computes."""

import math
from collections.abc import Callable

import numpy as np

from kbuild.description import Op
from kbuild.description.graph import TRANSCENDENTAL
from kbuild.reference.arrays import Array, cast, rounded

Function = Callable[..., Array]


def _divide(a: Array, b: Array) -> Array:
    # NumPy's integer division gives 0 for a divisor of 0, and wraps for the least value over -1.
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _floor_divide(a: Array, b: Array) -> Array:
    return np.asarray(np.floor(a / b) if a.dtype.kind == "f" else a // b)


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        return np.asarray(np.power(base, exponent))
    negative = exponent < 0
    powers = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, powers)


def _first_if(wins: np.ufunc) -> Function:
    return lambda a, b: np.asarray(np.where(wins(a, b), a, b))


def _one_by_one(function: Callable[[float], float]) -> Function:
    return lambda x: np.fromiter(map(function, memoryview(x.ravel())), np.float64, x.size).reshape(x.shape)


def _complex(real: Array, imaginary: Array) -> Array:
    result = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), np.result_type(real, np.complex64))
    result.real, result.imag = real, imaginary
    return result


_FUNCTIONS: dict[str, Function] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "FloorDiv": _floor_divide,
    "Mod": np.fmod, "FloorMod": np.mod, "Pow": _power, "Sqrt": np.sqrt,
    "Maximum": _first_if(np.greater), "Minimum": _first_if(np.less),
    "Abs": np.abs, "Neg": np.negative, "Sign": np.sign,
    "Floor": np.floor, "Ceil": np.ceil, "Trunc": np.trunc, "Round": np.rint,
    "IsNan": np.isnan, "IsInf": np.isinf, "IsFinite": np.isfinite,
    "IsMinusZero": lambda x: (x == 0) & np.signbit(x),
    "Equal": np.equal, "NotEqual": np.not_equal, "Less": np.less, "LessEqual": np.less_equal,
    "Greater": np.greater, "GreaterEqual": np.greater_equal,
    "And": np.bitwise_and, "Or": np.bitwise_or, "Xor": np.bitwise_xor, "Not": np.invert,
    "Select": np.where, "Complex": _complex, "CReal": np.real, "CImag": np.imag,
    "Exp": np.exp, "Expm1": np.expm1, "Log": np.log, "Log1p": np.log1p,
    "Erf": _one_by_one(math.erf), "Erfc": _one_by_one(math.erfc),
    "Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Asin": np.arcsin, "ACos": np.arccos, "Atan": np.arctan,
    "Atan2": np.arctan2, "Sinh": np.sinh, "Cosh": np.cosh, "Tanh": np.tanh,
    "Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh,
}  # fmt: skip
# The result of any other is one of its operands' values, or fits the type for another reason.
_MAY_ROUND = frozenset({"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", *TRANSCENDENTAL})


def is_approximated(op: Op) -> bool:
    """No kernel is expected to round these correctly."""
    return op.name in TRANSCENDENTAL or (op.name == "Pow" and op.output.dtype.kind == "f")


def unrounded(op: Op, *operands: Array) -> Array:
    """In the type that carries the result, or in float64 for an approximated function."""
    if op.name == "Cast":
        return cast(operands[0], op.output.dtype)
    if is_approximated(op):
        operands = tuple(x.astype(np.float64, copy=False) for x in operands)
    return _FUNCTIONS[op.name](*operands)


def finished(op: Op, result: Array) -> Array:
    return rounded(result, op.output.dtype) if op.name in _MAY_ROUND else result
