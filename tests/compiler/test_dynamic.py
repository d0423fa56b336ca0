"""One kernel serves every size."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from kbuild.backends.base import Job
from kbuild.backends.native import NativeBackend
from kbuild.compiler.cpu.schedules import NAMES
from kbuild.compiler.ir.stages import Routine, Tiled, body_of
from kbuild.compiler.pipeline import emit, stages_of
from kbuild.description import DescriptionError, parse
from kbuild.description.specialise import specialise
from kbuild.description.usual_sizes import cases_of
from kbuild.runtime.loader import Kernel
from kbuild.verify import check, run, sample_inputs, verify
from kbuild.verify.checked_call import Runtime
from kbuild.verify.shapes import graph_at
from tests.description.cases import CASES
from tests.support.describe import Sketch
from tests.support.model_graphs import model_description
from tests.support.native import HOST, runnable
from tests.support.random_graphs import random_description, random_dynamic_pair
from tests.support.single_ops import described
from tests.support.unknown_sizes import verified_calls, with_unknown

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


@pytest.mark.parametrize(("seeds", "most_ops", "least"), [(range(40), 10, 24), (range(200, 206), 100, 2)])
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


@pytest.mark.parametrize(
    ("cpu", "seeds"), [(None, range(40)), ("x86-64-v3", range(40, 60)), ("x86-64-v2", range(60, 70))]
)
def test_random_graphs_at_other_sizes(cpu, seeds):
    target = runnable(cpu) if cpu else HOST
    assert sum(verified_calls(random_description(seed), seed, target) for seed in seeds) > len(seeds)


def test_each_schedule_can_be_pinned():
    calls = [verified_calls(random_description(n, 50_000), n, schedule=name) for n, name in enumerate(NAMES, 100)]
    assert sum(calls) > len(NAMES)


def test_models_at_other_sizes():
    assert sum(verified_calls(model_description(seed, 2, scale=8), seed, tries=2) for seed in range(3)) >= 3


def test_each_op_is_refused_or_right(is_thorough):
    cases = CASES if is_thorough else CASES[::4]
    statics = [parse(json.dumps(described(case.op, case.expected)).encode()) for case in cases]
    assert sum(verified_calls(static, seed, tries=2) > 0 for seed, static in enumerate(statics)) > len(cases) / 2


def attention():
    sketch, shape = Sketch(), [3, 4, 70, 32]
    query, key, value = (sketch.input(shape) for _ in range(3))
    scores = sketch.op("BatchMatMul", query, key, shape=[3, 4, 70, 70], transpose_b=True)
    weights = sketch.op("Softmax", sketch.op("Mul", scores, sketch.constant(0.125)), axis=-1)
    return with_unknown(sketch.parse(sketch.op("BatchMatMul", weights, value, shape=shape)), [3, 70])


def norm_then_product():
    sketch = Sketch()
    x, gamma, beta = sketch.input([70, 96]), sketch.input([96]), sketch.input([96])
    declared = [([70, 96], "float32"), ([70, 1], "float32"), ([70, 1], "float32")]
    normal, _, _ = sketch.op_with_outputs("LayerNorm", [x, gamma, beta], declared, begin_norm_axis=1)
    product = sketch.op("MatMul", normal, sketch.input([96, 50]), shape=[70, 50])
    slopes = sketch.op("MatMul", normal, sketch.op("Tanh", product), shape=[96, 50], transpose_a=True)
    return with_unknown(sketch.parse(slopes, sketch.op("ReduceMean", product, shape=[50], axis=[0])), [70])


@pytest.mark.parametrize("cpu", (None, "x86-64-v3"))
@pytest.mark.parametrize("build", (attention, norm_then_product))
def test_products_with_unknown_rows_columns_and_depth(build, cpu):
    description = build()
    library = emit(description, runnable(cpu) if cpu else HOST).compiled()[".so"]
    with Kernel(library, description.name, dynamic=True) as kernel:
        for length in (0, 1, 3, 16, 67, 300):
            graph = graph_at(description, {"s3": 2, "s70": length})
            assert check(kernel, graph, sample_inputs(graph)).status == "verified" or not length, length


def test_a_sum_and_a_product_of_no_terms_are_zero():
    description = norm_then_product()
    graph = graph_at(description, {"s70": 0})
    with kernel_of(description) as kernel:
        slopes, mean = run(kernel, graph, sample_inputs(graph)).outputs
    assert not slopes.any() and np.isnan(mean).all()


def test_the_usual_call_is_fused_and_tiled_as_a_static_one_is():
    ((stage,),) = stages_of(cases_of(attention())[0].graph, HOST).levels
    assert isinstance(stage, Tiled) and sum(isinstance(part, Routine) for part in body_of(stage)) == 2


@pytest.mark.parametrize(("rows", "launches"), [(2, 0), (3000, 1)])
def test_only_a_large_call_takes_threads(rows, launches):
    x, runtime = np.zeros((rows, 50), np.float32), Runtime(3)
    result = np.empty_like(x)
    with kernel_of(softmax()) as kernel:
        kernel.bind(runtime.address, [x, result])()
    runtime.finish()
    assert runtime.launches == launches and (result == np.float32(0.02)).all()


def test_a_gather_from_an_empty_table_reads_nothing():
    sketch = Sketch()
    description = sketch.parse(
        sketch.op("Gather", sketch.input([-1, 8]), sketch.input([3], "int32"), shape=[3, 8], axis=0)
    )
    with kernel_of(description) as kernel:
        graph = graph_at(description, {"input_0.0": 0})
        assert not run(kernel, graph, [np.zeros((0, 8)), np.arange(3)], misalign=False).outputs[0].any()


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
    description = sketch.parse(sketch.op("Concat", sketch.input([-1, 5]), sketch.input([1, 5]), shape=[-1, 5], axis=0))
    assert NATIVE.refusal(Job(description)) == "op_desc[0]: 'Concat' needs known sizes; --dim gives them"
    static = parse(specialise(description, {"input_0.0": 2}))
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
    """The first result is needed to the end."""
    sketch = Sketch()
    first = x = sketch.op("Transpose", sketch.op("Neg", sketch.input([-1, -1], "int32")), perm=[1, 0])
    for _ in range(2 * steps):
        x = sketch.op("Transpose", sketch.op("Add", x, sketch.constant(1, "int32")), perm=[1, 0])
    return sketch.parse(sketch.op("Add", x, first))


@pytest.mark.parametrize("shape", [(3, 5), (70, 33)])
def test_a_long_graph(shape):
    description, x = turned_over_and_over(40), np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    graph = parse(specialise(description, {"input_0.0": shape[0], "input_0.1": shape[1]})).graph
    with kernel_of(description) as kernel:
        np.testing.assert_array_equal(run(kernel, graph, [x]).outputs[0], 80 - 2 * x.T)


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


def multiplied(s):
    return s.op("MatMul", s.input([-1, -1]), s.input([-1, 5]), shape=[-1, 5])


@pytest.mark.parametrize(
    ("build", "shapes", "shown"),
    [
        (multiplied, [(2, 7), (1, 5), (2, 5)], "[2, 7] [1, 5]"),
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
    cause = f"the kernel {description.name} was given sizes that do not fit one another"
    printed = f"kbuild: error: {cause}: {shown}\nkbuild: error: sizes do not fit: {cause}\n"
    assert (done.returncode, done.stderr.decode()) == (1, printed)
