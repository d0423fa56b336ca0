"""One kernel serves every size."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from kbuild.backends.base import Job
from kbuild.backends.native import NativeBackend
from kbuild.compiler.dynamic import write_dynamic
from kbuild.compiler.passes.plan_memory import ALIGNMENT
from kbuild.description import DescriptionError, parse
from kbuild.description.specialise import specialise
from kbuild.runtime.loader import Kernel
from kbuild.verify import check, run, sample_inputs, verify
from tests.support.describe import Sketch
from tests.support.native import HOST
from tests.support.random_graphs import random_dynamic_pair

NATIVE = NativeBackend("native", {})


def kernel_of(description):
    return Kernel(NATIVE.compile(Job(description)).files[".so"], description.name, dynamic=True)


def softmax(rows="s1", columns="s2"):
    sketch = Sketch()
    x = sketch.input([-1, -1])
    x["symbolic_shape"] = [rows, columns]
    axis = sketch.constant([1], "int64")
    shifted = sketch.op("Sub", x, sketch.op("ReduceMax", x, axis, shape=[-1, 1], keep_dims=True))
    powers = sketch.op("Exp", shifted)
    return sketch.parse(
        sketch.op("RealDiv", powers, sketch.op("ReduceSum", powers, axis, shape=[-1, 1], keep_dims=True))
    )


@pytest.mark.parametrize(
    ("seeds", "most_ops", "least"), [(range(100), 10, 60), (range(100, 200), 10, 60), (range(200, 220), 100, 8)]
)
def test_random_graphs_with_hidden_extents(seeds, most_ops, least):
    verified = 0
    for seed in seeds:
        static, dynamic = random_dynamic_pair(seed, most_ops)
        if dynamic.dynamic:
            with kernel_of(dynamic) as kernel:
                verdict = check(kernel, static.graph, sample_inputs(static.graph))
            assert verdict.status != "wrong", (seed, verdict.reason)
            verified += verdict.status == "verified"
    assert verified > least


def test_one_softmax_for_every_size():
    description = softmax()
    with kernel_of(description) as kernel:
        for shape in [(1, 1), (1, 7), (3, 8), (0, 5), (5, 33), (300, 257)]:
            graph = parse(specialise(description, {"s1": shape[0], "s2": shape[1]})).graph
            x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
            (found,) = run(kernel, graph, [x]).outputs
            np.testing.assert_allclose(found, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


def test_a_reshape_that_regroups_an_unknown_axis():
    sketch = Sketch()
    x, bias = sketch.input([-1, 6]), sketch.input([3])
    description = sketch.parse(sketch.op("Add", sketch.op("Reshape", sketch.op("Neg", x), shape=[-1, 3]), bias))
    graph = parse(specialise(description, {"input_0.0": 500})).graph
    inputs = [np.arange(3000, dtype=np.float32), np.float32([1, 2, 3])]
    with kernel_of(description) as kernel:
        np.testing.assert_array_equal(run(kernel, graph, inputs).outputs[0], inputs[1] - inputs[0].reshape(-1, 3))


def test_verify_tells_a_right_dynamic_kernel_from_a_wrong_one():
    def scaled(factor):
        sketch = Sketch()
        return sketch.parse(sketch.op("Mul", sketch.input([-1, 7]), sketch.constant(factor)))

    files = NATIVE.compile(Job(scaled(2.0))).files
    assert verify(scaled(2.0), files).status == "verified"
    assert verify(scaled(3.0), files).status == "wrong"


def test_an_op_that_needs_sizes_is_refused_until_it_is_given_them():
    sketch = Sketch()
    description = sketch.parse(sketch.op("MatMul", sketch.input([-1, 4]), sketch.input([4, 5]), shape=[-1, 5]))
    assert NATIVE.refusal(Job(description)) == "op_desc[0]: 'MatMul' needs known sizes; --dim gives them"
    static = parse(specialise(description, {"input_0.0": 3}))
    assert static.graph.outputs[0].declared.shape == (3, 5)
    assert NATIVE.refusal(Job(static)) is None


def test_a_specialised_description_has_no_trace_of_its_symbols():
    text = specialise(softmax(), {"s1": 2, "s2": 3, "unrelated": 4})
    assert b"-1" not in text and b"symbolic_shape" not in text
    assert json.loads(text)["output_desc"][0]["shape"] == [2, 3]


@pytest.mark.parametrize(
    ("rows", "columns", "values", "message"),
    [
        ("s1", "s2", {"s1": 2}, r"shape\[1\]: has no value; give one with --dim s2=N"),
        ("s1", "s1", {"s1": 2, "input_0.1": 3}, "they are the same dimension"),
        ({"id": 1, "name": "a"}, {"id": 1, "name": "b"}, {"a": 2, "b": 3}, "b = 3 and a = 2"),
        ({"id": 1, "min": 4}, "n", {"s1": 3, "n": 1}, "s1 = 3, but its min is 4"),
        ({"id": 1, "max": 4}, "n", {"s1": 5, "n": 1}, "its max is 4"),
        ({"id": 1, "divisor": 8, "remainder": 1}, "n", {"s1": 16, "n": 1}, r"8 \* N \+ 1"),
        ({"id": 1, "divisor": 8, "remainder": 1}, "n", {"s1": 1, "n": 1}, "at least 1"),
    ],
)
def test_values_that_break_a_symbol_are_refused(rows, columns, values, message):
    with pytest.raises(DescriptionError, match=message):
        specialise(softmax(rows, columns), values)


def test_one_value_serves_all_dimensions_of_an_id():
    description = softmax({"id": 1, "name": "a", "divisor": 8, "remainder": 1, "min": 9, "max": 17}, {"id": 1})
    assert parse(specialise(description, {"a": 17})).graph.inputs[0].shape == (17, 17)


def test_a_list_of_constants_can_be_an_output_or_be_assigned():
    sketch = Sketch()
    x, target = sketch.input([-1]), sketch.input([3])
    listed = sketch.op("Reshape", sketch.constant([1.0, 2.0, 3.0]), shape=[3])
    assigned = sketch.op("Assign", target, sketch.constant([4.0, 5.0, 6.0]), shape=[1])
    description = sketch.parse(listed, sketch.op("Neg", x), assigned)
    graph = parse(specialise(description, {"input_0.0": 2})).graph
    with kernel_of(description) as kernel:
        outputs, writes = run(kernel, graph, [np.zeros(2), np.zeros(3)])
    assert (outputs[0].tolist(), writes[1].tolist()) == ([1, 2, 3], [4, 5, 6])


def turned_over_and_over(steps):
    """Each step goes through memory, and the first result is needed to the end."""
    sketch = Sketch()
    first = x = sketch.op("Transpose", sketch.op("Neg", sketch.input([-1, -1], "int32")), perm=[1, 0])
    for _ in range(2 * steps):
        x = sketch.op("Transpose", sketch.op("Add", x, sketch.constant(1, "int32")), perm=[1, 0])
    return sketch.parse(sketch.op("Add", x, first))


@pytest.mark.parametrize("shape", [(3, 5), (70, 33)])
def test_a_long_graph_is_cut_into_functions(shape):
    description, x = turned_over_and_over(40), np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    functions = write_dynamic("k", description.graph, HOST).split("define ")[1:]
    assert len(functions) > 3 and max(function.count("\n") for function in functions) < 2000
    graph = parse(specialise(description, {"input_0.0": shape[0], "input_0.1": shape[1]})).graph
    with kernel_of(description) as kernel:
        np.testing.assert_array_equal(run(kernel, graph, [x]).outputs[0], 80 - 2 * x.T)


def test_the_workspace_does_not_grow_with_the_graph():
    ir = write_dynamic("k", turned_over_and_over(200).graph, HOST)
    assert 0 < ir.count(f", -{ALIGNMENT}\n") <= 8  # each room's size is rounded up once


@pytest.mark.parametrize("shape", ([-1, 19], [3, -1]))
def test_complex_numbers(shape):
    sketch = Sketch()
    x, y = sketch.input(shape, "complex64"), sketch.input(shape, "complex64")
    product = sketch.op("Mul", x, y)
    turned = sketch.op("Transpose", product, shape=shape[::-1], perm=[1, 0])
    description = sketch.parse(turned, sketch.op("Abs", product, dtype="float32"), x)
    assert verify(description, NATIVE.compile(Job(description)).files).status == "verified"


def masked(s):
    return s.op("Mul", s.input([-1, -1]), s.input([-1, 64]))


def regrouped(s):
    return s.op("Reshape", s.op("Neg", s.input([-1, -1])), shape=[-1, 5])


def assigned(s):
    return s.op("Assign", s.input([-1]), s.op("Neg", s.input([-1])), shape=[1])


@pytest.mark.parametrize(
    ("build", "shapes", "shown"),
    [
        (masked, [(4, 64), (2, 64), (4, 64)], "[4, 64] [2, 64]"),
        (masked, [(4, 1234), (4, 64), (4, 64)], "[4, 1234] [4, 64]"),
        (masked, [(4, 64), (4, 64), (3, 64)], "[4, 64] [4, 64]"),
        (regrouped, [(3, 4), (2, 5)], "[3, 4]"),
        (assigned, [(0,), (9,), (1,)], "[0] [9]"),
    ],
)
def test_sizes_that_do_not_fit_end_the_program_with_a_message(build, shapes, shown):
    sketch = Sketch('a "kernel" %s')
    description = sketch.parse(build(sketch))
    program = (
        "import pickle, sys, numpy; from kbuild.runtime.loader import Kernel; "
        "library, name, shapes = pickle.load(sys.stdin.buffer); arrays = [numpy.ones(x, 'f') for x in shapes]; "
        "Kernel(library, name, dynamic=True).bind(0, arrays)()"
    )
    job = pickle.dumps((NATIVE.compile(Job(description)).files[".so"], description.name, shapes))
    done = subprocess.run([sys.executable, "-c", program], input=job, capture_output=True)
    message = f"kbuild: error: the kernel {description.name} was given sizes that do not fit one another: {shown}\n"
    assert (done.returncode, done.stderr.decode()) == (1, message)
