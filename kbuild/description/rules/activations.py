"""Activations and other small formulas that work element by element, with their gradients."""

import math

from kbuild.description.graph import Tensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.formula import Term, formula, scalar

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_FAST_GELU_SCALE = 1.702


def sigmoid(x: Term) -> Term:
    return 1 / (1 + (-x).apply("Exp"))


def softplus(x: Term) -> Term:
    return x.apply("Maximum", 0) + (-x.apply("Abs")).apply("Exp").apply("Log1p")


def _clamped(x: Term, low: float, high: float) -> Term:
    """NaN passes."""
    return (x < low).choose(low, (x > high).choose(high, x))


def _gelu_gate(x: Term) -> Term:
    """(1 + tanh u) / 2, as the sigmoid of 2 u, which is quicker and does not cancel for negative x."""
    return 1 / (1 + (-2 * _GELU_SCALE * (x + _GELU_CUBIC * x * x * x)).apply("Exp"))


@rule("ReLU", "Relu")
def _relu(call: Call) -> Tensor:
    return call.b.apply("Maximum", *call.tensors(1), 0)


@formula("ReluGrad", integers=True)
def _relu_grad(call: Call, dy: Term, x: Term) -> Term:
    return (x > 0).choose(dy, 0)


@formula("ReLU6")
def _relu6(call: Call, x: Term) -> Term:
    return x.apply("Maximum", 0).apply("Minimum", 6)


@formula("ReLU6Grad")
def _relu6_grad(call: Call, dy: Term, x: Term) -> Term:
    return (x > 0).apply("And", x.apply("LessEqual", 6)).choose(dy, 0)


@formula("LeakyReLUExt", parameters=1, reads="negative_slope")
def _leaky_relu(call: Call, x: Term) -> Term:
    return (x < 0).choose(x * scalar(call, "negative_slope", 1, 0.01), x)


@formula("Elu", "EluExt", parameters=1, reads="alpha")
def _elu(call: Call, x: Term) -> Term:
    return (x > 0).choose(x, x.apply("Expm1") * scalar(call, "alpha", 1, 1))


@formula("EluGrad")
def _elu_grad(call: Call, dy: Term, y: Term) -> Term:
    return (y < 0).choose(dy * (y + 1), dy)


@formula("ClampScalar", integers=True, reads="min max")
def _clamp(call: Call, x: Term) -> Term:
    x = x.apply("Maximum", call.number("min")) if call.has("min") else x
    return x.apply("Minimum", call.number("max")) if call.has("max") else x


@formula("GeLU", "Gelu")
def _gelu(call: Call, x: Term) -> Term:
    return x * _gelu_gate(x)


@formula("GeLUGrad", "GeluGrad")
def _gelu_grad(call: Call, dy: Term, x: Term, y: Term) -> Term:
    gate = _gelu_gate(x)
    return dy * (gate + x * (gate * (1 - gate)) * (2 * _GELU_SCALE + 6 * _GELU_SCALE * _GELU_CUBIC * x * x))


@formula("FastGeLU", "FastGelu")
def _fast_gelu(call: Call, x: Term) -> Term:
    return x.apply("IsInf").choose(math.nan, x * sigmoid(_FAST_GELU_SCALE * x))  # as MindSpore's formula gives


@formula("FastGeLUGrad", "FastGeluGrad")
def _fast_gelu_grad(call: Call, dy: Term, x: Term) -> Term:
    gate = sigmoid(scaled := _FAST_GELU_SCALE * x)
    return dy * (gate * (1 + scaled * (1 - gate)))


@formula("Sigmoid")
def _sigmoid(call: Call, x: Term) -> Term:
    return sigmoid(x)


@formula("SigmoidGrad")
def _sigmoid_grad(call: Call, y: Term, dy: Term) -> Term:
    return dy * y * (1 - y)


@formula("SiLU")
def _silu(call: Call, x: Term) -> Term:
    return x * sigmoid(x)


@formula("SiLUGrad")
def _silu_grad(call: Call, dy: Term, x: Term) -> Term:
    gate = sigmoid(x)
    return dy * gate + x * dy * gate * (1 - gate)  # in MindSpore's order, which decides what an infinite `dy` gives


@formula("Softplus")
def _softplus(call: Call, x: Term) -> Term:
    return softplus(x.apply("Minimum", math.inf))  # MindSpore takes NaN for infinity here


@formula("SoftplusExt", parameters=2, reads="beta threshold")
def _scaled_softplus(call: Call, x: Term) -> Term:
    beta = scalar(call, "beta", 1, 1)
    scaled = x * beta
    return (scaled > scalar(call, "threshold", 2, 20)).choose(x, softplus(scaled) / beta)


@formula("SoftplusGrad")
def _softplus_grad(call: Call, dy: Term, x: Term) -> Term:
    return dy * sigmoid(x.apply("Maximum", -math.inf))  # and here for minus infinity


@formula("Softsign")
def _softsign(call: Call, x: Term) -> Term:
    return x / (1 + x.apply("Abs"))


@formula("HSigmoid")
def _hard_sigmoid(call: Call, x: Term) -> Term:
    return _clamped(x + 3, 0, 6) / 6


@formula("HSwish")
def _hard_swish(call: Call, x: Term) -> Term:
    return (x > -3).choose(x, 0) * (_clamped(x + 3, 0, 6) / 6)


@formula("HSigmoidGrad")
def _hard_sigmoid_grad(call: Call, dy: Term, x: Term) -> Term:
    return x.apply("Abs").apply("GreaterEqual", 3).choose(0, dy / 6)


@formula("HSwishGrad")
def _hard_swish_grad(call: Call, dy: Term, x: Term) -> Term:
    return (x < -3).choose(0, (x > 3).choose(dy, dy * (2 * x + 3) / 6))


@formula("HShrink", parameters=1, reads="lambd")
def _hard_shrink(call: Call, x: Term) -> Term:
    return (x.apply("Abs") > scalar(call, "lambd", 1, 0.5)).choose(x, 0)


@formula("TanhGrad")
def _tanh_grad(call: Call, y: Term, dy: Term) -> Term:
    return dy * (1 - y * y)


@formula("AtanGrad", signature=". .")
def _atan_grad(call: Call, x: Term, dy: Term) -> Term:
    return dy / (1 + x * x)


@formula("SqrtGrad")
def _sqrt_grad(call: Call, y: Term, dy: Term) -> Term:
    return dy / (2 * y)


@formula("RsqrtGrad")
def _rsqrt_grad(call: Call, y: Term, dy: Term) -> Term:
    return y * y * y * -0.5 * dy


@formula("DropoutGrad", reads="keep_prob")
def _dropout_grad(call: Call, dy: Term, mask: Term) -> Term:
    return dy * mask / call.number("keep_prob")


@formula("SquaredDifference", integers=True)
def _squared_difference(call: Call, x: Term, y: Term) -> Term:
    difference = x - y
    return difference * difference


@formula("FusedMulAdd", integers=True)
def _multiply_add(call: Call, x: Term, y: Term, z: Term) -> Term:
    return x * y + z


@formula("Addcmul", integers=True)
def _add_product(call: Call, x: Term, first: Term, second: Term, scale: Term) -> Term:
    return x + first * second * scale


@formula("AddExt", "SubExt", integers=True, parameters=1, reads="alpha")
def _add_scaled(call: Call, x: Term, y: Term) -> Term:
    return x.apply(call.op.name.removesuffix("Ext"), y * scalar(call, "alpha", 2, 1))
