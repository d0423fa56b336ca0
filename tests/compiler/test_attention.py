"""Attention is done a block at a time, and gives what the whole scores would."""

import numpy as np
import pytest

from kbuild.compiler import pipeline
from kbuild.compiler.cpu.schedules import TILINGS
from kbuild.compiler.cpu.scheduling import schedule_program
from kbuild.compiler.cpu.target import NAMED
from kbuild.compiler.passes.attention import sweep_attention
from kbuild.compiler.passes.pins import NO_PINS, Pins
from kbuild.description.graph import Output
from kbuild.reference import evaluate
from kbuild.runtime.loader import Kernel
from kbuild.verify import run
from tests.support.attention import attention, causal_inputs
from tests.support.describe import Sketch
from tests.support.native import HOST, assert_right, files_of, runnable

SWEEPING = [name for name in TILINGS if name.startswith("attention.") and name != "attention.whole"]


def described(*given, **options):
    sketch, results = attention(*given, **options)
    return sketch.parse(*results), causal_inputs(sketch)


def sweeps_of(description, pin=""):
    return [op for op in sweep_attention(description.graph, Pins(pin)).ops if op.name == "Sweep"]


def results(description, inputs, pin, cpu=HOST, threads=3):
    with Kernel(files_of(description, cpu, pin)[".so"], description.name) as kernel:
        return run(kernel, description.graph, inputs, threads).outputs


def assert_as_whole(description, inputs, pin, cpu=HOST):
    """Infinities and NaN too."""
    assert sweeps_of(description, pin)
    with np.errstate(all="ignore"):
        wanted = evaluate(description.graph, inputs).outputs
    for found, expected in zip(results(description, inputs, pin, cpu), wanted, strict=True):
        closeness = 2e-2 if found.dtype == np.float16 else 2e-4
        np.testing.assert_allclose(found, expected, rtol=closeness, atol=closeness)


@pytest.mark.parametrize("pin", SWEEPING)
def test_each_tiling_verifies(pin):
    description, inputs = described([1, 2, 211, 8], keys=547, mask="filled", gradients="of_loss")
    assert len(sweeps_of(description, pin)) == 2
    assert assert_right(description, HOST, pin, inputs).status == "verified"


@pytest.mark.parametrize("gradients", [False, True, "of_loss"])
@pytest.mark.parametrize(
    "options",
    [
        {"shape": [1, 1, 389, 16]},
        {"shape": [2, 3, 97, 5], "keys": 513, "mask": "added", "dropout": True},
        {"shape": [2, 4, 96, 16], "keys": 300, "mask": "padding", "key_heads": 2},
        {"shape": [1, 2, 289, 24], "mask": "positions"},
        {"shape": [1, 2, 130, 16], "mask": "filled", "dtype": "float16"},
        {"shape": [3, 1, 2, 2], "keys": 3, "mask": "added", "dtype": "float64"},
    ],
    ids=str,
)
@pytest.mark.thorough(gradients=True)
def test_masks_dropout_shared_heads_and_short_last_blocks(options, gradients):
    assert_as_whole(*described(**options, gradients=gradients), "attention.short_keys")


@pytest.mark.parametrize("cpu", ["x86-64-v2", "wide"])
def test_other_vectors(cpu):
    target = HOST._replace(features=(*HOST.features, "avx512bw")) if cpu == "wide" else runnable(cpu)
    assert_as_whole(*described([1, 2, 301, 24], mask="added", gradients="of_loss"), "attention.short_keys", target)


def visible_keys(description, inputs):
    graph = sweep_attention(description.graph, Pins("attention.rows"))
    (sweep,) = (op for op in graph.ops if op.name == "Sweep")
    counts = sweep.inputs[sweep.attrs["sweep"].visible.operand]
    only = graph._replace(ops=graph.ops[: graph.ops.index(sweep)], outputs=(Output(counts, counts),))
    with np.errstate(all="ignore"):
        return evaluate(only, inputs).outputs[0].ravel().tolist()


@pytest.mark.parametrize("mask", ["filled", "added", "positions"])
def test_the_hidden_half_is_skipped(mask):
    assert visible_keys(*described([1, 2, 288, 8], mask=mask, gradients=True, dropout=True)) == [96, 192, 288]


@pytest.mark.parametrize(("divisor", "visible"), [(8, [96, 192]), (0, [192, 192])])
def test_a_scale_that_is_given_in_each_call(divisor, visible):
    sketch, wanted = attention([1, 2, 192, 8], mask="filled", gradients=True)
    given = sketch.input([1])
    for op in (op for op in sketch.ops if op["name"] == "Mul"):
        op["name"], op["input_desc"][1] = "RealDiv", [given]
    description, inputs = sketch.parse(*wanted), [*causal_inputs(sketch)[:-1], np.float32([divisor])]
    assert visible_keys(description, inputs) == visible
    assert_as_whole(description, inputs, "attention.rows")


