"""The ops that only whole graphs bring, with their results by NumPy formulas and central differences.

The sweep compares them with MindSpore.
"""

import numpy as np

from tests.description.cases import Case, floats, gradient, number, sigmoid
from tests.support.single_ops import single

X, Y, DY, POSITIVE = floats(4, 6), floats(4, 6), floats(4, 6), floats(4, 6, low=0.1)


def case(op, *expected):
    return Case(op, [x.astype(np.float32) if x.dtype.kind == "f" else x for x in map(np.asarray, expected)], False)


def slopes(function, operands, dy):
    """For each operand."""
    wide = [x.astype(float) for x in operands]
    return [gradient(lambda x, n=n: function(*wide[:n], x, *wide[n + 1 :]), wide[n], dy) for n in range(len(wide))]


def _small_ops():
    yield case(single("Unstack", X, axis=1), *X.T)
    yield case(single("ReverseV2", X, (0, -1)), X[::-1, ::-1])
    yield case(single("ClampScalar", X, min=-1, max=0.5), X.clip(-1, 0.5))
    yield case(single("EluGrad", DY, np.where(X > 0, X, np.expm1(X))), DY * np.exp(np.minimum(X, 0)))
    shapes = [((2, 3, 4), (4, 5)), ((4,), (2, 4, 5)), ((2, 3, 4), (4,)), ((2, 1, 3, 4), (5, 4, 2))]
    for left, right in ((floats(*one), floats(*other)) for one, other in shapes):
        yield case(single("MatMulExt", left, right), left @ right)

    yield case(single("Dense", cube := floats(2, 3, 6), X, Y[:, 0]), cube @ X.T + Y[:, 0])
    yield case(single("Tril", X, diagonal=1), np.tril(X, 1))
    yield case(single("Triu", X, diagonal=-2), np.triu(X, -2))
    yield case(single("PadV3", X, (1, -2, -1, 3), 2.5), np.pad(X[1:, :-2], ((0, 3), (1, 0)), constant_values=2.5))

    def softmax(x):
        return np.exp(x) / np.exp(x).sum(0)

    yield case(single("SoftmaxBackward", DY, softmax(X), axis=0), gradient(softmax, X.astype(float), DY))
    labels = sigmoid(Y)
    for reduction, reduce in enumerate((np.sum, np.mean, np.asarray)):

        def loss(x, reduce=reduce):
            return reduce(-labels * np.log(sigmoid(x)) - (1 - labels) * np.log(sigmoid(-x)))

        dy, logits = DY if reduction == 2 else number([1.5]), X.astype(float)
        yield case(single("BCEWithLogitsLoss", X, labels, reduction=reduction), loss(logits))
        backward = single("BinaryCrossEntropyWithLogitsBackward", dy, X, labels, reduction=reduction)
        yield case(backward, gradient(loss, logits, dy))


def _ops_of_exported_models():
    yield case(single("Zeros"), np.zeros((2, 3)))
    yield case(single("Ones"), np.ones((2, 3)))
    yield case(single("Range", np.array([7]), np.array([-2])), np.arange(7, -2, -2))
    yield case(single("L2Normalize", X, axis=[1], epsilon=1e-4), X / np.linalg.norm(X, axis=1, keepdims=True))
    yield case(single("PReLU", X, Y[0]), np.where(X > 0, X, X * Y[0]))
    cube, pooling = floats(1, 2, 1, 4, 6), {"ksize": [1, 2, 2], "strides": [1, 2, 2], "pads": [0, 0, 0]}
    yield case(single("MaxPool3DWithArgmax", cube, **pooling), cube.reshape(1, 2, 1, 2, 2, 3, 2).max((4, 6)))
    hanging = (
        np.pad(cube, [(0, 0)] * 3 + [(0, 2), (0, 0)], constant_values=-np.inf).reshape(1, 2, 2, 3, 2, 3).max((3, 5))
    )
    yield case(single("MaxPoolWithArgmaxV2", cube[:, :, 0], kernel_size=3, strides=3, pads=0, ceil_mode=True), hanging)
    pooling = {
        "kernel_size": [1, 3, 3],
        "strides": [1, 3, 3],
        "pad_list": [0, 0, 1, 1, 0, 0],
        "count_include_pad": True,
    }
    padded = np.pad(cube, [(0, 0)] * 3 + [(1, 1), (0, 0)])
    yield case(single("AvgPool3D", cube, **pooling), padded.reshape(1, 2, 1, 2, 3, 2, 3).mean((4, 6)))
    yield case(single("AtanGrad", X, DY), gradient(np.arctan, X.astype(float), DY))
    yield case(single("ScatterNd", np.array([[1], [0], [1]]), Y[:3]), [Y[1], Y[0] + Y[2], Y[3] * 0])
    rows, updated = np.array([2, 0, 2]), np.stack((Y[1], X[1], Y[2], X[3]))  # the last update of a row stays
    yield case(single("TensorScatterUpdate", X, rows[:, None], Y[:3]), updated)
    yield case(single("ScatterNdUpdate", X, rows[:, None], Y[:3], written=(0,)), updated, updated)
    yield case(single("ScatterUpdate", X, rows, Y[:3], written=(0,)), updated, updated)
    classes, chances = np.array([5, 0, 2, 2]), np.exp(X) / np.exp(X).sum(1, keepdims=True)
    yield case(single("SparseSoftmaxCrossEntropyWithLogits", X, classes), [-np.log(chances[range(4), classes]).mean()])
    yield case(
        single("SparseSoftmaxCrossEntropyWithLogits", X, classes, is_grad=True), (chances - np.eye(6)[classes]) / 4
    )
    spilled = (
        chances - np.eye(6)[[5, 0, 2, 2]] + np.outer([1, 0, 0, 0], np.eye(6)[5]) - np.outer([0, 1, 0, 0], np.eye(6)[0])
    ) / 4
    yield case(single("SparseSoftmaxCrossEntropyWithLogits", X, np.array([6, 0, 2, 2]), is_grad=True), spilled)
    columns = np.array([[5], [0], [2], [2]])
    yield case(single("InplaceScatterSrc", X, 1, columns, Y[:, :1]), np.where(np.arange(6) == columns, Y[:, :1], X))


