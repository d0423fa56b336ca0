"""MindSpore programs for the tests. Each argument names one to run; each prints a line of JSON."""

import ctypes
import json
import math
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(4, 6)


class Small(nn.Cell):
    def construct(self, x):
        return ops.exp(x) * x + 1, (x * x).sum(1)


def small(x=X):
    elementwise, total = Small()(ms.Tensor(x))
    np.testing.assert_allclose(elementwise.asnumpy(), np.exp(x) * x + 1, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(total.asnumpy(), (x * x).sum(1), rtol=1e-5)


def batch_norm():
    """Its moving statistics after two calls in one graph, and a gradient of its gradient."""
    norm, x = (
        nn.BatchNorm2d(3, momentum=0.7).set_train(),
        ms.Tensor(np.sin(np.arange(72.0)).reshape(2, 3, 4, 3), ms.float32),
    )
    nn.SequentialCell(norm, nn.Tanh(), norm)(x).asnumpy()
    moved = [norm.moving_mean.asnumpy().copy(), norm.moving_variance.asnumpy().copy()]
    return np.concatenate([*moved, ms.grad(ms.grad(Cubed(norm)))(x).asnumpy().ravel()]).tolist()


class Indexed(nn.Cell):
    def __init__(self):
        super().__init__()
        self.norm, self.pools = nn.GroupNorm(2, 4), nn.CellList([nn.AdaptiveAvgPool2d(n) for n in (1, (2, 3), (5, 4))])

    def construct(self, x):
        total, image, y = 0, self.norm(ops.stack((x, x * x))), x + 1
        simple = y[1], y[-1], y[1:3], y[::2], y[:, 2], y[:, -1, 1:], y[..., :3], y[..., 1::2], y[1, 2, 3]
        for piece in simple + (y[2, 1:4, -5:-1:3], y[:, ::2, 1], y[:, None, -9:9], y[1:4:2, :, 4:5]):  # noqa: RUF005
            total = total * 1.25 + ops.sin(piece).sum()
        for pool in self.pools:
            total = total + ops.sin(pool(image * image)).sum()
        return total


def slices_norms_and_pools():
    net, x = Indexed(), ms.Tensor(np.sin(np.arange(120.0)).reshape(4, 5, 6), ms.float32)
    value, (slope, slopes) = ms.value_and_grad(net, 0, net.trainable_params())(x)
    return np.concatenate([y.asnumpy().ravel() for y in (value, slope, *slopes)]).tolist()


class Cubed(nn.Cell):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def construct(self, x):
        y = self.inner(x)
        return y * y * y


def late_nan():
    function = ms.jit(_logarithm)
    for shift in (*[3] * 30, 0, 0):
        function(ms.Tensor(X + np.float32(shift))).asnumpy()


def _gamma(x):
    return ops.acosh(ops.erfinv(x * 2) + 9)


def nan_of_an_unfused_op():
    function = ms.jit(_gamma)
    for scale in (0.1, 0.1, 0.1, 1):
        function(ms.Tensor(X * np.float32(scale))).asnumpy()


def noisy_training():
    """Dropout has no seed, Adam makes whole steps of the bias's gradient that is only rounding, and the step prints."""
    ms.set_context(mode=ms.PYNATIVE_MODE)
    net = nn.SequentialCell(nn.Dense(6, 40), nn.BatchNorm1d(40), nn.Tanh(), nn.Dropout(p=0.5), nn.Dense(40, 1))
    optimizer = nn.Adam(net.set_train().trainable_params(), 0.01, eps=1e-12)
    gradient = ms.grad(Cubed(net), None, optimizer.parameters)

    @ms.jit
    def step(x):
        print(optimizer.global_step[0])
        return optimizer(gradient(x))

    for _ in range(3):
        step(ms.Tensor(X))
    return int(optimizer.global_step)


def writes_into_the_cache_folder():
    small()
    with open(os.path.join(os.environ["MS_COMPILER_CACHE_PATH"], "notes"), "w") as file:
        file.write("mine")


def _logarithm(x):
    y = ops.log(x * 2 + 0.5)
    for _ in range(15):  # each passes the NaN on
        y = ops.tanh(y) * x
    return y


def only_jit():
    """Two unlike graphs, and a gradient of one from outside."""
    ms.set_context(mode=ms.PYNATIVE_MODE)
    function = ms.jit(_logarithm)
    for x in (X + 3, np.tile(X + 3, (500, 10))):
        for _ in range(4):
            function(ms.Tensor(x)).asnumpy()
    for _ in range(3):
        ms.grad(function)(ms.Tensor(X[:1] + 3)).asnumpy()


_loaded = ms.Parameter(np.ones(1, np.float32), "loaded")


@ms.jit
def _scaled_by_loaded(x):
    return x * _loaded + 1


def loaded_in_eager_mode():
    ms.set_context(mode=ms.PYNATIVE_MODE)
    x = ms.Tensor([2.0])
    before = float(_scaled_by_loaded(x))
    _loaded.set_data(ms.Tensor([5.0]))
    return [before, float(_scaled_by_loaded(x))]


def eager_with_jit():
    ms.set_context(mode=ms.PYNATIVE_MODE)
    ms.jit(_logarithm)(ms.Tensor(X)).asnumpy()
    x, started = ms.Tensor(np.tile(X, (200, 100))), time.monotonic()
    while time.monotonic() - started < 1.5:
        _logarithm(x).asnumpy()


class Wide(nn.Cell):
    def construct(self, a, b):
        scores = ops.tanh(ops.matmul(a, b))
        return ops.matmul(scores, scores.T).sum()


def short_of_memory():
    net, a, b = Wide(), ops.ones((64, 4)), ops.ones((4, 300_000))
    net(a, a.T).asnumpy()
    net.compile(a, b)
    b.asnumpy()
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (40 << 20), limits[1]))
    try:
        net(a, b).asnumpy()
    except RuntimeError as error:
        return str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def threads():
    from _kbuild.kbuild_runtime import State

    return State.in_dll(ctypes.CDLL(None), "kbuild_runtime_1").threads