@pytest.mark.parametrize(("position", "value"), [(0, np.nan), (1, np.inf), (1, 1e30), (2, np.inf), (4, np.nan)])
def test_nothing_is_skipped_that_could_reach_a_result(position, value):
    description, inputs = described([1, 1, 192, 8], mask="added", gradients=True)
    inputs[3] = np.maximum(inputs[3], -1e4)
    inputs[position][0, 0, -1 if position in (1, 2) else 0, 0] = value
    assert visible_keys(description, inputs) == [192, 192]
    assert_as_whole(description, inputs, "attention.rows")


@pytest.mark.parametrize("pin", ["attention.rows", "attention.short_keys"])
@pytest.mark.parametrize("hiding", [-np.inf, -1e9])
def test_rows_and_blocks_that_are_masked_all_through(pin, hiding):
    description, inputs = described([1, 2, 100, 8], keys=600, mask="added")
    inputs[3][:] = 0
    inputs[3][:, 400:] = inputs[3][:50, :300] = inputs[3][7] = hiding
    assert_as_whole(description, inputs, pin)


def respelled(scores_to_result, shape=(1, 2, 192, 8)):
    sketch = Sketch()
    query, key, value = (sketch.input(shape) for _ in range(3))
    scores = sketch.op("BatchMatMul", query, key, shape=[*shape[:3], shape[2]], transpose_b=True)
    result = scores_to_result(sketch, scores, sketch.input([shape[2]] * 2), value)
    return sketch.parse(result), causal_inputs(sketch)


@pytest.mark.parametrize(("capping", "position", "value"), [("Tanh", 1, np.inf), ("ReLU", 0, np.nan)])
def test_an_op_that_hides_an_infinite_bound_skips_nothing(capping, position, value):
    def capped(s, scores, mask, values):
        weights = s.op("Softmax", s.op("Add", s.op(capping, scores), mask))
        return s.op("BatchMatMul", weights, values, shape=values["shape"])

    description, inputs = respelled(capped)
    inputs[3] = np.maximum(inputs[3], -120)
    inputs[position][0, 0, -1, :2] = value, -value
    assert_as_whole(description, inputs, "attention.rows")


def test_a_division_by_another_sum_may_give_nan_for_hidden_keys():
    def renormalised(s, scores, mask, values):
        kept = s.op("Mul", s.op("Softmax", s.op("Add", scores, mask)), s.input([1, 2, 192, 1]))
        total = s.op("ReduceSum", kept, s.constant([3], "int64"), shape=[1, 2, 192, 1], keep_dims=True)
        return s.op("BatchMatMul", s.op("RealDiv", kept, total), values, shape=values["shape"], transpose_a=True)

    description, inputs = respelled(renormalised)
    inputs[4][0, 0, 0] = 0
    assert_as_whole(description, inputs, "attention.rows")


def test_an_average_of_huge_values_does_not_overflow():
    description, inputs = described([1, 1, 100, 8], keys=1024)
    inputs[0][:], inputs[2][:] = 0, 1e38
    assert_as_whole(description, inputs, "attention.keys")


def test_results_do_not_depend_on_the_threads():
    description, inputs = described([1, 1, 800, 8], mask="filled", gradients=True)
    for one, many in zip(*(results(description, inputs, "", threads=n) for n in (1, 7))):
        np.testing.assert_array_equal(one, many)


def test_scores_that_are_a_result_are_kept_whole():
    sketch, (result,) = attention([1, 2, 600, 8])
    (weights,) = (op["output_desc"][0] for op in sketch.ops if op["name"] == "Softmax")
    assert sweeps_of(sketch.parse(result)) and not sweeps_of(sketch.parse(result, weights))
    assert not sweeps_of(sketch.parse(result), "attention.whole")


@pytest.mark.parametrize("cpu", ["x86-64-v3", "x86-64-v4", "armv8-a"])
@pytest.mark.parametrize("mask", [None, "added", "positions"])
def test_memory_grows_with_the_length_and_not_with_its_square(cpu, mask):
    for gradients, most in ((False, 16 << 20), (True, 64 << 20), ("of_loss", 64 << 20)):
        sketch, wanted = attention([1, 8, 4093, 64], mask=mask, gradients=gradients)
        program = schedule_program(
            pipeline.stages_of(sketch.parse(*wanted).graph, NAMED[cpu], NO_PINS).levels, NAMED[cpu]
        )
        assert program.shared_bytes + 2 * program.private_bytes <= most