def _batch_norms():
    x, dy, (gamma, beta, mean, variance) = floats(3, 2, 4), floats(3, 2, 4), floats(4, 2, low=0.5)
    for is_training in (False, True):

        def statistics(x, is_training=is_training):
            return (x.mean((0, 2)), x.var((0, 2))) if is_training else (mean, variance)

        def normed(x, gamma, beta, statistics=statistics):
            centre, spread = (one[:, None] for one in statistics(x))
            return (x - centre) / np.sqrt(spread + 0.1) * gamma[:, None] + beta[:, None]

        attrs, written = {"is_training": is_training, "epsilon": 0.1}, (3, 4) * is_training
        running = [0.75 * mean + 0.25 * x.mean((0, 2)), 0.75 * variance + 0.25 * x.var((0, 2), ddof=1)] * is_training
        forward = single("BatchNorm", x, gamma, beta, mean, variance, written=written, momentum=0.25, **attrs)
        yield case(forward, normed(x, gamma, beta), gamma, beta, *statistics(x), *running)
        backward = single("BatchNormGrad", dy, x, gamma, *statistics(x), **attrs)
        yield case(backward, *slopes(normed, (x, gamma, beta), dy))


def _group_norms():
    x, dy, (gamma, beta) = floats(2, 4, 3), floats(2, 4, 3), floats(2, 4)

    def normed(x, gamma, beta):
        groups = x.reshape(2, 2, 6)
        normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 0.1)
        return normal.reshape(x.shape) * gamma[:, None] + beta[:, None]

    mean, scale = x.reshape(2, 2, 6).mean(2), (x.reshape(2, 2, 6).var(2) + 0.1) ** -0.5
    yield case(single("GroupNorm", x, gamma, beta, num_groups=2, eps=0.1), normed(x, gamma, beta), mean, scale)
    yield case(single("GroupNormGrad", dy, x, mean, scale, gamma, num_groups=2), *slopes(normed, (x, gamma, beta), dy))


