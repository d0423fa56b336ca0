"""Layers and losses that reduce along some axes, with their gradients."""

from kbuild.description.builder import normal_axis, with_extent
from kbuild.description.dtypes import INT64
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import Shape, Tensor
from kbuild.description.rules.activations import sigmoid, softplus
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.formula import Term, formula, lowest, scalar, term
from kbuild.description.rules.indexing import require_indices
from kbuild.description.rules.means import precise_mean
from kbuild.description.rules.windows import NHWC
from kbuild.description.sizes import UnknownSizeError, is_known

_LAYER_NORM_GRAD_EPSILON = 1e-12  # whatever the forward op used
_MEAN, _NONE = 1, 2  # as MindSpore numbers the ways to reduce a loss; 0 is the sum


def _shifted(x: Term, axes: list[int]) -> Term:
    """Less the greatest. A NaN is passed over here, which is quicker; it still reaches the sum."""
    return x - x.apply("Maximum", lowest(x.tensor.dtype)).reduce("ReduceMax", axes)


def _log_softmax(x: Term, axes: list[int]) -> Term:
    shifted = _shifted(x, axes)
    return shifted - shifted.apply("Exp").sum(axes).apply("Log")


@formula("Softmax", parameters=1, reads="axis")
def _softmax(call: Call, x: Term) -> Term:
    axes = call.integers("axis", 1, -1)
    powers = _shifted(x, axes).apply("Exp")
    total = powers.sum(axes)
    if axes in ([-1], [x.rank - 1]):  # there MindSpore gives 0 for a row that is masked all through
        total = (total < 1).choose(1, total)
    return powers * (1 / total)


@formula("SoftmaxGradExt", reads="axis", ignores="keep_dims")
def _softmax_grad(call: Call, dy: Term, y: Term, scale: Term) -> Term:
    return (dy - (dy * y).sum(call.integers("axis"))) * y * scale


@formula("SoftmaxBackward", reads="axis")
def _softmax_backward(call: Call, dy: Term, y: Term) -> Term:
    return y * (dy - (dy * y).sum(call.integers("axis")))


@formula("LogSoftmax", parameters=1, reads="axis")
def _log_softmax_along_axis(call: Call, x: Term) -> Term:
    return _log_softmax(x, call.integers("axis", 1, -1))


@formula("LogSoftmaxGrad", parameters=1, reads="axis")
def _log_softmax_grad(call: Call, y: Term, dy: Term) -> Term:
    return dy - y.apply("Exp") * dy.sum(call.integers("axis", 2, -1))


@formula("SoftmaxCrossEntropyWithLogits", signature=". .")
def _softmax_loss(call: Call, logits: Term, labels: Term) -> tuple[Term, Term]:
    logarithms = _log_softmax(logits, [-1])
    return -(labels * logarithms).sum([-1]), logarithms.apply("Exp") - labels


@rule("SparseSoftmaxCrossEntropyWithLogits", reads="is_grad sens", signature=". .")
def _mean_loss_of_classes(call: Call) -> Tensor:
    """Or with `is_grad`, its gradient. To the CPU's op, a label that is one too high names the next row's first."""
    b, (logits, labels) = call.b, call.tensors(2)
    if len(logits.shape) != 2 or len(labels.shape) != 1 or call.number("sens", default=1) != 1:
        raise UnsupportedOpError("is defined only for a matrix of scores and a label for each row")
    require_indices(call, labels, logits.shape[1] + 1, 0)
    (rows, classes), labels = logits.shape, b.cast(b.reshape(labels, (labels.size, 1)), INT64)
    earlier = b.gather(labels, b.apply("Sub", b.iota((rows,), 0, INT64), 1), 0)  # 0 for the first row
    columns, logarithms = Term(b, b.iota(logits.shape, 1, INT64)), _log_softmax(term(call, logits), [1])
    is_named, is_spilled = (columns.apply("Equal", x) for x in (Term(b, labels), Term(b, earlier) - classes))
    if not call.flag("is_grad"):
        return (-(is_named.choose(logarithms, 0) + is_spilled.choose(logarithms, 0)).sum([1]).mean([0])).tensor
    slopes = logarithms.apply("Exp")
    for is_taken in (is_named, is_spilled):
        slopes = is_taken.choose(slopes - 1, slopes)
    return (slopes / term(call, b.constant([rows], INT64))).tensor


@formula("SigmoidCrossEntropyWithLogits", signature=". .")
def _sigmoid_loss(call: Call, logits: Term, labels: Term) -> Term:
    return logits.apply("Maximum", 0) - logits * labels + softplus(-logits.apply("Abs"))


@formula("SigmoidCrossEntropyWithLogitsGrad", signature=". . .")
def _sigmoid_loss_grad(call: Call, logits: Term, labels: Term, dy: Term) -> Term:
    return (sigmoid(logits) - labels) * dy


def _reduced_loss(call: Call, losses: Term) -> Term:
    reduction = call.integer("reduction")
    return losses if reduction == _NONE else (losses.mean if reduction == _MEAN else losses.sum)(range(losses.rank))


def _loss_weights(call: Call, first: int) -> list[Term | None]:
    """Of each element, and of the positive class. None where there is none, or it is 1."""
    given = [call.tensor(position) for position in range(first, len(call.op.inputs))]
    return [*(None if x.value == (1,) else term(call, x) for x in given), None, None][:2]


@formula("BCEWithLogitsLoss", parameters=2, reads="reduction")
def _binary_loss(call: Call, logits: Term, labels: Term) -> Term:
    (weights, positive), surprise = _loss_weights(call, 2), softplus(-logits)
    losses = (1 - labels) * logits + (((positive - 1) * labels + 1) * surprise if positive else surprise)
    return _reduced_loss(call, losses * weights if weights else losses)


