"""Primitives on their own, at values that rules keep from them or that MindSpore leaves undefined."""

import ml_dtypes
import numpy as np
import pytest

from kbuild.description.builder import Builder
from kbuild.description.dtypes import BFLOAT16, DTYPES, FLOAT16, UINT64
from kbuild.description.graph import Graph, Output
from kbuild.reference import evaluate

NAN, INF, LEAST = np.nan, np.inf, -(2**31)


def result_of(build, *arrays):
    b = Builder()
    inputs = tuple(b.tensor(x.shape, DTYPES[x.dtype.name]) for x in arrays)
    result = build(b, *inputs)
    return evaluate(Graph(inputs, tuple(b.ops), (Output(result, result),), {}), arrays).outputs[0]


@pytest.mark.parametrize(
    ("name", "dtype", "left", "right", "expected"),
    [
        ("Div", "int32", [7, -7, 7, LEAST], [2, 2, 0, -1], [3, -3, 0, LEAST]),
        ("FloorDiv", "int32", [7, -7, 7, LEAST], [2, 2, 0, -1], [3, -4, 0, LEAST]),
        ("Mod", "int32", [7, -7, 7, LEAST], [-2, 2, 0, -1], [1, -1, 0, 0]),
        ("FloorMod", "int32", [7, -7, 7, LEAST], [-2, 2, 0, -1], [-1, 1, 0, 0]),
        ("Div", "uint64", [2**64 - 1, 5], [1, 0], [2**64 - 1, 0]),
        ("Pow", "int8", [2, 1, -1, -1, 0, 3, -128], [-1, -5, -3, -2, -1, 5, -2], [0, 1, -1, 1, 0, -13, 0]),
        ("Maximum", "float32", [NAN, 1], [1, NAN], [1, NAN]),
        ("Minimum", "float32", [NAN, 1], [1, NAN], [1, NAN]),
        ("Add", "float16", [2048, 60000], [1, 60000], [2048, INF]),
    ],
)
def test_a_binary_primitive(name, dtype, left, right, expected):
    got = result_of(lambda b, x, y: b.apply(name, x, y), np.array(left, dtype), np.array(right, dtype))
    np.testing.assert_array_equal(got, np.array(expected, dtype), strict=True)


def test_16_bit_floats_round_after_each_op():
    x = np.array([256], ml_dtypes.bfloat16)
    assert result_of(lambda b, x: b.apply("Add", b.apply("Add", x, 1), 1), x) == 256


def test_casts_to_16_bit_floats_go_through_float32():
    assert result_of(lambda b, x: b.cast(x, FLOAT16), np.array([1 + 2**-11 + 2**-30])) == 1
    assert result_of(lambda b, x: b.cast(x, BFLOAT16), np.array([2**30 + 2**22 + 1], np.int32)) == 2**30


def test_the_upper_half_of_uint64_is_reached():
    got = result_of(lambda b, x: b.cast(x, UINT64), np.array([1e19, -1, NAN, 1e20]))
    assert got.tolist() == [10**19, 2**64 - 1, 2**63, 0]


@pytest.mark.parametrize(
    ("name", "dtype", "identity"),
    [
        ("ReduceSum", "float32", 0),
        ("ReduceProd", "int32", 1),
        ("ReduceMax", "float32", -INF),
        ("ReduceMin", "uint8", 255),
        ("ReduceMax", "bool", False),
        ("ReduceMin", "bool", True),
    ],
)
def test_an_empty_reduction_gives_its_identity(name, dtype, identity):
    assert result_of(lambda b, x: b.reduce(name, x, [0]), np.zeros((0, 2), dtype)).tolist() == [[identity] * 2]


def test_a_long_sum_is_accurate():
    x = np.full((2**20, 2), 0.1, np.float32)
    assert (result_of(lambda b, x: b.reduce("ReduceSum", x, [0]), x) == np.float32(0.1) * 2**20).all()
