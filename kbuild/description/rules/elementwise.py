"""Ops that work element by element."""

import functools

from kbuild.description.builder import Builder
from kbuild.description.dtypes import BOOL, FLOAT32, FLOAT64, UINT8, promote
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import COMPARISONS, ROUNDING, TRANSCENDENTAL, Tensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.division import divide, divide_on_gpu, power, remainder
from kbuild.description.rules.fractal import operands
from kbuild.description.rules.means import centring_mean

_ALIASES = {"TensorAdd": "Add", "Muls": "Mul", "TruncateMod": "Mod", "Rint": "Round"}
_ALIASES |= {"Acos": "ACos", "AcoshExt": "Acosh", "AsinhExt": "Asinh"}
_OF_OPERANDS = "x_shape y_shape data_format"  # early releases repeat what the operands declare

_ROUNDING_MODES = {"RealDiv": (None, "None", 0, [0]), "TruncateDiv": ("trunc", 1, [1]), "FloorDiv": ("floor", 2, [2])}


def _promoted(call: Call, count: int) -> list[Tensor]:
    """The declared result takes part, which makes `Div` of integers into a float a true division."""
    tensors = operands(call, count)
    dtype = promote([call.dtype, *(tensor.dtype for tensor in tensors)])
    return [call.b.cast(tensor, UINT8 if dtype == BOOL else dtype) for tensor in tensors]


def _floats(call: Call, count: int) -> list[Tensor]:
    tensors = _promoted(call, count)
    return [call.b.cast(x, FLOAT64) if x.dtype.is_integer else x for x in tensors]


def arithmetic(b: Builder, name: str, left: Tensor, right: Tensor) -> Tensor:
    """Like `Builder.apply`, for complex operands too."""
    if left.dtype.kind != "c" or name not in ("Add", "Sub", "Mul", "Div"):
        return b.apply(name, left, right)
    (p, q), (r, s) = b.parts(left), b.parts(right)
    if name in ("Add", "Sub"):
        return b.complex(b.apply(name, p, r), b.apply(name, q, s))
    if name == "Div":
        p, q, r, s = (b.cast(part, FLOAT64) for part in (p, q, r, s))  # so that complex64's squares cannot overflow
        s = b.apply("Neg", s)
    real = b.apply("Sub", b.apply("Mul", p, r), b.apply("Mul", q, s))
    imaginary = b.apply("Add", b.apply("Mul", p, s), b.apply("Mul", q, r))
    if name == "Mul":
        return b.complex(real, imaginary)
    norm = _squared_norm(b, r, s)
    return b.complex(b.apply("Div", real, norm), b.apply("Div", imaginary, norm))


def _squared_norm(b: Builder, real: Tensor, imaginary: Tensor) -> Tensor:
    return b.apply("Add", b.apply("Mul", real, real), b.apply("Mul", imaginary, imaginary))


@rule("Add", "TensorAdd", "Sub", "Mul", "Muls", "TruncateMod", "Maximum", "Minimum", ignores=_OF_OPERANDS)
def _binary(call: Call) -> Tensor:
    name, (left, right) = _ALIASES.get(call.op.name, call.op.name), _promoted(call, 2)
    return (name == "Mul" and centring_mean(call, left, right)) or arithmetic(call.b, name, left, right)


@rule("Div", "RealDiv", "TruncateDiv", "FloorDiv", ignores=_OF_OPERANDS)
def _divide(call: Call) -> Tensor:
    return _quotient(call, call.op.name, *_promoted(call, 2))


@rule("DivMod", reads="rounding_mode")
def _divide_and_round(call: Call) -> Tensor:
    """Despite its name, it gives no remainder."""
    mode = call.parameter("rounding_mode", 2, 0) if len(call.op.inputs) > 2 else call.attribute("rounding_mode")
    name = next((name for name, modes in _ROUNDING_MODES.items() if mode in modes), None)
    if name is None:
        raise UnsupportedOpError("is defined only with the rounding modes 'trunc' and 'floor', or none")
    x, y = call.tensor(0), call.tensor(1)
    dtype = promote([x.dtype, y.dtype, call.dtype])
    return _quotient(call, name, call.b.cast(x, dtype), call.b.cast(y, dtype))


def _quotient(call: Call, name: str, x: Tensor, y: Tensor) -> Tensor:
    b = call.b
    if x.dtype.kind == "c":
        return arithmetic(b, name.removeprefix("Real"), x, y)
    if name == "Div" and x.dtype.is_integer and call.translation.version >= 2:
        call.translation.integer_quotients[call.op.outputs[0].name] = (x, y)
    quotient = (divide_on_gpu if call.is_for_gpu else divide)(b, name if name == "FloorDiv" else "Div", x, y)
    return b.apply("Trunc", quotient) if name == "TruncateDiv" and x.dtype.kind == "f" else quotient


@rule("Mod", "FloorMod")
def _remainder(call: Call) -> Tensor:
    return remainder(call.b, call.op.name, *_promoted(call, 2))


@rule("Pow")
def _power(call: Call) -> Tensor:
    return power(call.b, *_promoted(call, 2))


@rule("AddN", ignores="n N")
def _add_all(call: Call) -> Tensor:
    tensors = _promoted(call, max(1, len(call.op.inputs)))
    return functools.reduce(functools.partial(arithmetic, call.b, "Add"), tensors)


