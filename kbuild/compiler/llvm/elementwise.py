"""The instructions for each elementwise primitive, with the edge values of unfused MindSpore."""

import math
import operator
from collections.abc import Callable, Sequence

from kbuild.compiler.ir.reductions import COMBINERS, WITHOUT_NAN, identity_of
from kbuild.compiler.llvm import conversions, vector_memory
from kbuild.compiler.llvm.builder import Value, bits_of
from kbuild.compiler.llvm.index_math import Index
from kbuild.compiler.llvm.math import FAST_FUNCTIONS, FUNCTIONS, constant_power
from kbuild.description.dtypes import BOOL, DType, Number
from kbuild.description.graph import COMPARISONS

_CONTRACTIBLE = {"Add": "fadd", "Sub": "fsub", "Mul": "fmul"}
_FLOAT_PREDICATES = {"Equal": "oeq", "NotEqual": "une", "Less": "olt", "LessEqual": "ole", "Greater": "ogt"}
_FLOAT_PREDICATES["GreaterEqual"] = "oge"


def apply(name: str, operands: Sequence[Value], source: DType, result: DType, known: Number | None = None) -> Value:
    """`source` is the type of the last operand, and `known` its value if it is a constant."""
    if name == "Select":
        return operands[0].select(operands[1], operands[2])
    if name == "Cast":
        return conversions.cast(operands[0], source, result)
    if source.kind != "f":
        return _on_integers(name, operands, source.kind == "i")
    floats = [conversions.widen(x, source) for x in operands]
    if name == "Pow" and known is not None:
        return conversions.narrow(constant_power(floats[0], known), result)
    if name in COMPARISONS:
        return floats[0].compare(_FLOAT_PREDICATES[name], floats[1])
    if floats[0].code.target.fast_math and name in _CONTRACTIBLE:
        return conversions.narrow(floats[0].binary(f"{_CONTRACTIBLE[name]} contract", floats[1]), result)
    if floats[0].code.target.fast_math and name in FAST_FUNCTIONS and floats[0].element == "float":
        return conversions.narrow(FAST_FUNCTIONS[name](*floats), result)
    return conversions.narrow((_ON_FLOATS.get(name) or FUNCTIONS[name])(*floats), result)


def combine(reduction: str, total: Value, x: Value, dtype: DType) -> Value:
    """One step of a reduction or a scan."""
    if reduction in COMBINERS:
        return total + x if COMBINERS[reduction] == "Add" else total * x
    if reduction in WITHOUT_NAN.values():
        return _ON_FLOATS[reduction](x, total)
    greatest = reduction == "ReduceMax"
    if dtype == BOOL:
        return total | x if greatest else total & x
    if dtype.kind != "f":
        return _on_integers("Maximum" if greatest else "Minimum", (total, x), dtype.kind == "i")
    return x.compare("uno", x).select(x, (x > total if greatest else x < total).select(x, total))


def fold(reduction: str, x: Value, dtype: DType, lanes: int) -> Value:
    """Combines halves until at most `lanes` are left."""
    while x.lanes > lanes:
        x = combine(reduction, x.shuffle(range(x.lanes // 2)), x.shuffle(range(x.lanes // 2, x.lanes)), dtype)
    return x


def accumulate(reduction: str, total: Value, x: Value, dtype: DType, used: Index) -> Value:
    """Takes the `used` elements of `x` into a running total, which may have other lanes and a wider type."""
    identity = identity_of(reduction, dtype)
    if isinstance(used, Value):
        x = vector_memory.first_lanes(used, x.lanes).select(x, identity)
    elif used < x.lanes:
        x = x.code.vector(vector_memory.first_holders(used, x.lanes), "i1").select(x, identity)
    x = vector_memory.extend(fold(reduction, x, dtype, total.lanes), total.lanes, identity)
    return combine(reduction, total, x.convert("fpext", total.element), dtype)


def _float_sign(x: Value) -> Value:
    return (x > 0).select(1, (x < 0).select(-1, x + 0.0))


def _is_minus_zero(x: Value) -> Value:
    bits = bits_of(x.element)
    return x.convert("bitcast", f"i{bits}").equals(-(1 << bits - 1))


_ON_FLOATS: dict[str, Callable[..., Value]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Neg": operator.neg,
    "FloorDiv": lambda x, y: (x / y).intrinsic("floor"),
    "Maximum": lambda x, y: (x > y).select(x, y),
    "Minimum": lambda x, y: (x < y).select(x, y),
    "Sign": _float_sign,
    "Abs": lambda x: x.intrinsic("fabs"),
    "Sqrt": lambda x: x.intrinsic("sqrt"),
    "Floor": lambda x: x.intrinsic("floor"),
    "Ceil": lambda x: x.intrinsic("ceil"),
    "Trunc": lambda x: x.intrinsic("trunc"),
    "Round": lambda x: x.intrinsic("roundeven"),
    "IsNan": lambda x: x.compare("uno", x),
    "IsInf": lambda x: x.intrinsic("fabs").equals(math.inf),
    "IsMinusZero": _is_minus_zero,
    "IsFinite": lambda x: x.intrinsic("fabs") < math.inf,
}

_ON_BITS: dict[str, Callable[..., Value]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Not": operator.invert,
    "Equal": Value.equals,
    "NotEqual": lambda x, y: x.compare("ne", y),
}


def _on_integers(name: str, operands: Sequence[Value], signed: bool) -> Value:
    if name in _ON_BITS:
        return _ON_BITS[name](*operands)
    x, y, sign = operands[0], operands[-1], "s" if signed else "u"
    if name in COMPARISONS:
        return x.compare(sign + _FLOAT_PREDICATES[name][1:], y)
    if name in ("Maximum", "Minimum"):
        return x.intrinsic(sign + name[:3].lower(), y)
    if name == "Abs":
        return x.intrinsic("smax", -x) if signed else x
    if name == "Sign":
        return x.intrinsic("smax", -1).intrinsic("smin", 1) if signed else x.intrinsic("umin", 1)
    return _integer_power(x, y, signed) if name == "Pow" else _divide(name, x, y, signed)


def _divide(name: str, x: Value, y: Value, signed: bool) -> Value:
    """A divisor of 0 gives 0. Neither it nor -1 reaches the instruction, which would trap."""
    by_zero = y.equals(0)
    by_minus_one = y.equals(-1) if signed else by_zero
    divisor = (by_zero | by_minus_one).select(1, y)
    quotient = x.binary("sdiv" if signed else "udiv", divisor)
    rest = x - quotient * divisor
    if signed and name.startswith("Floor"):
        rounded_up = rest.compare("ne", 0) & ((rest ^ divisor) < 0)
        quotient, rest = rounded_up.select(quotient - 1, quotient), rounded_up.select(rest + divisor, rest)
    return rest if name.endswith("Mod") else by_zero.select(0, by_minus_one.select(-x, quotient))


def _integer_power(base: Value, exponent: Value, signed: bool) -> Value:
    def square_and_multiply(carried: list[Value]) -> tuple[list[Value], Value]:
        product, square, bits = carried
        rest = bits.binary("lshr", 1)
        product = (bits & 1).equals(0).select(product, product * square)
        return [product, square * square, rest], rest.compare("ne", 0).any()

    if not signed:
        return base.code.repeat([base.like(1), base, exponent], square_and_multiply)[0]
    negative = exponent < 0
    power = base.code.repeat([base.like(1), base, negative.select(exponent & 1, exponent)], square_and_multiply)[0]
    return (negative & ~(base.equals(1) | base.equals(-1))).select(0, power)
