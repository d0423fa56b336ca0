"""Loops that take several rows at a time, at the sizes where their groups and vectors end."""

import json

import numpy as np
import pytest

from kbuild.runtime.loader import Kernel
from kbuild.verify import run
from tests.support.describe import Sketch
from tests.support.native import HOST, assert_right, files_of, results_of, runnable


def whole_numbers(description):
    """Small enough for every sum and product here to be exact, in any order."""
    chance = np.random.default_rng(0)
    return [chance.integers(1, 6, x.shape).astype(x.dtype.name) for x in description.graph.inputs]


def run_with(schedule, description, inputs, cpu=HOST):
    files = files_of(description, cpu, schedule)
    assert json.loads(files[".json"])["schedules"] == [schedule]
    with Kernel(files[".so"], description.name) as kernel:
        return run(kernel, description.graph, inputs, threads=3)


@pytest.mark.parametrize("dtype", ("float32", "float16", "float64", "int8"))
@pytest.mark.parametrize(("rows", "length"), [(64, 5), (65, 3), (3001, 7), (100, 9)])
def test_short_rows_with_every_kind_of_broadcast(rows, length, dtype):
    sketch = Sketch()
    shapes = ([2, rows, length], [2, rows, 1], [2, 1, length], [2, 1, 1])
    x, by_row, by_column, by_batch = (sketch.input(shape, dtype) for shape in shapes)
    chosen = sketch.op("Greater", by_row, by_batch, dtype="bool")
    mixed = sketch.op("Select", chosen, sketch.op("Mul", x, by_row), by_column, shape=shapes[0], dtype=dtype)
    description = sketch.parse(mixed, sketch.op("BroadcastTo", by_column, shape=shapes[0]))
    inputs = x, by_row, by_column, by_batch = whole_numbers(description)
    for cpu in (HOST, runnable("x86-64-v2")):
        first, second = run_with("short_rows", description, inputs, cpu).outputs
        np.testing.assert_array_equal(first, np.where(by_row > by_batch, x * by_row, by_column))
        np.testing.assert_array_equal(second, np.broadcast_to(by_column, x.shape))


@pytest.mark.parametrize("channels", (2, 3))
def test_short_rows_interleave_channels(channels):
    sketch = Sketch()
    turned = sketch.op("Transpose", sketch.input([5, channels, 49]), shape=[5, 49, channels], perm=[0, 2, 1])
    description = sketch.parse(sketch.op("Cast", turned, dtype="float16"))
    x = np.arange(5 * channels * 49, dtype=np.float32).reshape(5, channels, 49)
    np.testing.assert_array_equal(run_with("short_rows", description, [x]).outputs[0], x.transpose(0, 2, 1))


@pytest.mark.parametrize("schedule", ("streams", "columns"))
@pytest.mark.parametrize("shape", [(2, 70), (9, 70), (63, 37), (65, 5), (131, 1000), (4099, 33)])
def test_every_row_is_summed_once(shape, schedule):
    sketch = Sketch()
    description = sketch.parse(
        sketch.op("ReduceSum", sketch.input(shape), sketch.constant([0], "int64"), shape=shape[1:])
    )
    (x,) = whole_numbers(description)
    np.testing.assert_array_equal(run_with(schedule, description, [x]).outputs[0], x.sum(0))


@pytest.mark.parametrize("length", (2047, 2048, 2049, 2080, 2081, 4096, 4101, 70_001))
def test_every_element_of_a_long_row_is_summed_once(length):
    sketch = Sketch()
    description = sketch.parse(
        sketch.op("ReduceSum", sketch.input([3, length]), sketch.constant([1], "int64"), shape=[3])
    )
    (x,) = whole_numbers(description)
    np.testing.assert_array_equal(run_with("rows", description, [x]).outputs[0], x.sum(1))


@pytest.mark.parametrize("turned", (False, True))
@pytest.mark.parametrize(
    ("left", "right"), [((13, 130), (130, 4100)), ((300, 140), (140, 4099)), ((20, 7, 301), (20, 301, 90))]
)
def test_a_large_right_operand_is_packed_strip_by_strip(left, right, turned):
    sketch = Sketch()
    a, b = (sketch.input([*shape[:-2], shape[-1], shape[-2]] if turned else shape) for shape in (left, right))
    product = sketch.op("BatchMatMul", a, b, shape=[*left[:-1], right[-1]], transpose_a=turned, transpose_b=turned)
    description = sketch.parse(sketch.op("Neg", product))
    inputs = whole_numbers(description)
    a, b = (x.swapaxes(-1, -2) if turned else x for x in inputs)
    np.testing.assert_array_equal(results_of(description, *inputs).outputs[0], -(a @ b))


@pytest.mark.parametrize("right_batches", [(1, 3, 1), (2, 1, 4), (1, 1, 4), (2, 3, 1), (1, 1, 1)])
def test_each_batch_finds_its_panels_in_a_broadcast_right_operand(right_batches):
    sketch = Sketch()
    a, b = sketch.input([2, 3, 4, 13, 70]), sketch.input([*right_batches, 70, 90])
    description = sketch.parse(sketch.op("BatchMatMul", a, b, shape=[2, 3, 4, 13, 90]))
    a, b = whole_numbers(description)
    np.testing.assert_array_equal(results_of(description, a, b).outputs[0], a @ b)


@pytest.mark.parametrize("turned", (False, True))
@pytest.mark.parametrize("cpu", ("x86-64-v2", "x86-64-v3", "x86-64-v4"))
@pytest.mark.parametrize(
    ("dtype", "depth", "columns"), [("float16", 300, 1030), ("bfloat16", 77, 45), ("float16", 3, 5)]
)
def test_a_right_operand_of_16_bit_floats_is_read_as_it_is(dtype, depth, columns, cpu, turned):
    sketch = Sketch()
    a, b = sketch.input([70, depth]), sketch.input([columns, depth] if turned else [depth, columns], dtype)
    product = sketch.op("MatMul", a, sketch.op("Cast", b, dtype="float32"), shape=[70, columns], transpose_b=turned)
    description, target = sketch.parse(product), runnable(cpu)
    assert json.loads(files_of(description, target)[".json"])["workspaceBytes"]["shared"] == 0
    assert assert_right(description, target).status == "verified"