def _optimizers():
    rate, momentum, velocity = number(0.5), number(0.9), 0.9 * Y + DY
    step = single("ApplyMomentum", X, Y, rate, DY, momentum, written=(0, 1), use_nesterov=True)  # which is not heeded
    yield case(step, *[X - 0.5 * velocity] * 2, velocity)
    is_first, decayed = (POSITIVE > 2).astype(np.float32), DY + 0.1 * X
    velocity = np.where(is_first, decayed, 0.9 * Y + 0.75 * decayed)
    attrs = {"weight_decay": 0.1, "dampening": 0.25, "written": (0, 3, 5)}
    yield case(single("SGD", X, DY, rate, Y, momentum, is_first, **attrs), *[X - 0.5 * velocity] * 2, velocity, 0 * X)
    yield case(single("SGD", X, DY, rate, Y, number(0), is_first, **attrs), *[X - 0.5 * decayed] * 2, Y, is_first)
    squares = POSITIVE + DY**2
    for name, attrs, spread in (
        ("ApplyAdagrad", {}, squares**0.5),
        ("ApplyAdagradV2", {"epsilon": 1}, squares**0.5 + 1),
    ):
        yield case(single(name, X, POSITIVE, rate, DY, written=(0, 1), **attrs), *[X - 0.5 * DY / spread, squares] * 2)
    mean = 0.9 * POSITIVE + 0.1 * DY**2
    move = np.sqrt((Y**2 + 0.5) / (mean + 0.5)) * DY
    step = single("ApplyAdadelta", X, POSITIVE, Y**2, rate, momentum, number(0.5), DY, written=(0, 1, 2))
    yield case(step, *[X - 0.5 * move, mean, 0.9 * Y**2 + 0.1 * move**2] * 2)
    m, v, scalars = 0.9 * Y + 0.1 * DY, np.maximum(0.8 * POSITIVE, abs(DY)), map(number, (0.75, 0.5, 0.9, 0.8, 0.1))
    yield case(
        single("ApplyAdaMax", X, Y, POSITIVE, *scalars, DY, written=(0, 1, 2)), *[X - 2 * m / (v + 0.1), m, v] * 2
    )
    m, v, scalars = 0.9 * Y + 0.1 * DY, 0.8 * POSITIVE + 0.2 * DY**2, map(number, (0.5, 0.75, 0.5, 0.9, 0.8, 0.1))
    step, most = (
        single("ApplyAdamWithAmsgradV2", X, Y, POSITIVE, Y**2, *scalars, DY, written=(0, 1, 2, 3)),
        np.maximum(v, Y**2),
    )
    yield case(step, *[X - 0.5 * m / (most**0.5 + 0.1), m, v, most] * 2)
    linear = Y + DY - (squares**0.5 - POSITIVE**0.5) / 0.5 * X
    weight = np.where(abs(linear) > 2, 2 - linear, 0) / (squares**0.5 / 0.5 + 0.2)
    step = single("ApplyFtrl", X, POSITIVE, Y, DY, rate, number(2), number(0.1), -0.5, written=(0, 1, 2))
    yield case(step, weight, weight, squares, linear)


def _dropout():
    x, state, draws = floats(3, 5, 7), 123456789, []
    for _ in range(x.size):
        draws.append(state := state * 16807 % (2**31 - 1))
    mask, later = (np.reshape(draws, x.shape) / 2**31 < 0.75).astype(float), np.array([state])
    dropout = single("DropoutWithState", x, np.array([123456789]), written=(1,), keep_prob=0.75)
    yield case(dropout, x * mask / 0.75, mask, later, later)


def _resizings():
    x, dy = floats(1, 2, 3, 4), floats(1, 2, 6, 8)

    def nearest(x):
        return x.repeat(2, 2).repeat(2, 3)

    def linear(x):
        for axis in (2, 3):
            known, wanted = np.arange(x.shape[axis]), np.arange(2 * x.shape[axis]) / 2 - 0.25
            x = np.apply_along_axis(lambda row, wanted=wanted, known=known: np.interp(wanted, known, row), axis, x)
        return x

    kinds = {
        "ResizeBilinearV2 ResizeBilinearGrad": linear,
        "ResizeNearestNeighborV2 ResizeNearestNeighborV2Grad": nearest,
    }
    for names, resize in kinds.items():
        forward, backward = names.split()
        yield case(single(forward, x, half_pixel_centers=True), resize(x))
        yield case(single(backward, dy, half_pixel_centers=True), gradient(resize, x.astype(float), dy))


def _lstms():
    operands = [floats(*shape, low=-1, high=1) for shape in ((3, 2, 5), (1, 2, 2), (1, 2, 2), (64, 1, 1))]
    given = floats(3, 2, 2), floats(1, 2, 2), floats(1, 2, 2)

    def run(x, hidden, cell, weights):
        from_input, from_hidden, bias = np.split(weights.ravel(), [40, 56])
        outputs = []
        for row in x:
            sums = row @ from_input.reshape(8, 5).T + hidden @ from_hidden.reshape(8, 2).T + bias
            i, f, g, o = np.split(sums, 4, -1)
            cell = sigmoid(f) * cell + sigmoid(i) * np.tanh(g)
            outputs.append(hidden := sigmoid(o) * np.tanh(cell))
        return np.concatenate(outputs), hidden, cell

    expected = slopes(lambda *given: np.concatenate(run(*given)), operands, np.concatenate(given))
    yield case(single("LSTM", *operands, has_bias=True), *run(*operands), [0.0], [0.0])
    yield case(single("LSTMGrad", *operands, *given, has_bias=True), *expected)


GRAPH_CASES = [
    *_small_ops(),
    *_ops_of_exported_models(),
    *_batch_norms(),
    *_group_norms(),
    *_optimizers(),
    *_dropout(),
    *_resizings(),
    *_lstms(),
]
