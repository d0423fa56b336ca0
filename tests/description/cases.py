"""Every op on ordinary values, with its result by a NumPy formula that owes nothing to the rules."""

import math
from typing import NamedTuple

import numpy as np

from tests.support.single_ops import Single, single

RANDOM = np.random.default_rng(1)


class Case(NamedTuple):
    op: Single
    expected: list
    on_cpu: bool  # unfused MindSpore takes the same call on the CPU


CASES = []


def case(op, *expected, on_cpu=True):
    """Floats are declared in the width of the first floating operand."""
    floats = [x.dtype for x in op.operands if isinstance(x, np.ndarray) and x.dtype.kind in "fc"]
    arrays = [np.asarray(x) for x in expected]
    declared = [x.astype(np.finfo(floats[0]).dtype) if floats and x.dtype.kind == "f" else x for x in arrays]
    CASES.append(Case(op, declared, on_cpu))


def floats(*shape, low=-4.0, high=4.0):
    return RANDOM.uniform(low, high, shape).astype(np.float32)


def integers(*shape, low=-9, high=10, dtype=np.int32):
    return RANDOM.integers(low, high, shape).astype(dtype)


def number(value):
    return np.array(value, np.float32)


def slope(function, x):
    x = x.astype(np.float64)
    return (function(x + 1e-6) - function(x - 1e-6)) / 2e-6


