"""Math functions as inline vector code, so that a kernel needs no C library.

Each takes floats or doubles with any number of lanes, and a lane's result depends on nothing but its operands and
whether the target has fused multiply-add. Some emit blocks of their own. docs/math.md has their errors.
"""

from collections.abc import Callable

from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.math import error_function, exponential, fast, hyperbolic, logarithm, power, trigonometric
from kbuild.compiler.llvm.math.power import constant_power

__all__ = ["FAST_FUNCTIONS", "FUNCTIONS", "constant_power"]

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "Exp": exponential.exp,
    "Expm1": exponential.expm1,
    "Log": logarithm.log,
    "Log1p": logarithm.log1p,
    "Pow": power.power,
    "Mod": power.remainder,
    "Erf": error_function.erf,
    "Erfc": error_function.erfc,
    "Sin": trigonometric.sin,
    "Cos": trigonometric.cos,
    "Tan": trigonometric.tan,
    "Asin": trigonometric.asin,
    "ACos": trigonometric.acos,
    "Atan": trigonometric.atan,
    "Atan2": trigonometric.atan2,
    "Sinh": hyperbolic.sinh,
    "Cosh": hyperbolic.cosh,
    "Tanh": hyperbolic.tanh,
    "Asinh": hyperbolic.asinh,
    "Acosh": hyperbolic.acosh,
    "Atanh": hyperbolic.atanh,
}
FAST_FUNCTIONS: dict[str, Callable[..., Value]] = {"Exp": fast.exp, "Tanh": fast.tanh}  # of floats only
