"""`kbuild.load`."""

import copy
import ctypes
import gc
import json
import multiprocessing
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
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
    short, long, swap = Sketch("short"), Sketch("long update"), Sketch("swap")
    left, right = swap.input([5]), swap.input([5])
    descriptions = [
        short.text(short.op("Neg", short.input([3], "bfloat16"))),
        long.text(long.op("AssignSub", long.input([100_000]), long.input([100_000]), shape=[1])),
        swap.text(swap.op("Assign", left, right, shape=[1]), swap.op("Assign", right, left, shape=[1])),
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


class Older(Foreign):
    """From before DLPack 1.0."""

    def __init__(self, array):
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


class Bfloat16:
    """As PyTorch hands one over: type code 4."""

    def __init__(self, array):
        self._bits = array.view(np.uint16)

    def __dlpack__(self, stream=None):
        capsule = self._bits.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        ctypes.c_uint8.from_address(
            pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor") + 20
        ).value = 4
        return capsule


@pytest.mark.parametrize("kind", (Foreign, Older))
def test_another_librarys_tensor_is_assigned_in_place(folder, kind):
    weight = np.ones(5, np.float32)
    kbuild.load(folder / "update.so")(kind(weight), kind(np.arange(10, dtype=np.float32)[::-2]))
    assert weight.tolist() == [-8, -6, -4, -2, 0]


def test_another_librarys_bfloat16(folder):
    x = np.float32([1.5, -2, 300]).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(kbuild.load(folder / "short.so")(Bfloat16(x))[0], -x)


@pytest.mark.thorough(any_mindspore_python="2.10.0")
def test_mindspores_tensors(folder, any_mindspore_python):
    program = f"""
import site, mindspore as ms
site.addsitedir({sysconfig.get_path("purelib")!r})
import kbuild
weight = ms.Parameter(ms.ops.ones(5))
kbuild.load("update.so")(weight, ms.ops.ones(5) * 3)
print(weight.asnumpy().tolist(), kbuild.load("short.so")(ms.Tensor([1.5, -2, 3], ms.bfloat16))[0].astype("f").tolist())
"""
    done = subprocess.run([any_mindspore_python, "-c", program], cwd=folder, capture_output=True, text=True)
    assert done.stdout == f"{[-2.0] * 5} [-1.5, 2.0, -3.0]\n", done.stderr


@pytest.mark.parametrize("shift", (-2, 0, 2))
def test_an_input_that_overlaps_an_assigned_one_is_read_as_it_was(folder, shift):
    memory = np.arange(100_004, dtype=np.float32) ** 0.5
    weight, step = memory[2:-2], memory[2 + shift :][:100_000]
    expected = weight - step
    kbuild.load(folder / "long update.so")(weight, step)
    np.testing.assert_array_equal(weight, expected)


def test_two_assigned_inputs_cannot_overlap(folder):
    memory = np.ones(8, np.float32)
    with pytest.raises(ValueError, match="inputs 0 and 1, so they cannot overlap"):
        kbuild.load(folder / "swap.so")(memory[:5], memory[3:])


@pytest.mark.parametrize("damage", ("cut", "another build", "a later format"))
def test_a_library_that_is_not_its_jsons_is_refused(folder, tmp_path, damage):
    library, facts = (folder / "update.so").read_bytes(), json.loads((folder / "update.json").read_bytes())
    others = {"cut": library[: len(library) // 2], "another build": library.replace(b"\0" * 9, b"\1" * 9, 1)}
    (tmp_path / "update.so").write_bytes(others.get(damage, library))
    (tmp_path / "update.json").write_text(json.dumps(facts | ({} if damage in others else {"kbuildFormat": 99})))
    with pytest.raises(kbuild.KbuildError, match="SHA-256" if damage in others else "needs a later kbuild"):
        kbuild.load(tmp_path / "update.so")


def test_loads_keep_no_descriptor_and_are_unmapped_when_dropped(folder):
    def held():
        return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("memfd:kernel")

    kbuild.load(folder / "update.so")
    gc.collect()
    before = held()
    kernels = [kbuild.load(folder / name) for name in ("update.so", "short.so") * 20]
    assert held()[0] == before[0] and kernels[-1](np.ones(3, ml_dtypes.bfloat16))[0][0] == -1
    del kernels
    assert held() == before
    twin = copy.copy(kbuild.load(folder / "short.so"))
    assert twin(np.ones(3, ml_dtypes.bfloat16))[0][0] == -1
