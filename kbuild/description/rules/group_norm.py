"""Group normalisation and its gradient. The channels are the second axis."""

import math

from kbuild.description.dtypes import FLOAT32
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import Shape, Tensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.formula import Term
from kbuild.description.rules.means import precise_mean
from kbuild.description.sizes import UnknownSizeError, is_known

_OF_GROUP, _OF_CHANNEL = (2, 3), (0, 3)


def _shapes(call: Call) -> tuple[Shape, Shape, Shape]:
    """Of an image as [batch, group, channel, pixel], and of what there is one of for each group and each channel."""
    x, groups = call.tensor(0), call.integer("num_groups")
    if not is_known(*x.shape[1:]):
        raise UnknownSizeError
    if len(x.shape) < 2 or groups < 1 or x.shape[1] % groups:
        raise InvalidOpError(f"cannot cut the channels of {list(x.shape)} into {groups} groups")
    batch, channels = x.shape[0], x.shape[1] // groups
    return (batch, groups, channels, math.prod(x.shape[2:])), (batch, groups, 1, 1), (1, groups, channels, 1)


def _operands(call: Call, *shapes: Shape) -> list[Term]:
    tensors = call.tensors(len(shapes))
    if any(x.dtype != FLOAT32 for x in tensors):
        raise UnsupportedOpError("is defined only on float32")
    return [Term(call.b, call.b.reshape(x, shape)) for x, shape in zip(tensors, shapes)]


def _results(call: Call, *terms: Term) -> list[Tensor]:
    return [call.b.reshape(term.tensor, output.shape) for term, output in zip(terms, call.op.outputs)]


@rule("GroupNorm", reads="num_groups eps")
def _group_norm(call: Call) -> list[Tensor]:
    image, _, channels = _shapes(call)
    x, gamma, beta = _operands(call, image, channels, channels)
    mean = Term(call.b, precise_mean(call.b, x.tensor, _OF_GROUP))
    scale = 1 / (((x - mean) * (x - mean)).mean(_OF_GROUP) + call.number("eps")).apply("Sqrt")
    return _results(call, (x - mean) * scale * gamma + beta, mean, scale)


@rule("GroupNormGrad", reads="num_groups", fixed={"wants_dx": True, "wants_dgamma": True, "wants_dbeta": True})
def _group_norm_grad(call: Call) -> list[Tensor]:
    image, groups, channels = _shapes(call)
    dy, x, mean, scale, gamma = _operands(call, image, image, groups, groups, channels)
    normal, slope = (x - mean) * scale, dy * gamma
    dx = scale * (slope - slope.mean(_OF_GROUP) - normal * (slope * normal).mean(_OF_GROUP))
    return _results(call, dx, (dy * normal).sum(_OF_CHANNEL), dy.sum(_OF_CHANNEL))