def threads_of_a_child():
    return json.loads(subprocess.check_output([sys.executable, __file__, "threads"]))


class Pooled(nn.Cell):
    def construct(self, x):
        return ops.adaptive_avg_pool2d(ops.tanh(x * 2) + 1, (70, 70)) * x[0, 0, 0, 0] + 2


def too_many_windows():
    """Gives the kernels that were loaded."""
    Pooled()(ops.ones((2, 3, 100, 100))).asnumpy()
    return sorted(
        {line.split("/")[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/Fused_" in line}
    )


def _drawing(x):
    masked = ms.vmap(ops.masked_fill)(x * 2, x > 0, x[:, 0])
    return ops.dropout(masked + 1, 0.5) + ms.Tensor(np.random.rand(), ms.float32)


def _halved(x):
    return x * 0.5 + 1


def compiled_twice():
    """The first graph has an op that kbuild refuses, and draws a seed and a constant as it is compiled."""
    ms.set_seed(1)
    return [ms.jit(function)(ms.Tensor(X)).asnumpy().round(3).tolist() for function in (_drawing, _halved)]


def next_draws():
    return [np.random.rand(), ops.dropout(ops.ones(16), 0.5).asnumpy().tolist()]


def _picked(x, indices):
    return ops.gather_elements(x * 2, 1, indices) + 1


def index_from_the_end():
    ms.jit(_picked)(ms.Tensor(X), ms.Tensor([[0, -1]], ms.int32))


def any_batch():
    net = Small()
    net.set_inputs(ms.Tensor(shape=[None, 6], dtype=ms.float32))
    net(ms.Tensor(X))[0].asnumpy()


def elsewhere():
    os.makedirs("elsewhere", exist_ok=True)
    os.chdir("elsewhere")
    small(X[:3])


class Update(nn.Cell):
    def construct(self, first, second, x):
        step = ops.exp(second) * x
        ops.assign_add(first, step)
        return step + x


def one_parameter_twice():
    """A kernel then writes one of its inputs while it reads the same memory as another."""
    x = np.random.default_rng(0).random((150, 70), np.float32)
    parameter = ms.Parameter(x - 0.5)
    result = Update()(parameter, parameter, ms.Tensor(x))
    return [*result.asnumpy()[::13].ravel().tolist(), *parameter.asnumpy()[::13].ravel().tolist()]


class WithLgamma(nn.Cell):
    def construct(self, x):
        return ops.lgamma(x * x + 1) * 2


def op_without_a_rule():
    expected = np.vectorize(math.lgamma)(X * X + 1) * 2
    np.testing.assert_allclose(WithLgamma()(ms.Tensor(X)).asnumpy(), expected, rtol=1e-4, atol=1e-5)


class TwoSizes(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(1, 1, 3, 2, weight_init="ones")

    def construct(self, even, odd):
        return self.layer(even) + 1, self.layer(odd) + 1


def two_sizes():
    return [x.asnumpy().tolist() for x in TwoSizes()(ops.ones((1, 1, 8, 8)), ops.ones((1, 1, 7, 7)))]


def updates_with_no_rule():
    """The weights after two steps of each optimizer whose update stays MindSpore's."""
    weights = []
    for optimizer_of in (nn.RMSProp, lambda x, rate: nn.RMSProp(x, rate, centered=True), nn.ProximalAdagrad):
        ms.set_seed(0)
        net = nn.SequentialCell(nn.Dense(6, 5), nn.Tanh(), nn.Dense(5, 6))
        step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer_of(net.trainable_params(), 0.1))
        for _ in range(2):
            step(ms.Tensor(X), ms.Tensor(X))
        weights += [float(value) for x in net.trainable_params() for value in x.asnumpy().flat]
    return weights


class Doubled(nn.Cell):
    def construct(self, x):
        return x * 2 + 1


def cannot_be_fused():
    np.testing.assert_allclose(
        Doubled()(ms.Tensor(X + 1j * X.astype(float))).asnumpy(), (X + 1j * X) * 2 + 1, rtol=1e-6
    )


class Masked(nn.Cell):
    def construct(self, x, mask):
        return ((x * 2 + 1) * mask).sum(1)


def short_mask():
    net, unknown = Masked(), ms.Tensor(shape=[None, None], dtype=ms.float32)
    net.set_inputs(unknown, unknown)
    try:
        return net(ops.ones((4, 64)), ops.ones((2, 64))).asnumpy().tolist()
    except ValueError as error:
        return str(error)


def with_jit_config():
    net = Small()
    net.set_jit_config(ms.JitConfig(jit_level="O0"))
    net.jit_config_dict["graph_kernel_flags"] = "--disable_cluster_ops=Exp --disable_cluster_ops=Mul"
    net(ms.Tensor(X))


def uses_pool():
    small(np.tile(X, (300, 100)))
    return bool(ctypes.c_void_p.in_dll(ctypes.CDLL(None), "kbuild_runtime_1").value)


def fuse():
    ms.set_context(enable_graph_kernel=True)


def v2():
    """Large enough for threads, with a workspace."""
    os.environ["MS_DEV_GRAPH_KERNEL_FLAGS"] = "--opt_level=2 --kernel_generator=AKG_V2"
    small(np.tile(X, (300, 100)))
    del os.environ["MS_DEV_GRAPH_KERNEL_FLAGS"]


class Regression(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layers = nn.SequentialCell(nn.Dense(6, 9), nn.GELU(), nn.LayerNorm((9,)), nn.Dense(9, 1))

    def construct(self, x, y):
        error = self.layers(ops.exp(-x * x) * x) - y
        return (error * error).sum() + 0.1 * (error.T * 2).sum(1).sum()


def batches():
    """Trains on several batch sizes. Gives the losses, and how many kernels there were after each step."""
    ms.set_seed(0)
    net = Regression()
    step = nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 1e-4, 0.9))
    step.set_inputs(ms.Tensor(shape=[None, 6], dtype=ms.float32), ms.Tensor(shape=[None, 1], dtype=ms.float32))
    random, losses, kernels = np.random.default_rng(0), [], []
    for size in (5, 1, 64, 3, 1, 301):
        x, y = (ms.Tensor(random.standard_normal((size, width), np.float32)) for width in (6, 1))
        losses.append(float(step(x, y).asnumpy()))
        kernels.append(len(os.listdir("akg_kernel_meta")) if os.path.isdir("akg_kernel_meta") else 0)
    return {"losses": losses, "kernels": kernels}


class FirstRow(nn.Cell):
    def construct(self, x):
        return ops.exp(x[:1] * 2) + 1


def sizes_worked_out():
    """MindSpore describes this kernel as static, but calls it as dynamic."""
    cell = FirstRow()
    for x in (X, np.tile(X, 100_000)):  # the second has threaded steps
        cell.set_inputs(ms.Tensor(shape=[None, x.shape[1]], dtype=ms.float32))
        np.testing.assert_allclose(cell(ms.Tensor(x)).asnumpy(), np.exp(x[:1] * 2) + 1, rtol=1e-5)


def dynamic_batches():
    ms.set_context(enable_graph_kernel=True, graph_kernel_flags="--enable_dynamic_shape_fusion")
    return batches()


class Attention(nn.Cell):
    def __init__(self, width=24, heads=3):
        super().__init__()
        self.width, self.heads, self.norm = width, heads, nn.LayerNorm((width,))
        self.query, self.key, self.value, self.merge = (nn.Dense(width, width) for _ in range(4))

    def by_head(self, x):
        return x.reshape(x.shape[0], -1, self.heads, self.width // self.heads).transpose(0, 2, 1, 3)

    def construct(self, x):
        normal = self.norm(x)
        scores = ops.matmul(self.by_head(self.query(normal)), self.by_head(self.key(normal)).transpose(0, 1, 3, 2))
        mixed = ops.matmul(ops.softmax(scores * 0.3), self.by_head(self.value(normal)))
        x = x + ops.gelu(self.merge(mixed.transpose(0, 2, 1, 3).reshape(x.shape[0], -1, self.width)), "tanh")
        return (x * x).sum()


def lengths():
    """As `batches`, for a transformer's block on sequences of twenty lengths."""
    ms.set_seed(0)
    net = Attention()
    step = nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 1e-6, 0.9))
    step.set_inputs(ms.Tensor(shape=[2, None, 24], dtype=ms.float32))
    random, losses, kernels = np.random.default_rng(0), [], []
    for length in random.permutation(range(1, 200, 10)):
        losses.append(float(step(ms.Tensor(random.standard_normal((2, length, 24), np.float32))).asnumpy()))
        kernels.append(len(os.listdir("akg_kernel_meta")) if os.path.isdir("akg_kernel_meta") else 0)
    return {"losses": losses, "kernels": kernels}


