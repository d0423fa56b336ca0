"""The graph engine's types, formats and shapes, carried through a description."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kbuild.ascend.inference import Inference
from kbuild.ascend.offers import MAX_COMBINATIONS, offers
from kbuild.ascend.tensors import EngineError
from kbuild.description import parse
from kbuild.reference import evaluate
from tests.support.describe import Sketch
from tests.support.vendor import engine_argument, engine_arguments, scaled_sum

NZ = "FRACTAL_NZ"


def inferred(text, *arguments):
    return Inference(parse(text), arguments).document("kernel")


def combinations(text):
    answer = offers(Inference(parse(text), engine_arguments(json.loads(text))))
    columns = [zip(tensor["dtype"].split(","), tensor["format"].split(",")) for tensor in answer.values()]
    return list(zip(*columns))


def pack(x, layout):
    if layout != NZ:
        return x
    x = np.atleast_2d(x)
    x = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -extent % 16) for extent in x.shape[-2:]], constant_values=0)
    blocks = x.reshape(*x.shape[:-2], x.shape[-2] // 16, 16, x.shape[-1] // 16, 16)
    return np.moveaxis(blocks, -2, -4)


@st.composite
def graphs(draw):
    sketch = Sketch("Fused_random", "aicore")
    x = sketch.input(draw(st.sampled_from([(32, 48), (2, 32, 16), (5, 32), (7, 3), (48,)])))
    for kind in draw(
        st.lists(st.sampled_from(["Neg", "Mul", "Add", "ReduceSum", "Cast", "Tile"]), min_size=1, max_size=4)
    ):
        shape = x["shape"]
        if kind == "Mul":
            x = sketch.op(kind, x, sketch.constant(2.0, x["data_type"]))
        elif kind == "Add":
            other = draw(st.sampled_from([shape, shape[-1:], shape[-2:], [*shape[:-1], 1], [1]]))
            x = sketch.op(kind, x, sketch.input(other, x["data_type"]))
        elif kind == "ReduceSum":
            axis, keeps = draw(st.integers(-len(shape), -1)), draw(st.booleans())
            result = np.empty(shape).sum(axis, keepdims=keeps).shape or (1,)
            x = sketch.op(kind, x, sketch.constant([axis], "int64"), shape=result, keep_dims=keeps)
        elif kind == "Tile":
            x = sketch.op(kind, x, sketch.constant([2] + [1] * len(shape), "int64"), shape=[2, *shape])
        else:
            x = sketch.op(kind, x, dtype="float16" if kind == "Cast" else None)
    return sketch.text(x)


@settings(max_examples=150)
@given(graphs())
def test_every_offer_computes_what_the_description_does(text):
    original = parse(text)
    shapes = [tensor.shape for tensor in (*original.graph.inputs, original.graph.outputs[0].declared)]
    values = [np.random.default_rng(0).integers(-2, 3, shape) for shape in shapes[:-1]]
    plain = [x.astype(tensor.dtype.name) for x, tensor in zip(values, original.graph.inputs)]
    (expected,) = evaluate(original.graph, plain).outputs
    offered = [row for row in combinations(text) if all(layout in ("ND", NZ) for _, layout in row)]
    assert offered
    for row in offered:
        document = inferred(text, *(engine_argument(shape, *choice) for shape, choice in zip(shapes, row)))
        inputs = [pack(x, layout).astype(dtype) for x, (dtype, layout) in zip(values, row)]
        (found,) = evaluate(parse(json.dumps(document).encode()).graph, inputs).outputs
        dtype, layout = row[-1]
        assert found.dtype == dtype
        real = pack(np.ones(expected.shape, bool), layout)
        np.testing.assert_allclose(found[real], pack(expected, layout)[real], rtol=2e-3)


def product(**top_level):
    sketch = Sketch("Fused_MatMul", "aicore", **top_level)
    a, b = sketch.input([40, 32], "float16"), sketch.input([64, 32], "float16")
    return sketch.text(sketch.op("MatMul", a, b, shape=[40, 64], transpose_a=False, transpose_b=True))


def test_a_product_is_packed_and_on_910b_gives_float32():
    text = product(target_info={"arch": "Ascend910B2"})
    assert combinations(text) == [(("float16", NZ), ("float16", NZ), ("float32", NZ))]
    operands = [engine_argument(shape, "float16", NZ) for shape in ([40, 32], [64, 32])]
    document = inferred(text, *operands, engine_argument([40, 64], "float", NZ))
    (output,) = document["output_desc"]
    assert (output["shape"], output["ori_shape"], output["data_type"]) == ([4, 3, 16, 16], [40, 64], "float32")
    attrs = {attr["name"]: attr["value"] for attr in document["op_desc"][0]["attr"]}
    assert (attrs["left_format"], attrs["right_format"], attrs["dst_type"]) == (NZ, NZ, "float32")
    assert (document["op"], document["backend"]) == ("kernel", "GE")
    assert combinations(product(enable_cce_lib=True))[0] == (("float16", "ND"),) * 3


def test_unknown_dimensions_take_the_engines_values():
    sketch = Sketch("Fused_dynamic", "aicore")
    x = sketch.op("ExpandDims", sketch.input([-1, 6]), sketch.constant([0], "int64"), shape=[1, -1, 6])
    x = sketch.op("BroadcastTo", x, sketch.constant([2, -1, 6], "int64"), shape=[2, -1, 6])
    x = sketch.op("Transpose", x, sketch.constant([1, 0, 2], "int64"), shape=[-1, 2, 6])
    x = sketch.op("Reshape", x, sketch.constant([-1, 1, 4], "int64"), shape=[-1, 1, 4])
    x = sketch.op("Squeeze", x, sketch.constant([1], "int64"), shape=[-1, 4])
    x = sketch.op("ReduceMax", x, sketch.constant([-1], "int64"), shape=[-1], keep_dims=False)
    document = inferred(sketch.text(x), engine_argument([5, 6]), engine_argument([15]))
    shapes = [op["output_desc"][0]["shape"] for op in document["op_desc"]]
    assert shapes == [[1, 5, 6], [2, 5, 6], [5, 2, 6], [15, 1, 4], [15, 4], [15]]
    assert parse(json.dumps(document).encode()).graph


def test_the_engines_int8_is_a_bool_and_its_empty_shape_a_scalar():
    sketch = Sketch("Fused_Select", "aicore")
    x = sketch.op("Select", sketch.input([1], "bool"), sketch.input([1]), sketch.constant(1.0), dtype="float32")
    document = inferred(sketch.text(x), *(engine_argument([], dtype) for dtype in ("int8", "float16", "float16")))
    operands = [(group[0]["data_type"], group[0]["shape"]) for group in document["op_desc"][0]["input_desc"]]
    assert operands == [("bool", [1]), ("float16", [1]), ("float16", [1])]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([engine_argument([4])] * 2, "2 inputs and 1 outputs, but the engine passed 2"),
        ([engine_argument([4]), None, engine_argument([4])], "needs a shape, a format and a dtype"),
        ([engine_argument([4]), engine_argument([5]), engine_argument([4])], r"op_desc\[0\]: Add: .* do not broadcast"),
        ([*[engine_argument([4])] * 2, engine_argument([4], "float16")], r"give float32 \[4\] .* expects float16"),
        ([*[engine_argument([4])] * 2, engine_argument([3])], r"expects float32 \[3\]"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(arguments, message):
    with pytest.raises(EngineError, match=message):
        inferred(scaled_sum(), *arguments)


@pytest.mark.parametrize("joined", [True, False])
def test_many_branches_neither_hang_nor_flood(joined):
    sketch = Sketch("Fused_wide", "aicore")
    branches = [sketch.op("Neg", sketch.input([32])) for _ in range(40)]
    outputs = [sketch.op("AddN", *branches)] if joined else branches
    assert len(combinations(sketch.text(*outputs))) == (8 if joined else MAX_COMBINATIONS**2)
