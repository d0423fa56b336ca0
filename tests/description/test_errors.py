"""A bad description is refused with its place and its cause."""

import importlib
import json

import jsonschema
import pytest

from kbuild.description import MAX_BYTES, DescriptionError, parse
from tests.support.describe import Sketch

MAX_OPS = importlib.import_module("kbuild.description.parse").MAX_OPS


def sound():
    s = Sketch()
    scaled = s.op("Mul", s.input([2, 3]), s.constant(0.5))
    return s.document(s.op("ReduceSum", scaled, shape=[2], axis=[1]))


def refusal(data):
    with pytest.raises(DescriptionError) as raised:
        parse(data if isinstance(data, bytes) else json.dumps(data).encode())
    return raised.value


def changed(path, value):
    """A value of `...` deletes."""
    owner = document = sound()
    *steps, last = [int(step) if step.isdigit() else step for step in path.split()]
    for step in steps:
        owner = owner[step]
    if value is ...:
        del owner[last]
    else:
        owner[last] = value
    return document


@pytest.mark.parametrize(
    ("data", "place", "cause"),
    [
        (b" \r\n", "", "is empty"),
        (b'{"op": "a",\n "process" "cpu"}', "line 2, column 12", "is not JSON"),
        (b'{"op": "a', "line 1, column 8", "Unterminated string"),
        (b"{} {}", "line 1, column 4", "Extra data"),
        (b'{"op": "caf\xe9"}', "byte 11", "save it as UTF-8"),
        (b"[]", "", "is not of type 'object'"),
        (b"1" * 5000, "", "thousands of digits"),
        (b"[" * 65 + b"]" * 65, "", "limit of 64 levels"),
        (b"[" * 10**6, "", "limit of 64 levels"),
    ],
    ids=range(9),
)
def test_text_that_is_no_description(data, place, cause):
    error = refusal(data)
    assert (error.place, error.kernel) == (place, None)
    assert cause in error.cause


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((name, "cannot be empty or a path") for name in ("", "..", "../x", "/x", "a\\b")),
        *((name, "cannot be printed") for name in ("a\0b", "a\nb", "\ud800")),
        ("é" * 126, "252 bytes"),
    ],
    ids=range(9),
)
def test_a_name_must_do_for_a_file(name, cause):
    error = refusal(changed("op", name))
    assert (error.place, error.kernel) == ("op", None)
    assert cause in error.cause


