"""Things that a plan must get right beside the arithmetic. Prints, as JSON, what each gives."""

import gc
import json
import sys
import threading
import weakref

import mindspore as ms
import numpy as np
from mindspore import nn, ops


def floats(values):
    return ms.Tensor(np.array(values, np.float32))


class Counter(nn.Cell):
    def __init__(self):
        super().__init__()
        self.total, self.shift = ms.Parameter(floats([1, 2]), "total"), floats([10, 20])

    def construct(self, x):
        ops.assign_add(self.total, x * 2)
        return self.total + self.shift


def parameters_that_move():
    net = Counter()
    yield net(floats([1, 1]))
    net.total.set_data(floats([5, 6]))
    yield net(floats([1, 1]))
    ms.load_param_into_net(net, {"total": ms.Parameter(floats([7, 8]), "total")})
    yield from (net(floats([1, 1])), net.total * 1)


def a_constant_that_changes():
    net = Counter()
    yield net(floats([1, 1]))
    net.shift[0] = 100.0
    yield from (net(floats([1, 1])), net(floats([1, 1])))


@ms.jit
def _doubled_into(target, x):
    ops.assign(target, x * 2 + 1)
    return ops.exp(x * 0.1) + target


def views_and_one_tensor_twice():
    whole, target = floats(np.arange(12).reshape(3, 2, 2)) + 0, ms.Parameter(floats([[1, 2], [3, 4]]), "target")
    for x in (whole[1], whole[2].T, whole[:2, 0], whole[0], target):
        yield from (_doubled_into(target, x), target * 1)


def a_view_of_what_is_written():
    class Overwriting(Counter):
        def construct(self, x):
            ops.assign(self.total, ops.cat((x, x)) * 2 + 1)
            return x * self.total

    net = Overwriting()
    yield from (net(floats([3])), net(net.total[1:]))


def updates_in_other_types():
    """MindSpore has no kernel for some, and runs them on copies."""
    for kind, dtype in ((nn.Momentum, ms.float16), (nn.Momentum, ms.float64), (nn.SGD, ms.float16)):
        net = nn.Dense(2, 1, "ones", "zeros", dtype=dtype)
        step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), kind(net.trainable_params(), 0.125, 0.5))
        step(floats([[1, 2]]).astype(dtype), floats([[1]]).astype(dtype))
        yield net.weight

    class Scattering(nn.Cell):
        def __init__(self, dtype):
            super().__init__()
            self.table = ms.Parameter(ms.Tensor([[1], [2], [3]], dtype), "table")

        def construct(self, x, row):
            ops.scatter_update(self.table, row, x)
            ops.ScatterNdUpdate()(self.table, row.reshape(1, 1) + 1, x)
            return row * 2

    for dtype in (ms.float16, ms.float64, ms.int64, ms.int8, ms.uint8):
        (net := Scattering(dtype))(ms.Tensor([[7]], dtype), ms.Tensor([1], ms.int32))
        yield net.table


@ms.jit
def _sparse(x):
    return ms.COOTensor(ms.Tensor([[0, 1], [1, 2]], ms.int32), x * 2 + 1, (3, 4))


@ms.jit
def _with_a_float(x):
    return x * 2 + 1, 0.1


def results_that_are_not_plain_tensors():
    yield from (_sparse(floats([1, 2])).values, repr(_with_a_float(floats([1]))[1]))


_bias = ms.Parameter(floats([1, 2]), "bias")


@ms.jit
def _many_results(x, pair):
    y = x * 2 + pair[0] - pair[1]
    return y, [y, 3, (x, True, 0.5)], _bias, floats([4, 5])


def results_that_are_kept_and_changed():
    first = _many_results(x := floats([1, 2]), ms.mutable((x, x * 3)))
    second = _many_results(x * 5, ms.mutable((x, x)))
    first[0][0] = first[1][2][0][0] = first[2][0] = 99.0
    for y, listed, bias, constant in (first, second):
        yield from (y, listed[0], listed[2][0], bias, constant, repr([type(listed), listed[1], listed[2][1:]]))
    yield from (x, _bias)