@formula("BinaryCrossEntropyWithLogitsBackward", parameters=2, reads="reduction")
def _binary_loss_grad(call: Call, dy: Term, logits: Term, labels: Term) -> Term:
    (weights, positive), chances = _loss_weights(call, 3), sigmoid(logits)
    slopes = ((positive * labels + 1 - labels) * chances - positive * labels if positive else chances - labels) * dy
    slopes = slopes * weights if weights else slopes
    return slopes / logits.tensor.size if call.integer("reduction") == _MEAN else slopes


def _axes_from(call: Call, name: str, position: int, x: Term) -> range:
    return range(normal_axis(call.integer(name, position, 1), x.rank), x.rank)


@formula("LayerNorm", parameters=3, reads="begin_norm_axis epsilon", ignores="begin_params_axis")
def _layer_norm(call: Call, x: Term, gamma: Term, beta: Term) -> tuple[Term, Term, Term]:
    axes = _axes_from(call, "begin_norm_axis", 3, x)
    mean = x.mean(axes) if call.is_for_gpu else Term(call.b, precise_mean(call.b, x.tensor, tuple(axes)))
    centred = x - mean
    variance = (centred * centred).mean(axes)
    scale = 1 / (variance + scalar(call, "epsilon", 5, 1e-7)).apply("Sqrt")
    return centred * scale * gamma + beta, mean, variance


@formula("LayerNormGrad", parameters=2, reads="begin_norm_axis begin_params_axis epsilon")
def _layer_norm_grad(call: Call, x: Term, dy: Term, variance: Term, mean: Term, gamma: Term) -> tuple[Term, ...]:
    axes, batch = _axes_from(call, "begin_norm_axis", 5, x), range(_axes_from(call, "begin_params_axis", 6, x).start)
    scale = 1 / (variance + call.number("epsilon", default=_LAYER_NORM_GRAD_EPSILON)).apply("Sqrt")
    normal, slope = (x - mean) * scale, dy * gamma
    dx = scale * (slope - slope.mean(axes) - normal * (slope * normal).mean(axes))
    return dx, (dy * normal).sum(batch), dy.sum(batch)


def _channel_axis(call: Call, x: Term) -> int:
    layout = call.attribute("data_format", call.attribute("format"))
    return normal_axis(-1 if layout in NHWC or call.op.inputs[0].format in NHWC else 1, x.rank)


@formula("BiasAdd", integers=True, reads="data_format format")
def _add_bias(call: Call, x: Term, bias: Term) -> Term:
    shape = with_extent((1,) * x.rank, _channel_axis(call, x), bias.tensor.size)
    return x + Term(call.b, call.b.reshape(bias.tensor, shape))


@formula("BiasAddGrad", integers=True, reads="data_format format")
def _bias_grad(call: Call, dy: Term) -> Term:
    return dy.sum(set(range(dy.rank)) - {_channel_axis(call, dy)})


def _summed_to(x: Term, shape: Shape) -> Term:
    """Undoes a broadcast from `shape`."""
    extents = (1,) * (x.rank - len(shape)) + shape
    axes = [axis for axis, extent in enumerate(extents) if extent != x.tensor.shape[axis]]
    if not is_known(*(extents[axis] for axis in axes)):  # only the call would tell whether it was broadcast
        raise UnknownSizeError
    return x.sum(axes)


@formula("MaximumGrad", "MinimumGrad", integers=True, parameters=2, ignores="grad_x grad_y")
def _extreme_grad(call: Call, x: Term, y: Term, dz: Term) -> tuple[Term, Term]:
    """Equal operands share the gradient."""
    wins, tied, half = x > y if call.op.name == "MaximumGrad" else x < y, x.apply("Equal", y), dz / 2
    dx, dy = tied.choose(half, wins.choose(dz, 0)), tied.choose(half, wins.choose(0, dz))
    return _summed_to(dx, x.tensor.shape), _summed_to(dy, y.tensor.shape)


@rule("EqualCount")
def _count_equal(call: Call) -> Tensor:
    b, (x, y) = call.b, call.tensors(2)
    if not b.can_match(x.shape, y.shape):
        raise InvalidOpError(f"{list(x.shape)} and {list(y.shape)} are not one shape")
    return b.reduce("ReduceSum", b.cast(b.apply("Equal", x, y), INT64), range(len(x.shape)))


@formula("SquareSumAll")
def _sums_of_squares(call: Call, x: Term, y: Term) -> tuple[Term, Term]:
    return (x * x).sum(range(x.rank)), (y * y).sum(range(y.rank))


@formula("ClipByNorm", reads="axis")
def _clip_by_norm(call: Call, x: Term, limit: Term) -> Term:
    norm = (x * x).sum(call.integers("axis", default=[]) or range(x.rank)).apply("Sqrt")
    return x * limit / norm.apply("Maximum", limit)


@formula("ClipByNormNoDivSum")
def _clipping_divisor(call: Call, squares: Term, threshold: Term, unused: Term, limit: Term) -> Term:
    return (squares > threshold).choose(squares.apply("Sqrt"), squares).apply("Maximum", limit)


@formula("L2Normalize", reads="axis epsilon")
def _unit_length(call: Call, x: Term) -> Term:
    return x / (x * x).sum(call.integers("axis")[:1]).apply("Maximum", call.number("epsilon")).apply("Sqrt")


@formula("PReLU")
def _leaky_by_channel(call: Call, x: Term, slopes: Term) -> Term:
    shape = (slopes.tensor.size, *(1,) * (x.rank - 2))
    return (x < 0).choose(x * Term(call.b, call.b.reshape(slopes.tensor, shape)), x)