def gradient(function, x, dy):
    """Of `sum(function(x) * dy)`, by central differences."""
    steps = np.eye(x.size).reshape(-1, *x.shape) * 1e-6
    return np.reshape([((function(x + step) - function(x - step)) * dy).sum() / 2e-6 for step in steps], x.shape)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def gelu(x):
    return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def convolve(x, weights, strides=(1, 1), gaps=(1, 1), pads=(0, 0, 0, 0), groups=1):
    """Channels first, one tap of the window at a time."""
    x = np.pad(x, [(0, 0), (0, 0), pads[:2], pads[2:]]).astype(np.float64)
    spans = [(k - 1) * gap + 1 for k, gap in zip(weights.shape[2:], gaps)]
    tall, wide = ((n - span) // stride + 1 for n, span, stride in zip(x.shape[2:], spans, strides))
    by_group = weights.reshape(groups, -1, *weights.shape[1:])
    result = 0
    for i, j in np.ndindex(weights.shape[2:]):
        seen = x[:, :, i * gaps[0] :: strides[0], j * gaps[1] :: strides[1]][:, :, :tall, :wide]
        result += np.einsum("ngchw,goc->ngohw", seen.reshape(len(x), groups, -1, tall, wide), by_group[..., i, j])
    return result.reshape(len(x), len(weights), tall, wide)


X, Y, DY, ROW = floats(4, 6), floats(4, 6), floats(4, 6), floats(6)
UNIT, POSITIVE, CUBE = floats(4, 6, low=0.05, high=0.95), floats(4, 6, low=1.1), floats(3, 4, 5)
M, N = integers(4, 6), integers(4, 6, low=1, high=5) * RANDOM.choice(np.array([-1, 1], np.int32), (4, 6))
P, Q = X > 0, Y > 0


def _elementwise():
    everywhere = {
        "Abs": np.abs, "Neg": np.negative, "Sign": np.sign, "Square": np.square, "Floor": np.floor, "Ceil": np.ceil,
        "Trunc": np.trunc, "Round": np.rint, "Rint": np.rint, "Exp": np.exp, "Expm1": np.expm1, "Tanh": np.tanh,
        "Erf": np.vectorize(math.erf), "Erfc": np.vectorize(math.erfc), "Sin": np.sin, "Cos": np.cos, "Tan": np.tan,
        "Atan": np.arctan, "Sinh": np.sinh, "Cosh": np.cosh, "Asinh": np.arcsinh, "Reciprocal": np.reciprocal,
        "Inv": np.reciprocal, "Identity": np.copy, "OnesLike": np.ones_like, "ZerosLike": np.zeros_like,
    }  # fmt: skip
    for name, function in everywhere.items():
        case(single(name, X), function(X))
    within = {"Asin": np.arcsin, "ACos": np.arccos, "Atanh": np.arctanh, "Log": np.log, "Log1p": np.log1p}
    for name, function in (within | {"Sqrt": np.sqrt, "Rsqrt": lambda x: x**-0.5}).items():
        case(single(name, UNIT), function(UNIT))
    case(single("Acosh", POSITIVE), np.arccosh(POSITIVE))
    odd = np.array([1, np.nan, np.inf, -np.inf], np.float32)
    for name in ("IsNan", "IsInf", "IsFinite"):
        case(single(name, odd), getattr(np, name.lower())(odd))
    for decimals in (1, -1):
        case(single("Round", X * 10, decimals), np.round(X * 10, decimals), on_cpu=False)

    both = {
        "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "FloorDiv": np.floor_divide, "Mod": np.fmod,
        "TruncateMod": np.fmod, "FloorMod": np.mod, "Maximum": np.maximum, "Minimum": np.minimum, "Equal": np.equal,
        "NotEqual": np.not_equal, "Less": np.less, "LessEqual": np.less_equal, "Greater": np.greater,
        "GreaterEqual": np.greater_equal, "SquaredDifference": lambda a, b: (a - b) ** 2,
        "TruncateDiv": lambda a, b: np.trunc(a / b).astype(a.dtype), "RealDiv": lambda a, b: (a / b).astype(a.dtype),
    }  # fmt: skip
    for name, function in both.items():
        case(single(name, X, ROW), function(X, ROW))
        case(single(name, M, N), function(M, N))
    case(single("Div", M, N), (M / N).astype(np.float32))
    case(single("DivMod", X, ROW), X / ROW)
    for mode, function in enumerate((np.trunc, np.floor), 1):
        case(single("DivMod", X, ROW, mode), function(X / ROW), on_cpu=False)
        case(single("DivMod", M, N, mode), function(M / N).astype(np.int32), on_cpu=False)
    case(single("Atan2", X, Y), np.arctan2(X, Y))
    case(single("Pow", POSITIVE, X), POSITIVE**X)
    case(single("Pow", X, 2.0), X**2)
    case(single("Pow", M, abs(N)), M ** abs(N))
    case(single("Mul", P, Q), P & Q)
    case(single("Muls", X, 1.5), X * 1.5, on_cpu=False)
    case(single("AddN", X, Y, DY), X + Y + DY, on_cpu=False)
    case(single("AddExt", X, Y, 3), X + 3 * Y)
    case(single("SubExt", X, Y, 3), X - 3 * Y)
    case(single("Addcmul", X, Y, DY, number([0.3])), X + 0.3 * Y * DY)
    case(single("FusedMulAdd", X, Y, DY), X * Y + DY, on_cpu=False)
    case(single("Cast", X, np.dtype(np.int32)), X.astype(np.int32))
    case(single("Select", P, X, Y), np.where(P, X, Y))
    case(single("SelectGT", X, Y, DY, UNIT), np.where(X > Y, DY, UNIT), on_cpu=False)
    case(single("SelectLT", X, Y, DY, UNIT), np.where(X < Y, DY, UNIT), on_cpu=False)
    for name in ("And", "Or", "Xor"):
        case(single(f"Logical{name}", P, Q), getattr(np, f"logical_{name.lower()}")(P, Q))
        case(single(f"Bitwise{name}", M, N), getattr(np, f"bitwise_{name.lower()}")(M, N))
    case(single("LogicalNot", P), ~P)
    case(single("Invert", M), ~M)


def _complex():
    z, w = X + 1j * Y, DY + 1j * UNIT
    for name, result in {"Add": z + w, "Sub": z - w, "Mul": z * w, "Div": z / w, "RealDiv": z / w}.items():
        case(single(name, z, w), result)
    unary = {"Neg": -z, "Square": z * z, "Reciprocal": 1 / z, "Conj": z.conj(), "ComplexAbs": abs(z)}
    for name, result in (unary | {"Real": X, "Imag": Y}).items():
        case(single(name, z), result)
    case(single("Abs", z * 1e30), abs(z) * 1e30, on_cpu=False)
    case(single("Complex", X, Y), z)
    case(single("Equal", z, np.where(P, z, z.conj())), P)
    case(single("NotEqual", z, np.where(P, z, -z.conj())), ~P)
    case(single("Select", P, z, w), np.where(P, z, w))
    case(single("ReduceSum", z, (0,)), z.sum(0))
    case(single("Cast", X, np.dtype(np.complex128)), X.astype(np.complex128))


def _activations():
    functions = {
        "GeLU": gelu, "FastGeLU": lambda x: x * sigmoid(1.702 * x), "SiLU": lambda x: x * sigmoid(x),
        "Softplus": lambda x: np.logaddexp(0, x), "ReLU": lambda x: x * (x > 0), "Sigmoid": sigmoid,
        "ReLU6": lambda x: x.clip(0, 6), "Softsign": lambda x: x / (1 + abs(x)),
        "HSigmoid": lambda x: (x / 6 + 0.5).clip(0, 1), "HSwish": lambda x: x * (x / 6 + 0.5).clip(0, 1),
        "Elu": lambda x: np.maximum(x, 0) + np.exp(np.minimum(x, 0)) - 1,
    }  # fmt: skip
    for name, function in functions.items():
        case(single(name, 2 * X), function(2.0 * X.astype(np.float64)))
    for name in ("FastGeLU", "SiLU", "Softplus"):
        case(single(f"{name}Grad", DY, X), DY * slope(functions[name], X))
    for name in ("ReLU6", "HSigmoid", "HSwish"):
        case(single(f"{name}Grad", DY, 2 * X), DY * slope(functions[name], 2 * X))
    case(single("ReluGrad", DY, X), DY * P)
    case(single("GeLUGrad", DY, X, gelu(X)), DY * slope(gelu, X))
    for name, function in {"Sigmoid": sigmoid, "Tanh": np.tanh, "Sqrt": np.sqrt, "Rsqrt": lambda x: x**-0.5}.items():
        case(single(f"{name}Grad", function(POSITIVE), DY), DY * slope(function, POSITIVE))
    case(single("HShrink", X, lambd=1.5), X * (abs(X) > 1.5))
    case(single("HShrink", X, number(1.5)), X * (abs(X) > 1.5), on_cpu=False)
    case(single("EluExt", X, alpha=0.5), np.where(P, X, np.exp(X) / 2 - 0.5), on_cpu=False)
    case(single("LeakyReLUExt", X, 0.2), np.maximum(X, X / 5), on_cpu=False)
    case(single("SoftplusExt", X, 2, 3), np.where(X > 1.5, X, np.logaddexp(0, 2 * X) / 2), on_cpu=False)
    case(single("DropoutGrad", DY, P.astype(np.float32), keep_prob=0.8), DY * P * 1.25)


def _layers():
    case(single("Softmax", CUBE, axis=1), softmax(CUBE, 1))
    case(single("Softmax", X + 500), softmax((X + 500) - 500, -1))
    case(single("LogSoftmax", CUBE, axis=0), np.log(softmax(CUBE, 0)))
    case(single("LogSoftmaxGrad", np.log(softmax(X, 0)), DY, axis=0), gradient(lambda x: np.log(softmax(x, 0)), X, DY))
    scaled = single("SoftmaxGradExt", DY, softmax(X, 1), number(0.5), axis=-1)
    case(scaled, gradient(lambda x: softmax(x, 1), X, DY / 2), on_cpu=False)
    labels = softmax(Y, 1)
    losses = -(labels * np.log(softmax(X, 1))).sum(1)
    case(single("SoftmaxCrossEntropyWithLogits", X, labels), losses, softmax(X, 1) - labels)

    def sigmoid_loss(x):
        return -UNIT * np.log(sigmoid(x)) - (1 - UNIT) * np.log(sigmoid(-x))

    case(single("SigmoidCrossEntropyWithLogits", X, UNIT), sigmoid_loss(X))
    case(single("SigmoidCrossEntropyWithLogitsGrad", X, UNIT, DY), DY * slope(sigmoid_loss, X))

    gamma, beta, dy, axes = floats(5), floats(5), floats(3, 4, 5), {"begin_norm_axis": 1, "begin_params_axis": 2}
    mean, variance = CUBE.mean((1, 2), keepdims=True), CUBE.var((1, 2), keepdims=True)
    normal = (CUBE - mean) / np.sqrt(variance + 0.01)
    case(single("LayerNorm", CUBE, gamma, beta, epsilon=0.01, **axes), normal * gamma + beta, mean, variance)

    def normalised(x):
        return (x - x.mean((1, 2), keepdims=True)) / x.std((1, 2), keepdims=True)

    slopes = gradient(normalised, CUBE, dy * gamma), (dy * normalised(CUBE)).sum((0, 1)), dy.sum((0, 1))
    case(single("LayerNormGrad", CUBE, dy, variance, mean, gamma, **axes), *slopes)

    image = floats(2, 6, 3, 6)
    case(single("BiasAdd", image, ROW), image + ROW[:, None, None])
    case(single("BiasAdd", image, ROW, data_format="NHWC"), image + ROW)
    case(single("BiasAdd", X, ROW), X + ROW)
    case(single("BiasAddGrad", image), image.sum((0, 2, 3)))
    case(single("BiasAddGrad", image, data_format="NHWC"), image.sum((0, 1, 2)))
    a, b = np.rint(X / 2), np.rint(ROW / 2)
    for name, function in (("MaximumGrad", np.maximum), ("MinimumGrad", np.minimum)):
        slopes = gradient(lambda x, f=function: f(x, b), a, DY), gradient(lambda y, f=function: f(a, y), b, DY)
        case(single(name, a, b, DY), *slopes)
    case(single("EqualCount", M[0] % 2, M[1] % 2), np.array([np.sum(M[0] % 2 == M[1] % 2)], np.int32))
    case(single("SquareSumAll", X, Y), np.vdot(X, X), np.vdot(Y, Y))
    norms = np.linalg.norm(X, axis=1, keepdims=True)
    case(single("ClipByNorm", X, number([5.5]), axis=1), X * np.minimum(1, 5.5 / norms), on_cpu=False)
    divisor = single("ClipByNormNoDivSum", POSITIVE, number(2), number(1), number(1.5))
    case(divisor, np.where(POSITIVE > 2, POSITIVE**0.5, POSITIVE).clip(1.5), on_cpu=False)


def _optimizers():
    """A result that stands for a written operand is not filled, so only its type and shape matter."""
    weight, m, v = X, 0.9 * Y + 0.1 * DY, 0.8 * POSITIVE + 0.2 * DY**2
    rate, beta1, rest1, beta2, rest2, epsilon, decay = map(number, (0.5, 0.9, 0.1, 0.8, 0.2, 0.01, 0.3))
    for nesterov, direction in ((False, m), (True, 0.9 * m + 0.1 * DY)):
        moved = weight - 0.5 * (1 - 0.64) ** 0.5 / (1 - 0.81) * direction / (v**0.5 + 0.01)
        scalars = number(0.81), number(0.64), rate, beta1, beta2, epsilon
        case(single("Adam", X, Y, POSITIVE, *scalars, DY, written=(0, 1, 2), use_nesterov=nesterov), *[moved, m, v] * 2)
    moved = weight - 0.5 * (m / (v**0.5 + 0.01) + 0.3 * weight)
    decayed = single("AdamWeightDecay", X, Y, POSITIVE, rate, beta1, beta2, epsilon, decay, DY, written=(0, 1, 2))
    case(decayed, *[moved, m, v] * 2)
    operands = DY, POSITIVE, Y, X, rate, beta1, rest1, beta2, rest2, decay, epsilon
    case(single("AdamApplyOneWithDecay", *operands), v, m, moved, on_cpu=False)
    case(single("AdamApplyOneWithDecayAssign", *operands, written=(1, 2, 3)), *[v, m, moved] * 2, on_cpu=False)
    scalars = beta1, rest1, beta2, rest2, epsilon, number(2), number(1), decay
    direction = m / (1 - 0.81) / ((v / (1 - 0.64)) ** 0.5 + 0.01) + 0.3 * weight
    lamb = single("LambApplyOptimizerAssign", DY, POSITIVE, Y, X, *scalars, written=(1, 2))
    case(lamb, direction, v, m, v, m, on_cpu=False)
    for norm, trust in ((2, 1.5), (0, 1)):
        step = single("LambApplyWeightAssign", number(3), number(norm), rate, DY, X, written=(4,))
        case(step, *[X - 0.5 * trust * DY] * 2, on_cpu=False)
    for name, left in {"Assign": Y, "AssignAdd": X + Y, "AssignSub": X - Y}.items():
        case(single(name, X, Y, written=(0,)), left, left)
    case(single("InplaceAssign", X, Y, DY, written=(0,)), DY, Y, on_cpu=False)


def _reductions():
    for name in ("Sum", "Prod", "Max", "Min", "Mean"):
        function = getattr(np, name.lower())
        case(single(f"Reduce{name}", CUBE / 2, (0, -1)), function(CUBE / 2, (0, 2)))
        case(single(f"Reduce{name}", CUBE / 2, (), keep_dims=True), function(CUBE / 2, keepdims=True))
    case(single("ReduceSum", M, 1), M.sum(1, np.int32))
    case(single("SumExt", X, (1,), False), X.sum(1), on_cpu=False)
    case(single("MeanExt", X, (1,), False), X.mean(1), on_cpu=False)
    case(single("ReduceAll", X > -3, (1,)), (X > -3).all(1))
    case(single("ReduceAny", X > 3, (1,)), (X > 3).any(1))
    case(single("ElemAny", P), P.any(), on_cpu=False)
    case(single("ElemAll", P), P.all(), on_cpu=False)
    tied = np.rint(CUBE / 3)
    for end in ("max", "min"):
        position, value = getattr(tied, f"arg{end}")(1), getattr(tied, end)(1)
        case(single(f"Arg{end}", tied, axis=1), position.astype(np.int32))
        case(single(f"Arg{end.title()}WithValue", tied, axis=1), position, value)
    case(single("CumSum", CUBE, 1), CUBE.cumsum(1))
    case(single("CumProd", X, -1), X.cumprod(1))
    case(single("CumSum", X, 0, exclusive=True, reverse=True), X.sum(0) - X.cumsum(0))
    case(single("CumProd", X, 1, exclusive=True), X.cumprod(1) / X)


def _layout():
    case(single("Reshape", X, (3, -1)), X.reshape(3, 8))
    case(single("ExpandDims", X, 1), X[:, None])
    case(single("Squeeze", X[:, None]), X)
    case(single("Flatten", CUBE), CUBE.reshape(3, 20))
    case(single("BroadcastTo", ROW, shape=(2, 6)), np.stack([ROW, ROW]))
    case(single("FillV2", (2, 3), number(7)), np.full((2, 3), 7.0))
    case(single("Tile", X, (2, 1, 3)), np.tile(X, (2, 1, 3)))
    case(single("Tile", X, multiples=[2]), np.tile(X, 2), on_cpu=False)
    case(single("RepeatInterleaveInt", CUBE, 2, 1), CUBE.repeat(2, 1), on_cpu=False)
    case(single("RepeatInterleaveInt", CUBE, 2), CUBE.repeat(2), on_cpu=False)
    case(single("Transpose", CUBE, (1, -1, 0)), CUBE.transpose(1, 2, 0))
    case(single("Slice", CUBE, (1, 0, 2), (2, -1, 2)), CUBE[1:, :, 2:4])
    slices = [
        (((1, 0), (3, 9), (1, 2)), {}, CUBE[1:3, 0:9:2]),
        (((-1, 3, 0), (0, -9, 5), (-1, -2, 3)), {}, CUBE[-1:0:-1, 3::-2, 0:5:3]),
        (((1, 1, 1), (2, 2, 2), (1, 1, 1)), {"begin_mask": 1, "end_mask": 6}, CUBE[:2, 1:, 1:]),
        (((0, 1), (0, 4), (1, 2)), {"ellipsis_mask": 1}, CUBE[..., 1:4:2]),
        (((0, 0, 1), (2, 0, 3), (1, 1, 1)), {"new_axis_mask": 2}, CUBE[:2, None, 1:3]),
        (((0, -1), (3, 0), (1, 1)), {"shrink_axis_mask": 2}, CUBE[:, -1]),
        (((2,), (1,), (1,)), {}, CUBE[2:1]),
    ]
    for bounds, masks, result in slices:
        # With these two masks, MindSpore's CPU kernel picks other elements than its own documentation says.
        case(
            single("StridedSlice", CUBE, *bounds, **masks),
            result,
            on_cpu=not {"ellipsis_mask", "new_axis_mask"} & set(masks),
        )
        slopes = np.where(np.isin(CUBE, result), CUBE, 0)  # its elements all differ
        for given in (bounds, [np.array(x) for x in bounds]):
            op = single("StridedSliceGrad", np.ascontiguousarray(result), CUBE.shape, *given, **masks)
            case(op, slopes, on_cpu=given is bounds and "shrink_axis_mask" in masks)  # it fails on the others
    case(single("Split", X, axis=1, output_num=3), *np.split(X, 3, 1))
    case(single("Concat", X, Y[:, :2], axis=-1), np.hstack([X, Y[:, :2]]), on_cpu=False)
    case(single("Concat", X, Y, 0), np.vstack([X, Y]), on_cpu=False)
    case(single("Stack", X, Y, axis=-1), np.stack([X, Y], -1), on_cpu=False)
    padded = np.pad(X, [(1, 0), (2, 3)], constant_values=7)
    case(single("PadAkg", X, head=[1, 2], tail=[0, 3], pad_val=7), padded, on_cpu=False)
    case(single("Pad", X, head=[1, 2]), np.pad(X, [(1, 0), (2, 3)]), on_cpu=False)
    case(single("MaskedFill", X, P[0], number(7)), np.where(P[0], 7, X))
    case(single("UnPadAkg", X, tail=[1, 2]), X[:3, :4], on_cpu=False)

    indices, pairs = integers(2, 3, low=-4, high=4), integers(5, 2, low=0, high=3)
    case(single("Gather", CUBE, indices, 1), CUBE[:, indices])
    case(single("Gather", CUBE, indices.T, 1, 1), [CUBE[n, indices.T[n]] for n in range(3)], on_cpu=False)
    picks = integers(4, 3, low=-6, high=6)
    case(single("GatherD", X, 1, picks), np.take_along_axis(X, picks, 1))
    slopes = gradient(lambda x: np.take_along_axis(x, picks, 1), X, DY[:, :3])
    case(single("GatherDGradV2", X, 1, picks, DY[:, :3].copy()), slopes)
    case(single("GatherNd", CUBE, pairs), CUBE[pairs[:, 0], pairs[:, 1]])
    updates, scattered = floats(5, 5), CUBE.copy()
    for (i, j), update in zip(pairs, updates):
        scattered[i, j] += update
    case(single("TensorScatterAdd", CUBE, pairs, updates), scattered)
    segments = np.array([2, 0, -1, 2], np.int32)
    case(single("UnsortedSegmentSum", X, segments, 3), [X[1], np.zeros(6), X[0] + X[3]])
    hot = np.where(indices[:, None] == np.arange(3)[:, None], 5.0, -1.0)
    case(single("OneHot", indices, 3, number(5), number(-1), axis=1), hot)
    case(single("OneHot", indices, number(5), number(-1), depth=3, axis=-1), hot.transpose(0, 2, 1), on_cpu=False)


def _products():
    case(single("MatMul", X, Y, transpose_b=True), X @ Y.T)
    case(single("MatMul", X, Y, True, False), X.T @ Y, on_cpu=False)
    case(single("MatMul", X, Y, ROW, transpose_a=True), X.T @ Y + ROW, on_cpu=False)
    case(single("MatMul", M, N, transpose_a=True), M.T @ N)
    case(single("BatchMatMul", CUBE, CUBE + 1, transpose_b=True), CUBE @ (CUBE + 1).transpose(0, 2, 1))
    case(single("BatchMatMul", CUBE, X, transpose_a=True), CUBE.transpose(0, 2, 1) @ X, on_cpu=False)
    image, weights = floats(2, 4, 8, 7), floats(6, 4, 3, 2)
    window = {"out_channel": 6, "kernel_size": (3, 2)}
    case(single("Conv2D", image, weights, stride=(2, 1), **window), convolve(image, weights, (2, 1)))
    same = single("Conv2D", image, weights, pad_mode="same", stride=2, **window)
    case(same, convolve(image, weights, (2, 2), pads=(0, 1, 0, 1)))
    for groups in (1, 2):
        part, sizes = weights[:, : 4 // groups], {"stride": (1, 2), "dilation": (2, 3), "pad": (1, 0, 2, 1)}
        grouped = single("Conv2D", image, part, pad_mode="pad", group=groups, **sizes, **window)
        case(grouped, convolve(image, part, *sizes.values(), groups))
    biased = single("Conv2D", image, weights, ROW, **window)
    case(biased, convolve(image, weights) + ROW[:, None, None], on_cpu=False)


def _convolution_gradients():
    image = floats(2, 4, 7, 6)
    windows = [
        ((6, 4, 3, 2), (2, 1), (1, 1), (0, 0, 0, 0), 1),
        ((6, 2, 2, 3), (1, 2), (2, 1), (1, 0, 2, 1), 2),
        ((4, 1, 3, 3), (2, 2), (1, 1), (1, 1, 1, 1), 4),
        ((3, 4, 1, 1), (3, 2), (1, 1), (0, 0, 0, 0), 1),
        ((5, 4, 7, 3), (7, 3), (1, 1), (0, 0, 0, 0), 1),
    ]
    for shape, *sizes in windows:
        weights, (stride, dilation, pad, group) = floats(*shape) / 4, sizes
        dy = floats(*convolve(image, weights, *sizes).shape) / 4
        attrs = {"out_channel": shape[0], "kernel_size": shape[2:], "pad_mode": "pad", "pad": pad, "pad_list": pad}
        attrs |= {"stride": (1, 1, *stride), "dilation": (1, 1, *dilation), "group": group}
        dx = gradient(lambda x, w=weights, s=sizes: convolve(x, w, *s), image, dy)
        dw = gradient(lambda w, s=sizes: convolve(image, w, *s), weights, dy)
        case(single("Conv2DBackpropInput", dy, weights, image.shape, **attrs), dx)
        case(single("Conv2DTranspose", dy, weights, image.shape, **attrs), dx)
        case(single("Conv2DBackpropFilter", dy, image, shape, **attrs), dw)


def pool(function, x, size, stride, pads):
    """`function` passes over the NaN that stands for padding."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), pads, pads], constant_values=np.nan)
    return function(np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3)), (4, 5))[
        ..., ::stride, ::stride
    ]


def _pooling():
    image = floats(2, 2, 6, 6)
    for name, function in (("MaxPool", np.nanmax), ("AvgPool", np.nanmean)):
        for mode, *sizes in (("valid", 2, 2, (0, 0)), ("same", 3, 2, (0, 1)), ("same", 3, 1, (1, 1))):
            attrs, pooled = (
                {"kernel_size": sizes[0], "strides": sizes[1], "pad_mode": mode},
                pool(function, image, *sizes),
            )
            dy = floats(*pooled.shape)
            case(single(name, image, **attrs), pooled)
            slopes = gradient(lambda x, f=function, s=sizes: pool(f, x, *s), image, dy)
            case(single(f"{name}Grad", image, pooled.astype(np.float32), dy, **attrs), slopes)
    for size in ((1, 1), (2, 3), (4, 5), (1, 7)):
        dy = floats(2, 2, *size)
        case(single("AdaptiveAvgPool2D", image, output_size=size), adaptive_pool(image, size))
        slopes = gradient(lambda x, size=size: adaptive_pool(x, size), image, dy)
        case(single("AdaptiveAvgPool2DGrad", dy, image.shape), slopes)


def adaptive_pool(x, size):
    tall, wide = (
        [slice(math.floor(n * extent / count), math.ceil((n + 1) * extent / count)) for n in range(count)]
        for extent, count in zip(x.shape[2:], size)
    )
    return np.transpose([[x[..., rows, columns].mean((2, 3)) for columns in wide] for rows in tall], (2, 3, 0, 1))


ALIASES = {
    "Acos": "ACos", "AcoshExt": "Acosh", "AsinhExt": "Asinh", "TensorAdd": "Add", "Relu": "ReLU", "Gelu": "GeLU",
    "GeluGrad": "GeLUGrad", "FastGelu": "FastGeLU", "FastGeluGrad": "FastGeLUGrad", "IdentityMath": "Identity",
    "TensorMove": "Identity", "CReal": "Real", "CImag": "Imag", "ArgMax": "Argmax", "ArgMin": "Argmin",
    "ZerosLikeExt": "ZerosLike", "EquivFormat": "Reshape", "StridedSliceV2": "StridedSlice",
}  # fmt: skip

for family in (_elementwise, _complex, _activations, _layers, _optimizers, _reductions, _layout, _products):
    family()
_convolution_gradients()
_pooling()
for alias, original in ALIASES.items():
    model = next(known for known in CASES if known.op.name == original)
    CASES.append(Case(model.op._replace(name=alias), model.expected, on_cpu=False))