_draw = ops.StandardNormal(seed=3, seed2=4)


class Mixed(nn.Cell):
    """Ops of MindSpore's, some of which write, with kbuild's between them."""

    def __init__(self):
        super().__init__()
        self.table, self.squares = (ms.Parameter(floats([[1, 2], [3, 4], [5, 6]]), name) for name in ("t", "s"))
        self.adagrad = ops.ApplyAdagrad()

    def construct(self, x, rows):
        before = self.table.sum(0) + _draw((2,))
        ops.scatter_add(self.table, rows, ops.sort(x * -2, 1)[0])
        self.adagrad(self.table, self.squares, x[0, 0] * 0.1, ops.tanh(self.table) * 0.5)
        return before * self.table * ops.cummax(self.squares * 2, 0)[0]


def ops_of_mindspores_between_kernels():
    net = Mixed()
    for _ in range(3):
        yield net(floats([[1, 2], [4, 3]]), ms.Tensor([2, 0], ms.int32))
    yield from net.get_parameters()


@ms.jit
def _long_loop(x, n):
    while n > 0:
        x, n = (x * 0.5 + 1 if n % 2 == 0 else x - 0.25), n - 1
    return x


def a_loop_deeper_than_pythons_stack():
    yield _long_loop(floats([1, 2]), ms.Tensor(1201))


@ms.jit
def _accumulating(total, x):
    total += x
    y = x * total
    y += total
    y *= 0.5
    return y


def sums_in_place():
    """From 2.10 on, these write into their left operands."""
    total = floats([1, 2])
    for _ in range(2):
        yield from (_accumulating(total, floats([3, 4])), total * 1)


def dropout_draws_the_same_numbers():
    ms.set_seed(7)
    net = nn.SequentialCell(nn.Dropout(p=0.3), nn.Dropout(p=0.5)).set_train()
    for shape in ((3, 5, 7), (3, 5, 7), (3, 5, 7), (101,), ()):
        yield net(floats(np.ones(shape)))


def calls_from_two_threads():
    net, x, found = nn.SequentialCell(nn.Tanh(), nn.Softmax()), floats([[1, 2, 3]]), []
    net(x)
    for _ in range(2):
        thread = threading.Thread(target=lambda: found.append(net(x)))
        thread.start()
        thread.join()
    yield from found


def a_deleted_cell_frees_its_parameters():
    net = Counter()
    net(floats([1, 1]))
    total = weakref.ref(net.total)
    del net
    gc.collect()
    yield str(total() is None)


def a_step_that_returns_none():
    class Silent(Counter):
        def construct(self, x):
            ops.assign_add(self.total, x * 2)

    net = Silent()
    yield from (str(net(floats([1, 1]))) for _ in range(2))
    yield net.total


ALL = (
    a_step_that_returns_none,
    updates_in_other_types,
    results_that_are_not_plain_tensors,
    a_view_of_what_is_written,
    parameters_that_move,
    a_constant_that_changes,
    views_and_one_tensor_twice,
    results_that_are_kept_and_changed,
    ops_of_mindspores_between_kernels,
    a_loop_deeper_than_pythons_stack,
    sums_in_place,
    dropout_draws_the_same_numbers,
    calls_from_two_threads,
    a_deleted_cell_frees_its_parameters,
)

if __name__ == "__main__":
    ms.set_context(mode=ms.GRAPH_MODE)
    for function in (one for one in ALL if one.__name__ in sys.argv or len(sys.argv) == 1):
        found = [x.asnumpy().ravel().tolist() if isinstance(x, ms.Tensor) else [x] for x in function()]
        print(json.dumps({function.__name__: [number for some in found for number in some]}), flush=True)