def dynamic_lengths():
    ms.set_context(enable_graph_kernel=True, graph_kernel_flags="--enable_dynamic_shape_fusion")
    return lengths()


def rank():
    from mindspore import communication

    communication.init()
    small()
    with open(f"trained-{communication.get_rank()}", "w") as file:
        json.dump([threads(), *batches()["losses"]], file)


def data_parallel():
    from mindspore import communication

    communication.init()
    ms.set_context(mode=ms.PYNATIVE_MODE)
    ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
    ms.set_seed(1)
    net = nn.WithLossCell(nn.SequentialCell(nn.Dense(6, 8), nn.ReLU(), nn.Dense(8, 3)), nn.CrossEntropyLoss())
    optimizer = nn.Adam(net.trainable_params(), 0.1)
    gradient, reduce = (
        ms.value_and_grad(net, None, optimizer.parameters),
        nn.DistributedGradReducer(optimizer.parameters),
    )

    def step(x, labels):
        loss, gradients = gradient(x, labels)
        optimizer(reduce(gradients))
        return loss

    batch = ms.Tensor(X + communication.get_rank()), ms.Tensor([0, 1, 2, 0], ms.int32)
    losses = [float(one(*batch)) for one in (step, ms.jit(step)) for _ in range(5)]
    Path(f"trained-{communication.get_rank()}").write_text(json.dumps(losses))


if __name__ == "__main__":
    ms.set_context(mode=ms.GRAPH_MODE)
    for name in sys.argv[1:]:
        print(json.dumps(globals()[name]()), flush=True)
