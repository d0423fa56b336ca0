"""Things that programs do and that fusion must not change. Prints, as JSON, what each gives or raises."""

import json
import sys

import mindspore as ms
import numpy as np
from mindspore import nn, ops

NAN, INF = np.nan, np.inf


class Call(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, *inputs):
        return self.function(*inputs)


def floats(values):
    return ms.Tensor(np.array(values, np.float32))


def weights(count):
    return [ms.Parameter(np.ones(2, np.float32), f"w{number}") for number in range(count)]


def optimizers_with_a_schedule():
    for kind in (nn.Adam, nn.LazyAdam, nn.AdamWeightDecay):
        for rate in ([0.1, 0.05], nn.CosineDecayLR(0.01, 0.1, 4)):
            optimizer = kind(weights(2), rate)
            optimizer((floats([1, 1]), floats([1, 1])))
            yield from optimizer.get_parameters()


class Ensemble(nn.Cell):
    def __init__(self):
        super().__init__()
        self.adam = ops.Adam()
        self.w, self.m, self.v = (ms.Parameter(np.ones((2, 2), np.float32), name) for name in "wmv")

    def update(self, w, m, v, power, rate, slope):
        return self.adam(w, m, v, power, power, rate, 0.9, 0.99, 1e-8, slope)[0]

    def construct(self, powers, rates, slopes):
        return ms.vmap(self.update)(self.w, self.m, self.v, powers, rates, slopes * 2)


def _segments(x, ids):
    return ops.unsorted_segment_sum(x, ids, 3)


def _batched(x, ids):
    return ms.vmap(ops.masked_fill)(x * 2, ids > 0, x[:, 0] + 10) + 1, ms.vmap(_segments)(x * 2, ids) + 1


def ops_under_vmap():
    yield from Call(_batched)(
        floats(np.arange(9).reshape(3, 3)), ms.Tensor([[0, 2, 2], [1, 1, 0], [2, 1, 2]], ms.int32)
    )
    ensemble = Ensemble()
    ensemble(floats([0.9, 0.5]), floats([0.1, 0.3]), floats([[1, 2], [3, 4]]))
    yield ensemble.w


_table, _loss = nn.Embedding(5, 2, embedding_table="ones"), nn.CrossEntropyLoss()


def _embedded(x, i):
    return _table(i) * 2 + 1


def _labelled(x, i):
    return _loss(x[:2] * 2, i)


def _indexed(x, i):
    return (x * 2)[i] + 1


def _by_coordinates(x, i):
    return ops.gather_nd(x * 2, i[:, None]) + 1


def _by_segment(x, i):
    return ops.unsorted_segment_sum(x[:2] * 2, i, 5) + 1


def indices_out_of_range():
    for function in (_embedded, _labelled, _indexed, _by_coordinates, _by_segment):
        for index in (-1, 5):
            try:
                yield Call(function)(ops.ones((5, 5)), ms.Tensor([1, index], ms.int32))
            except Exception as error:
                yield type(error).__name__


def a_step_that_raises_updates_nothing():
    net = nn.SequentialCell(nn.Embedding(5, 2, embedding_table="ones"), nn.Dense(2, 1, "ones", "ones"))
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params(), 0.1))
    try:
        step(ms.Tensor([1, 5], ms.int32), floats([[0], [0]]))
    except RuntimeError as error:
        yield "Gather" in str(error)
    yield from net.get_parameters()


_pool, _norm = nn.MaxPool2d(2, 2), nn.LayerNorm((250,), epsilon=1e-5)
_first_row = ops.StridedSlice(begin_mask=1, shrink_axis_mask=1)


def _pooled(x):
    return _pool(x * 2) + 1


def _normed(x):
    return _norm(x * 1.5) + 1


def _sliced(x):
    return _first_row(x * 2, (2, 1), (3, 3), (1, 1)) + 1


def _signs(x):
    return ops.atan2(ops.cat((x, x)), x[:1] - 1), ops.atan2(ops.amax(x * 2), x[0] - 1)


def _tie(x):
    return ops.maximum(x * 2, x + x) + ops.log(ops.Softplus()(x * 8))


def edge_values():
    windows = floats([[NAN] * 4, [NAN, 1, 2, 3], [1, 2, 3, NAN], [5, NAN, 3, 2], [-INF] * 4]).reshape(1, 5, 2, 2)
    yield from (Call(_pooled)(windows), ms.grad(Call(_pooled))(windows))
    yield Call(_normed)(floats(np.repeat([[0.1], [98765.4], [2.2e7], [3.3e7]], 250, 1)))
    yield from ms.value_and_grad(Call(_sliced))(floats(np.arange(12).reshape(4, 3)))
    yield from Call(_signs)(floats([-0.0, 0.0]))
    yield from ms.value_and_grad(Call(_tie))(floats([1, -3]))


class Writes(nn.Cell):
    def __init__(self):
        super().__init__()
        self.r, self.join, self.norm = ms.Parameter(floats([1, 2, 3]), "r"), ops.Concat(), nn.BatchNorm1d(3).set_train()
        self.sums = ms.Parameter(floats([[1, 2], [3, 4]]), "sums")

    def reset(self, x):
        ops.assign_add(self.sums, x * 2 + 1)
        total = self.sums * 2
        ops.assign(self.sums, ops.zeros_like(self.sums))
        return total

    def through_a_write(self, x):
        return ops.assign_add(self.r, x * 2) * x * (2 if isinstance(self.join, ops.Concat) else 5)

    def norm_in_a_loop(self, x, n):
        while n > 0:
            x, n = self.norm(x) + 10, n - 1
        return x

    def slices_after_a_branch(self, x, n):
        ops.assign_add(self.r, x)
        y = x * 3 if n < 1 else x * 2
        ops.assign_sub(self.r, y - self.join((self.r[1:], self.r[:1])))
        return y + 1


def _weighted(weights, logits, labels):
    return ops.cross_entropy(logits, labels, weights)


def a_label_from_the_end():
    yield ms.grad(Call(_weighted))(floats([1, 2, 3]), floats([[1, 2, 4], [3, 2, 0]]), ms.Tensor([1, -1], ms.int32))


def writes_and_control_flow():
    net, x = Writes(), floats([100, 200, 300])
    yield from (Call(net.reset)(floats([[1, 2], [3, 4]])), net.sums)
    yield ms.grad(Call(net.through_a_write))(x)
    ms.grad(Call(net.norm_in_a_loop))(floats(np.arange(12).reshape(4, 3)), ms.Tensor(3))
    yield net.norm.moving_mean
    Call(net.slices_after_a_branch)(x, ms.Tensor(2))
    yield net.r


def _joined(x):
    return ops.tanh(ops.cat((x, x * 2), 1)).sum()


def a_third_derivative():
    yield Call(ms.grad(ms.grad(ms.grad(_joined))))(floats([[0.5], [0.25]]))


ALL = (
    optimizers_with_a_schedule,
    ops_under_vmap,
    indices_out_of_range,
    a_step_that_raises_updates_nothing,
    edge_values,
    a_label_from_the_end,
    writes_and_control_flow,
    a_third_derivative,
)

if __name__ == "__main__":
    ms.set_context(mode=ms.GRAPH_MODE)
    for function in (one for one in ALL if one.__name__ in sys.argv or len(sys.argv) == 1):
        found = [x.asnumpy().ravel().tolist() if isinstance(x, ms.Tensor) else [x] for x in function()]
        print(json.dumps({function.__name__: [number for some in found for number in some]}), flush=True)
