"""`kbuild.load`."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kbuild
from tests.support.describe import Sketch


class Foreign:
    """An array of another library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    layers, update, dynamic = Sketch("layers"), Sketch("update"), Sketch("dynamic")
    x, weights = layers.input([300, 200]), layers.input([200, 200])
    weight = update.input([5])
    scores = dynamic.op("MatMul", dynamic.input([-1, -1]), dynamic.input([-1, -1]))
    descriptions = [
        layers.text(layers.op("MatMul", layers.op("Tanh", layers.op("MatMul", x, weights)), weights)),
        update.text(update.op("Assign", weight, update.op("Sub", weight, update.input([5])), shape=[1])),
        dynamic.text(dynamic.op("Softmax", scores, axis=-1)),
    ]
    output = tmp_path_factory.mktemp("kernels")
    assert kbuild.build(descriptions, output, no_cache=True).ok
    return output


def test_calls_from_many_threads_with_any_kind_of_array(folder):
    kernel, random = kbuild.load(folder / "layers.so"), np.random.default_rng(0)
    weights = random.standard_normal((200, 200), np.float32) / 14

    def call(x):
        (y,) = kernel(Foreign(x), np.asfortranarray(weights))
        np.testing.assert_allclose(y, np.tanh(x @ weights) @ weights, atol=1e-5)
        return y.shape

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(call, random.standard_normal((64, 300, 200), np.float32))) == {(300, 200)}


def test_an_assigned_input_changes_in_place(folder):
    kernel, weight, step = kbuild.load(folder / "update.so"), np.ones(5, np.float32), np.arange(5, dtype=np.float32)
    assert kernel(weight, step) == (None,) and weight.tolist() == [1, 0, -1, -2, -3]
    with pytest.raises(ValueError, match="writable and contiguous"):
        kernel(np.ones(10, np.float32)[::2], step)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ([np.ones(5, np.float32)], TypeError, "takes 2 inputs"),
        ([np.ones(5, np.float32), np.ones(5)], TypeError, "input 1 must be of float32"),
        ([np.ones(5, np.float32), np.ones(4, np.float32)], ValueError, r"shape \[5\], not \[4\]"),
        ([np.ones(5, np.float32), [1.0] * 5], TypeError, "is a list"),
    ],
)
def test_wrong_inputs(folder, inputs, error, message):
    with pytest.raises(error, match=message):
        kbuild.load(folder / "update.so")(*inputs)


def test_a_missing_kernel(folder):
    with pytest.raises(kbuild.KbuildError, match="cannot be read"):
        kbuild.load(folder / "missing.so")


def softmax_of_product(kernel, rows, depth, columns):
    a, b = (np.random.default_rng(0).standard_normal(x, np.float32) / 4 for x in ((rows, depth), (depth, columns)))
    powers = np.exp(a @ b)
    np.testing.assert_allclose(kernel(a, b)[0], powers / powers.sum(1, keepdims=True), rtol=1e-4, strict=True)


def test_unknown_sizes_follow_from_the_inputs(folder):
    kernel = kbuild.load(folder / "dynamic.so")
    for sizes in [(1, 1, 1), (0, 4, 2), (3, 0, 2), (500, 70, 333)]:
        softmax_of_product(kernel, *sizes)
    with pytest.raises(ValueError, match=r"do not fit one another: \[2, 3\], \[4, 5\]"):
        kernel(np.ones((2, 3), np.float32), np.ones((4, 5), np.float32))


def test_a_fork_can_call_a_kernel_that_has_used_threads(folder):
    kernel = kbuild.load(folder / "dynamic.so")
    softmax_of_product(kernel, 500, 70, 333)
    child = multiprocessing.get_context("fork").Process(target=softmax_of_product, args=(kernel, 500, 70, 333))
    child.start()
    child.join(60)
    assert child.exitcode == 0
