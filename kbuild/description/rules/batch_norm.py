"""Batch normalisation and its gradient, as MindSpore's CPU ops compute them. The channels are the second axis."""

import math

from kbuild.description.builder import with_extent
from kbuild.description.dtypes import FLOAT32
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import Tensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.formula import Term
from kbuild.description.rules.state import assign, stands_for_operand
from kbuild.description.sizes import UnknownSizeError, is_known

_MEAN, _VARIANCE, _RESULTS = 3, 4, 5
_CHANNELS_FIRST = {"data_format": 0}


def _operands(call: Call, images: int, count: int) -> tuple[list[Term], list[int]]:
    """So many images and then vectors, which are shaped to broadcast over them; and all axes but the channels'."""
    tensors = call.tensors(count)
    shape = tensors[0].shape
    if call.translation.process != "cpu" or any(x.dtype != FLOAT32 for x in tensors) or len(shape) < 2:
        raise UnsupportedOpError("is defined only on the CPU, for float32 tensors with channels")
    if not is_known(*(shape if call.flag("is_training") else shape[1:2])):
        raise UnknownSizeError
    if tensors[images - 1].shape != shape:
        raise InvalidOpError(f"{list(shape)} and {list(tensors[1].shape)} are not one shape")
    tensors[images:] = [call.b.reshape(x, with_extent((1,) * len(shape), 1, shape[1])) for x in tensors[images:]]
    return [Term(call.b, x) for x in tensors], [axis for axis in range(len(shape)) if axis != 1]


def _inverse_deviation(call: Call, variance: Term) -> Term:
    return 1 / (variance + call.number("epsilon")).apply("Sqrt")


@rule("BatchNorm", reads="is_training epsilon momentum", fixed=_CHANNELS_FIRST)
def _batch_norm(call: Call) -> list[Tensor]:
    """Two more results, if they are declared, stand for the running statistics that training updates."""
    (x, gamma, beta, mean, variance), axes = _operands(call, 1, 5)
    updated = []
    if call.flag("is_training"):
        count, momentum = math.prod(x.tensor.shape[axis] for axis in axes), call.number("momentum")
        running_mean, running_variance, mean = mean, variance, x.mean(axes)
        variance = ((x - mean) * (x - mean)).mean(axes)
        unbiased = variance * (count / (count - 1) if count > 1 else math.inf)
        for position, old, new in ((_MEAN, running_mean, mean), (_VARIANCE, running_variance, unbiased)):
            stands_for_operand(call, _RESULTS + position - _MEAN, position)
            updated.append(assign(call, position, (old * (1 - momentum) + new * momentum).tensor))
    y = (x - mean) * (gamma * _inverse_deviation(call, variance)) + beta
    return [*(term.tensor for term in (y, gamma, beta, mean, variance)), *updated][: len(call.op.outputs)]


@rule("BatchNormGrad", reads="is_training epsilon", fixed=_CHANNELS_FIRST)
def _batch_norm_grad(call: Call) -> list[Tensor]:
    (dy, x, gamma, mean, variance), axes = _operands(call, 2, 5)
    scale, count = _inverse_deviation(call, variance), math.prod(x.tensor.shape[axis] for axis in axes)
    dgamma, dbeta = (dy * (x - mean)).sum(axes) * scale, dy.sum(axes)
    slope = dy - dbeta / count - (x - mean) * (dgamma * scale / count) if call.flag("is_training") else dy
    return [(slope * (gamma * scale)).tensor, dgamma.tensor, dbeta.tensor]