@pytest.mark.parametrize(
    ("path", "value", "place", "cause"),
    [
        ("process", ..., "", "'process' is a required property"),
        ("process", "tpu", "process", "'tpu' is not one of"),
        ("version", 3, "version", "maximum of 2"),
        ("output_desc", [], "output_desc", "non-empty"),
        ("input_desc 0 0 shape", [2, 3.0], "input_desc[0][0].shape[1]", "not of type 'integer'"),
        ("input_desc 0 0 shape", [-3], "input_desc[0][0].shape[0]", "minimum of -2"),
        ("input_desc 0 0 shape", [1] * 33, "input_desc[0][0].shape", "the limit is a rank of 32"),
        ("input_desc 0 0 shape", [2**40, 2**40], "input_desc[0]", "limit of 2^48 bytes"),
        ("input_desc 0 0 data_type", "float31", "input_desc[0]", "'float31' is not a type"),
        ("op_desc 1 name", ..., "op_desc[1]", "'name' is a required property"),
        ("op_desc 1 input_desc 0 0 tensor_name", "ghost", "op_desc[1].input_desc[0]", "'ghost' is undefined"),
        ("output_desc 0 tensor_name", "ghost", "output_desc[0]", "'ghost' is undefined"),
        ("op_desc 1 output_desc 0 tensor_name", "input_0", "op_desc[1].output_desc[0]", "already defined, by an input"),
        ("op_desc 0 input_desc 0 0 tensor_name", "output_3", "op_desc[0]", "cycle: 'output_2' -> 'output_3'"),
        ("op_desc 0 input_desc 0 0 shape", [3, 2], "op_desc[0].input_desc[0]", "is float32 [2, 3], but is declared"),
        ("output_desc 0 data_type", "int32", "output_desc[0]", "declared here as int32 [2]"),
        ("op_desc 0 output_desc 0 shape", [6], "op_desc[0]", "the inputs give shape [2, 3], but [6] is declared"),
        ("op_desc 0 input_desc 1 0 value", [1, 2], "op_desc[0].input_desc[1]", "2 values, but shape [1] needs 1"),
        ("op_desc 0 input_desc 1 0 value", "half", "op_desc[0].input_desc[1]", "must hold only numbers"),
        ("op_desc 0 input_desc 1 0 value", 10**400, "op_desc[0].input_desc[1]", "out of range for float32"),
        ("op_desc 0 input_desc 1", ..., "op_desc[0]", "Mul: takes 2 inputs, but has 1"),
        ("op_desc 1 attr 0 value", [2], "op_desc[1]", "axis 2 is out of range for rank 2"),
        ("op_desc 1 attr 0 value", [1.5], "op_desc[1]", "'axis' must hold 64-bit integers"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_fault_is_placed(path, value, place, cause):
    error = refusal(changed(path, value))
    assert (error.place, error.kernel) == (place, "Fused_test")
    assert cause in error.cause


@pytest.mark.parametrize(
    ("name", "shapes", "attrs", "cause"),
    [
        ("Add", [[2, 3], [2]], {}, "shapes [2, 3] and [2] do not broadcast"),
        ("Reshape", [[5]], {}, "[5] has 5 elements, but [2, 3] has 6"),
        ("BroadcastTo", [[4, 2, 3]], {}, "does not broadcast to [2, 3]"),
        ("Transpose", [[3, 2]], {"perm": [0, 0]}, "not a permutation"),
        ("MatMul", [[2, 4], [5, 3]], {}, "cannot be multiplied"),
        ("Concat", [[1, 3], [1, 4]], {"axis": 0}, "cannot be joined along axis 0"),
        ("Slice", [[2, 3]], {"begin": [1, 0], "size": [2, 3]}, "outside an axis of 2"),
        ("Gather", [[2, 3], [2]], {}, "indices must be integers"),
        ("Tile", [[2, 3]], {}, "lacks its 'multiples'"),
        ("LayerNorm", [[2, 3], [3], [3]], {}, "has 3 outputs, but 1 are declared"),
    ],
)
def test_an_op_that_contradicts_itself(name, shapes, attrs, cause):
    s = Sketch()
    error = refusal(s.document(s.op(name, *map(s.input, shapes), shape=[2, 3], **attrs)))
    assert error.place == "op_desc[0]"
    assert cause in error.cause


def test_a_mismatch_in_a_vendors_layout_is_left_to_the_vendor():
    s = Sketch()
    assert "op_desc[0]" in s.parse(s.op("Neg", s.input([2, 3], layout="NC1HWC0"), shape=[7])).unsupported


def test_a_huge_value_is_not_quoted_whole():
    assert len(str(refusal(changed("op_desc", "x" * 10**6)))) < 200
    assert len(str(refusal(changed("output_desc 0 tensor_name", "x" * 10**6)))) < 500


def test_limits_on_size_and_op_count():
    assert "limit of 128 MiB" in refusal(bytes(MAX_BYTES + 1)).cause
    assert "the limit is 100,000" in refusal(changed("op_desc", [0] * (MAX_OPS + 1))).cause


def test_a_chain_of_10_000_ops_in_reverse_order_is_read():
    s = Sketch()
    x = s.input([4])
    for _ in range(10_000):
        x = s.op("Neg", x)
    s.ops.reverse()
    assert len(s.parse(x).graph.ops) == 10_000


def test_the_schema_looks_only_at_the_op_that_is_at_fault(monkeypatch):
    sketch = Sketch()
    x = sketch.input([2])
    for _ in range(2000):
        x = sketch.op("Neg", x)
    document = sketch.document(x)
    document["op_desc"][-1]["output_desc"][0]["shape"] = [1] * 33
    keywords, seen = jsonschema.Draft202012Validator.VALIDATORS, []
    follow = keywords["$ref"]
    monkeypatch.setitem(keywords, "$ref", lambda *arguments: seen.append(1) or follow(*arguments))
    with pytest.raises(DescriptionError, match=r"op_desc\[1999\].*33 dimensions; the limit is a rank of 32"):
        parse(json.dumps(document).encode())
    assert len(seen) < 10
