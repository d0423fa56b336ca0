"""What real descriptions look like, oddities included."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest

from kbuild.description import parse
from kbuild.reference import evaluate
from tests.support.describe import Sketch

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def results(s, outputs, *inputs):
    return evaluate(s.parse(*outputs).graph, inputs)


def result(s, output, *inputs):
    return results(s, [output], *inputs).outputs[0]


def of(document):
    return parse(json.dumps(document).encode())


def summed(**top_level):
    s = Sketch(**top_level)
    scaled = s.op("Mul", s.input([2, 3, 4]), s.constant(0.5))
    return s.document(s.op("ReduceSum", scaled, shape=[2, 4], axis=[1], keep_dims=False))


@pytest.mark.parametrize("version", [None, 1, 2])
@pytest.mark.parametrize(("axis", "axes"), [(1, 1), ([1], 1), ([-1, 0], (0, 2)), ([], None)])
def test_parameters_are_attributes_until_version_2(version, axis, axes):
    s, expected = Sketch(version=version), np.atleast_1d(X.transpose(0, 2, 1).sum(axes))
    x = s.input(X.shape)
    if version == 2:
        swapped = s.op("Transpose", x, s.constant([0, 2, 1], "int64"), shape=[2, 4, 3])
        total = s.op("ReduceSum", swapped, s.constant(axis, "int64"), shape=expected.shape)
    else:
        total = s.op(
            "ReduceSum", s.op("Transpose", x, shape=[2, 4, 3], perm=[0, 2, 1]), shape=expected.shape, axis=axis
        )
    if version is None:
        del s.top_level["version"]
    np.testing.assert_array_equal(result(s, total, X), expected, strict=True)


@pytest.mark.parametrize("attr", [None, {}, []])
def test_an_op_may_have_no_attributes_in_three_ways(attr):
    document = summed()
    document["op_desc"][0]["attr"] = attr
    assert of(document).digest == of(summed()).digest


@pytest.mark.parametrize("shape", [[-1, 4], [94823749823, -77], [0]])
def test_the_declared_output_of_a_reshape_decides(shape):
    def reshaped(operand):
        s = Sketch()
        return s.parse(s.op("Reshape", s.input(X.shape), s.constant(operand, "int64"), shape=[6, 4]))

    assert reshaped(shape).graph.outputs[0].source.shape == (6, 4)
    assert reshaped(shape).digest == reshaped([6, 4]).digest


@pytest.mark.parametrize(("shape", "expected"), [(X.shape, X), ([1], [276])])
def test_skip_mode_is_the_identity_only_when_nothing_is_lost(shape, expected):
    s = Sketch()
    total = s.op("ReduceSum", s.input(X.shape), s.constant([], "int64", [0]), shape=shape, skip_mode=True)
    np.testing.assert_array_equal(result(s, total, X), expected)


def test_integers_divide_truly_into_a_float():
    s = Sketch()
    quotient = s.op("Div", s.input([1], "int32"), s.constant(2, "int32"), dtype="float32")
    assert result(s, quotient, np.array([7], np.int32)) == 3.5


def test_an_assignment_is_seen_only_by_those_who_read_its_result():
    s = Sketch()
    x = s.input(X.shape)
    assigned = s.op("Assign", x, s.op("Add", x, s.constant(1.0)), shape=[1])
    outputs = [assigned, s.op("Neg", x), s.op("Neg", assigned | {"shape": list(X.shape)})]
    (unwritten, old, new), written = results(s, outputs, X)
    assert unwritten is None
    np.testing.assert_array_equal([old, new, written[0]], [-X, -X - 1, X + 1])


def test_an_assignment_reaches_an_input_through_a_reshape():
    s = Sketch()
    flat = s.op("Reshape", s.input(X.shape), shape=[24])
    written = results(s, [s.op("Assign", flat, s.op("Neg", flat))], X).written
    np.testing.assert_array_equal(written[0], -X, strict=True)


@pytest.mark.parametrize(("atomic", "expected"), [(True, 281), (False, 276)])
def test_an_atomic_sum_adds_into_its_buffer(atomic, expected):
    s = Sketch()
    total = s.op("ReduceSum", s.input(X.shape), shape=[1], axis=[], enable_atomic_add=atomic)
    assert results(s, [s.op("Assign", s.input([1]), total)], X, np.float32([5])).written == {1: expected}


def test_cast_and_round_may_have_a_second_input():
    s = Sketch()
    whole = s.op("Round", s.input([2]), s.constant(0, "int64"))
    cast = s.op("Cast", whole, s.constant(34, "int64"), dtype="int32")
    assert result(s, cast, np.float32([2.5, 3.5])).tolist() == [2, 4]


@pytest.mark.parametrize("shape", [[0, 3], [1, 2, 1, 2, 1, 2, 3], []])
def test_empty_deep_and_scalar_shapes(shape):
    s = Sketch()
    x = np.ones(shape or [1], np.float32)
    np.testing.assert_array_equal(result(s, s.op("Neg", s.input(shape)), x), -x, strict=True)


def test_constants_keep_their_bits_and_a_kernel_may_have_no_inputs():
    s = Sketch()
    constants = [s.constant(-0.0), s.constant(2**53 + 1, "int64"), s.constant(2**64 - 1, "uint64")]
    zero, odd, greatest = results(s, [s.op("BroadcastTo", x, shape=[2]) for x in constants]).outputs
    assert (math.copysign(1, zero[0]), odd[0], greatest[0]) == (-1, 2**53 + 1, 2**64 - 1)
    assert not s.parse(constants[0]).dynamic


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_constants_round_as_their_type_does(dtype):
    values = [0.1, 1 + 2**-11, 1 + 2**-8, 3 * 2**-25, 2**-149, 65519.0, 65520.0, -1e39]
    s = Sketch()
    constant = s.parse(s.constant(values, dtype)).graph.outputs[0].source
    with np.errstate(over="ignore"):
        assert list(constant.value) == np.array(values).astype(dtype).astype(float).tolist()


@pytest.mark.parametrize(("shape", "has_graph"), [([-1, 4], True), ([-2], False)])
def test_an_unknown_dimension_is_no_error(shape, has_graph):
    s = Sketch()
    description = s.parse(s.op("Neg", s.input(shape)))
    assert (description.dynamic, description.graph is not None) == (True, has_graph)


def test_an_unknown_op_is_no_error_and_its_place_is_told():
    s = Sketch()
    description = s.parse(s.op("Neg", s.op("Custom", s.op("Neg", s.input([4])), func_source_str="def f(): ...")))
    assert (description.graph, description.unsupported) == (None, "op_desc[1]: 'Custom' is an unknown op")


def test_ops_may_come_in_any_order():
    document = summed()
    document["op_desc"].reverse()
    np.testing.assert_array_equal(evaluate(of(document).graph, [X]).outputs[0], X.sum(1) / 2)


def test_the_layer_is_found():
    document = summed()
    document["op_desc"][0]["ptr_address"] = "0x55d0"
    document["op_desc"][1]["ptr_address"] = "Default/network/dense/ReduceSum-op3"
    assert of(document).layer == "Default/network/dense"
    document["op_desc"][-1]["ptr_address"] = "Gradients/Default/network/dense/Grad_MatMul/ReduceSum-op3"
    assert of(document).layer == "Default/network/dense"
    assert of(summed()).layer == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_how_a_file_is_saved_changes_nothing(encoding):
    text = json.dumps(summed(name="Fused_é"), indent="\t", sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    assert parse(f"{text}\r\n".encode(encoding)) == of(summed(name="Fused_é"))


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.update(id=77, composite_graph="12.34", node_name="n"),
        lambda d: d["op_desc"][0].update(ptr_address="Default/other-op9"),
        lambda d: d["op_desc"][1]["attr"].reverse(),
    ],
)
def test_the_digest_ignores_provenance_and_order(change):
    change(document := summed())
    assert of(document).digest == of(summed()).digest


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.update(op="Fused_other"),
        lambda d: d.update(process="cuda"),
        lambda d: d.update(target_info={"arch": "aarch64"}),
        lambda d: d.update(parallel_fusion={"core_num": [2]}),
        lambda d: d.update(a_key_from_the_future=1),
        lambda d: d["op_desc"][0].update(name="Add"),
        lambda d: d["op_desc"][0]["input_desc"].reverse(),
        lambda d: d["op_desc"][0]["input_desc"][1][0].update(value=0.5000001),
        lambda d: d["op_desc"][1]["attr"][1].update(value=True),
        lambda d: d["input_desc"][0][0].update(format="NHWC"),
    ],
)
def test_the_digest_covers_everything_else(change):
    change(document := summed())
    assert of(document).digest != of(summed()).digest


def test_the_digest_tells_the_two_zeros_apart():
    first, second = Sketch(), Sketch()
    assert first.parse(first.constant(0.0)).digest != second.parse(second.constant(-0.0)).digest


def test_a_sound_description_is_read_without_the_slow_imports():
    program = "import sys, kbuild.description as d; d.parse(sys.stdin.buffer.read()); print(*sys.modules)"
    text = json.dumps(summed())
    loaded = subprocess.run([sys.executable, "-c", program], input=text, capture_output=True, text=True, check=True)
    assert not {"numpy", "jsonschema"} & set(loaded.stdout.split())


@pytest.mark.parametrize(("version", "expected"), [(2, -X), (1, None)])
def test_an_assignments_result_is_filled_when_a_model_may_read_it(version, expected):
    s = Sketch(version=version)
    x = s.input(X.shape)
    (assigned,), _ = results(s, [s.op("Assign", x, s.op("Neg", x))], X)
    np.testing.assert_array_equal(assigned, expected)


@pytest.mark.parametrize(("attrs", "expected"), [({}, 3.5), ({"is_backend_cast": False}, 3)])
def test_a_bare_cast_of_an_integer_quotient_is_true_division(attrs, expected):
    s = Sketch()
    quotient = s.op("Div", s.input([1], "int32"), s.constant(2, "int32"))
    cast = s.op("Cast", quotient, s.constant(43, "int64"), dtype="float32", **attrs)
    assert result(s, cast, np.array([7], np.int32)) == expected