@rule("Square")
def _square(call: Call) -> Tensor:
    (x,) = _promoted(call, 1)
    return arithmetic(call.b, "Mul", x, x)


@rule("Abs", "Neg", "Sign", "ComplexAbs")
def _unary(call: Call) -> Tensor:
    b, name = call.b, call.op.name.removeprefix("Complex")
    (x,) = _promoted(call, 1)
    if x.dtype.kind == "c" and name == "Neg":
        return b.complex(*(b.apply("Neg", part) for part in b.parts(x)))
    if x.dtype.kind == "c" and name == "Abs":
        return b.apply("Sqrt", _squared_norm(b, *(b.cast(part, FLOAT64) for part in b.parts(x))))
    if x.dtype.kind == "f" and name == "Sign":
        x = b.select(b.apply("IsNan", x), 0, x)
    return b.apply(name, x)


@rule("Sqrt", "Acos", "AcoshExt", "AsinhExt", *TRANSCENDENTAL, fixed={"base": -1, "scale": 1, "shift": 0})
def _float_function(call: Call) -> Tensor:
    name = _ALIASES.get(call.op.name, call.op.name)
    return call.b.apply(name, *_floats(call, 2 if name == "Atan2" else 1))


@rule("Rsqrt")
def _reciprocal_root(call: Call) -> Tensor:
    (x,) = _floats(call, 1)
    return call.b.apply("Div", 1, call.b.apply("Sqrt", call.b.widen(x)))


@rule("Reciprocal", "Inv")
def _reciprocal(call: Call) -> Tensor:
    (x,) = _promoted(call, 1)
    return arithmetic(call.b, "Div", call.b.constant([1], x.dtype), x)


@rule("Rint", *ROUNDING, reads="decimals")
def _round(call: Call) -> Tensor:
    b, name, x = call.b, _ALIASES.get(call.op.name, call.op.name), call.tensor(0)
    decimals = call.integer("decimals", 1, 0)
    if not decimals:
        return x if x.dtype.kind in "biu" else b.apply(name, x)
    if abs(decimals) > 308 or x.dtype.kind != "f":
        raise UnsupportedOpError(f"cannot round {x.dtype} to {decimals} decimals")
    scale, (there, back) = 10.0 ** abs(decimals), ("Mul", "Div") if decimals > 0 else ("Div", "Mul")
    return b.apply(back, b.apply(name, b.apply(there, b.widen(x), scale)), scale)


@rule("IsNan", "IsInf", "IsFinite")
def _float_test(call: Call) -> Tensor:
    (x,) = call.tensors(1)
    return call.b.apply(call.op.name, call.b.cast(x, FLOAT32) if x.dtype.kind in "biu" else x)


@rule(*COMPARISONS)
def _compare(call: Call) -> Tensor:
    b, name = call.b, call.op.name
    left, right = operands(call, 2)
    if name in ("Equal", "NotEqual") and "c" in (left.dtype.kind, right.dtype.kind):
        parts = (b.apply(name, *pair) for pair in zip(b.parts(left), b.parts(right)))
        return b.apply("And" if name == "Equal" else "Or", *parts)
    return b.apply(name, left, right)


@rule("LogicalAnd", "LogicalOr", "LogicalXor", "LogicalNot")
def _logical(call: Call) -> Tensor:
    name = call.op.name.removeprefix("Logical")
    return call.b.apply(name, *(call.b.cast(x, BOOL) for x in operands(call, 1 if name == "Not" else 2)))


@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Invert")
def _bitwise(call: Call) -> Tensor:
    name = "Not" if call.op.name == "Invert" else call.op.name.removeprefix("Bitwise")
    tensors = operands(call, 1 if name == "Not" else 2)
    if promote(tensor.dtype for tensor in tensors).kind not in "biu":
        raise InvalidOpError("takes integers or booleans")
    return call.b.apply(name, *tensors)


@rule("Select")
def _select(call: Call) -> Tensor:
    return call.b.select(*operands(call, 3))


@rule("SelectGT", "SelectLT")
def _compare_and_select(call: Call) -> Tensor:
    left, right, if_true, if_false = operands(call, 4)
    condition = call.b.apply("Greater" if call.op.name == "SelectGT" else "Less", left, right)
    return call.b.select(condition, if_true, if_false)


@rule("Cast", "Identity", "IdentityMath", "TensorMove", ignores="dst_type DstT SrcT dtype")
def _convert(call: Call) -> Tensor:
    x = call.tensor(0)
    divided = call.translation.integer_quotients.get(call.op.inputs[0].name)
    # MindSpore 2.10 sends a true division of integers so. A model's own cast has attributes.
    if divided and len(call.op.inputs) == 2 and not call.op.attrs and call.dtype.kind == "f":
        return divide(call.b, "Div", *(call.b.cast(operand, call.dtype) for operand in divided))
    return x  # every result is cast to its declared type


@rule("Complex")
def _complex(call: Call) -> Tensor:
    return call.b.complex(*operands(call, 2))


@rule("CReal", "Real", "CImag", "Imag")
def _part(call: Call) -> Tensor:
    return call.b.parts(*call.tensors(1))[call.op.name.endswith("Imag")]


@rule("Conj")
def _conjugate(call: Call) -> Tensor:
    (x,) = call.tensors(1)
    if x.dtype.kind != "c":
        return x
    real, imaginary = call.b.parts(x)
    return call.b.complex(real, call.b.apply("Neg", imaginary))
