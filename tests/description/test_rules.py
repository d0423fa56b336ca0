"""The compiler and the reference share the rules, so only these tests would notice a wrong one."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from kbuild.description import parse
from kbuild.description.errors import DescriptionError
from kbuild.description.rules import RULES
from kbuild.reference import evaluate
from tests.description.cases import CASES, convolve, floats
from tests.description.graph_cases import GRAPH_CASES
from tests.support.describe import Sketch
from tests.support.single_ops import by_kbuild, single

NZ, PLAIN = "FRACTAL_NZ", "DefaultFormat"
RANDOM_OPS = ("StandardNormal", "Dropout", "UniformReal", "CudnnUniformReal")


def assert_close(got, expected):
    assert (got.dtype, got.size) == (expected.dtype, expected.size)
    np.testing.assert_allclose(got.reshape(expected.shape), expected, rtol=2e-5, atol=2e-5)


def fractal(x, block=4):
    *batch, rows, columns = x.shape
    result = np.zeros((*batch, -(-columns // block), -(-rows // block), block, block), x.dtype)
    for i, j in np.ndindex(rows, columns):
        result[..., j // block, i // block, i % block, j % block] = x[..., i, j]
    return result


@pytest.mark.parametrize("case", CASES + GRAPH_CASES, ids=lambda case: case.op.name)
def test_a_rule_gives_what_its_formula_gives(case):
    pairs = [pair for pair in zip(by_kbuild(case.op, case.expected), case.expected, strict=True) if pair[0] is not None]
    assert pairs
    for got, expected in pairs:
        assert_close(got, expected)


def test_every_rule_has_a_case():
    assert {case.op.name for case in CASES + GRAPH_CASES} | {"TransData", *RANDOM_OPS} == set(RULES)


@pytest.mark.parametrize("name", RANDOM_OPS)
def test_a_random_op_is_left_to_other_backends(name):
    s = Sketch()
    description = s.parse(s.op(name, s.input([4])))
    assert description.graph is None
    assert "draws random numbers" in description.unsupported


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_formula_on_16_bit_floats_is_rounded_once(dtype):
    x = floats(500).astype(dtype)
    (got,) = by_kbuild(single("Sigmoid", x), [x])
    assert np.mean(got == (1 / (1 + np.exp(-x.astype(np.float64)))).astype(dtype)) > 0.99


def test_layouts_are_changed():
    matrix, image = floats(2, 6, 9), floats(2, 3, 4, 5)
    changes = [
        (matrix, PLAIN, fractal(matrix), NZ),
        (fractal(matrix), NZ, matrix, PLAIN),
        (image, "NCHW", np.moveaxis(image, 1, 3), "NHWC"),
        (image, "NHWC", np.moveaxis(image, 3, 1), PLAIN),
    ]
    for x, source, expected, target in changes:
        assert_close(*by_kbuild(single("TransData", x), [expected], [source, target]), expected)


@pytest.mark.parametrize("shape", [(12,), (1, 12), (8, 1), (8, 12), (1,)])
def test_a_plain_operand_broadcasts_against_a_fractal_one(shape):
    matrix, other = floats(8, 12), floats(*shape)
    expected = fractal(matrix - other)
    assert_close(*by_kbuild(single("Sub", fractal(matrix), other), [expected], [NZ, PLAIN, NZ]), expected)


def test_fractal_matrices_are_multiplied():
    a, b, bias = floats(7, 6), floats(12, 7), floats(12)
    op = single("MatMul", fractal(a), fractal(b), bias, transpose_a=True, transpose_b=True)
    expected = fractal(np.pad(a, [(0, 0), (0, 2)]).T @ b.T + bias)
    assert_close(*by_kbuild(op, [expected], [NZ, NZ, PLAIN, NZ]), expected)


@pytest.mark.parametrize("columns", [5, 24, 53])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_packed_matrix_is_read_in_panels(columns, transposed):
    a, b = floats(3, 7), floats(7, columns)
    packed = np.concatenate([b[:, start : start + 24].ravel() for start in range(0, columns, 24)])
    op = single("MatMul", a, packed.reshape(b.T.shape if transposed else b.shape), pack_b=True, transpose_b=transposed)
    assert_close(*by_kbuild(op, [a @ b]), a @ b)


def test_a_convolution_with_channels_last():
    image, weights = floats(2, 3, 7, 8), floats(5, 3, 2, 3)
    expected = np.moveaxis(convolve(image, weights, (2, 1), pads=(1, 0, 0, 2)), 1, 3).astype(np.float32)
    operands = (np.moveaxis(x, 1, 3) for x in (image, weights))
    op = single("Conv2D", *operands, stride=[1, 1, 2, 1], pad_list=[1, 0, 0, 2])
    assert_close(*by_kbuild(op, [expected], ["NHWC"] * 3), expected)


def test_a_call_that_fails_touches_no_element_out_of_range():
    x = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    pairs, rows = np.array([[0, 3], [1, -1], [1, 2]], np.int32), np.array([2, -3, -1], np.int32)
    cases = [
        (single("Gather", x, rows, 0), [[0, 0, 0], [0, 0, 0], [4, 5, 6]]),
        (single("GatherNd", x, pairs), [0, 0, 6]),
        (single("TensorScatterAdd", x, pairs, x[0]), [[1, 2, 3], [4, 5, 9]]),
        (single("UnsortedSegmentSum", x[0], rows + 1, 2), [3, 0]),
    ]
    for op, values in cases:
        expected = np.array(values, np.float32)
        assert_close(*by_kbuild(op, [expected]), expected)


def test_the_manual_lists_every_op_and_its_example_is_sound():
    manual = (Path(__file__).parents[2] / "docs/descriptions.md").read_text()
    assert set(RULES) <= set(re.findall(r"`(\w+)`", manual))
    assert parse(manual.split("```json")[1].split("```")[0].encode()).graph


@pytest.mark.parametrize(("process", "mode", "row"), [("cpu", "same", 9), ("cpu", 1, 9), ("cuda", "same", 4)])
def test_same_padding_follows_the_sizes_on_the_cpu_and_the_list_elsewhere(process, mode, row):
    s = Sketch(process=process)
    attrs = {"pad_mode": mode, "pad_list": [1, 1, 1, 1], "stride": [1, 1, 2, 2]}
    graph = s.parse(s.op("Conv2D", s.input([1, 1, 8, 8]), s.input([1, 1, 3, 3]), shape=[1, 1, 4, 4], **attrs)).graph
    (result,) = evaluate(graph, [np.ones(x.shape, "f") for x in graph.inputs]).outputs
    assert result[0, 0, 0].tolist() == {9: [9, 9, 9, 6], 4: [4, 6, 6, 6]}[row]


@pytest.mark.parametrize(("bounds", "masks"), [((0, 2, 1), {}), ((4, 9, 1), {}), ((9, 10, 1), {"shrink_axis_mask": 1})])
def test_the_gradient_of_a_slice_must_fit_its_bounds(bounds, masks):
    op = single("StridedSliceGrad", np.ones(1 if masks else 3, np.float32), (6,), *((n,) for n in bounds), **masks)
    with pytest.raises(DescriptionError, match="bounds do not pick"):
        by_kbuild(op, [np.zeros(6, np.float32)])


@pytest.mark.parametrize(("last", "looks"), [("Exp", False), ("Neg", True)])
def test_a_maximum_looks_for_its_first_zero_only_where_the_sign_could_show(last, looks):
    s = Sketch()
    x = s.input((4, 300))
    centred = s.op("Sub", x, s.op("ReduceMax", x, shape=(4, 1), axis=[1]))
    assert any(op.name == "IsMinusZero" for op in s.parse(s.op(last, centred)).graph.ops) == looks
