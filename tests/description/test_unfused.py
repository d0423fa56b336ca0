"""Rules and reference together, against real MindSpore with no fusion."""

import itertools
import json

import numpy as np
import pytest

from kbuild.description import parse
from kbuild.reference.evaluation import status_of
from tests.description.cases import CASES
from tests.support.single_ops import by_kbuild, by_mindspore, described, single

NAN, INF = np.nan, np.inf
EDGES = [
    NAN,
    INF,
    -INF,
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    -0.5,
    1.5,
    2.5,
    -2.5,
    0.1,
    3,
    -3,
    6,
    -7,
    300,
    -300,
    7e4,
    3e9,
    -3e9,
    1e19,
    3e19,
]
FLOATS = ("float16", "float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
EXACT_UNARY = "Abs Neg Sign Sqrt Reciprocal Square Floor Ceil Trunc Round ReLU IsNan IsInf IsFinite"
CLOSE_UNARY = "Rsqrt Exp Expm1 Log Log1p Tanh Erf Erfc Sin Cos Tan Asin ACos Atan Sinh Cosh Asinh Acosh Atanh"
ACTIVATIONS = "Sigmoid SiLU Softsign GeLU HSigmoid HSwish HShrink Elu ReLU6 Softplus FastGeLU"
GRADIENTS = "ReluGrad ReLU6Grad HSigmoidGrad HSwishGrad TanhGrad SoftplusGrad SiLUGrad"
BINARY = "Add Sub Mul Mod FloorMod TruncateMod Maximum Minimum Equal NotEqual Less LessEqual Greater GreaterEqual"


def all_pairs(values):
    return [x.flatten() for x in np.meshgrid(values, values)]


def float_edges(dtype):
    """Each op, and whether the results must be the same bit for bit."""
    with np.errstate(over="ignore"):
        x = np.array(EDGES).astype(dtype)
    a, b = all_pairs(x)
    yield from ((single(name, x), True) for name in EXACT_UNARY.split())
    yield from ((single(name, x), False) for name in CLOSE_UNARY.split())
    yield from ((single(name, x), False) for name in ACTIVATIONS.split() if dtype == "float32")
    yield from ((single(name, a, b), False) for name in GRADIENTS.split() if dtype == "float32")
    yield from ((single(name, a, b), True) for name in BINARY.split())
    yield from ((single(name, a, b), False) for name in ("Pow", "Atan2"))
    yield from ((single(name, a, b), True) for name in ("Div", "RealDiv", "FloorDiv"))
    for target in (*FLOATS, *INTEGERS, "uint16", "uint32", "uint64", "bool"):
        yield single("Cast", x, np.dtype(target)), True
    rows = np.array([*itertools.permutations([NAN, 1, 2]), [-INF] * 3, [INF] * 3, [-INF, NAN, -INF]], dtype)
    for name in ("ReduceMax", "ReduceMin", "ReduceSum"):
        yield from ((single(name, x, axes), True) for x in (rows, rows.T, rows[2:]) for axes in ((0,), (1,), ()))
    yield from ((single(name, rows, axis=1), True) for name in ("Argmax", "Argmin", "ArgMaxWithValue"))


def traps():
    """Calls whose bits are decided by the order in which MindSpore meets the elements, or by its precision."""
    random = np.random.default_rng(0)
    for shape, axes in (((5, 6), (1,)), ((5, 600), (1,)), ((600, 5), (0,)), ((9, 30, 8), (0, 2))):
        for name, other in (("ReduceMax", -1), ("ReduceMin", 1)):
            yield single(name, random.choice(np.float32([0, -0.0, other]), shape), axes)
    yield single("ArgMaxWithValue", random.choice(np.float32([0, -0.0, -1]), (20, 6)), axis=1)
    values = np.float32([NAN, NAN, -INF, -INF, -INF, INF, 0, -0.0, -1, 2, 3, np.finfo("f").min])
    for side, size, stride, mode in ((6, 2, 2, "valid"), (7, 3, 2, "same"), (8, 6, 1, "valid"), (9, 7, 2, "same")):
        window = {"kernel_size": size, "strides": stride, "pad_mode": mode}
        x, count = random.choice(values, (2, 9, side, side)), (side - size * (mode == "valid")) // stride + 1
        slopes = random.integers(1, 9, (2, 9, count, count)).astype("f")
        for image in (x, np.minimum(x, 0), np.where(x == x, -INF, x)):
            yield single("MaxPool", image, **window)
            yield single("MaxPoolGrad", image, slopes, slopes, **window)
    x = np.arange(12, dtype="f").reshape(4, 3)
    yield single("StridedSlice", x, (2, 1), (3, 3), (1, 1), begin_mask=1, shrink_axis_mask=1)
    rows = np.repeat(np.float32([[0.1], [-7.3], [98765.4], [3.3e7]]), 250, 1)
    yield single("LayerNorm", rows, np.ones(250, "f"), np.zeros(250, "f"), epsilon=1e3)


def index_calls():
    """Each op on each side of both ends of its range."""
    x = np.arange(12, dtype="f").reshape(4, 3)
    for index, dtype in itertools.product((-5, -4, -1, 3, 4), ("int32", "int64")):
        rows = np.array([0, index], dtype)
        yield single("Gather", x, rows, 0), (2, 3)
        yield single("Gather", x.T.copy(), np.tile(rows, (3, 1)), 1, batch_dims=1), (3, 2)
        yield single("GatherD", x, 0, np.tile(rows[:, None], 3)), (2, 3)
        yield single("GatherDGradV2", x, 0, np.tile(rows[:, None], 3), x[:2]), (4, 3)
        yield single("GatherNd", x, rows[:, None]), (2, 3)
        yield single("GatherNd", x.T.copy(), rows[None]), (1,)
        yield single("TensorScatterAdd", x, rows[:, None], x[:2]), (4, 3)
        yield single("UnsortedSegmentSum", x[:2], rows, 4), (4, 3)


def integer_edges(dtype):
    limits = np.iinfo(dtype)
    x = np.array([0, 1, 2, 3, 7, 31, 63, limits.max, *([-1, -2, -7, limits.min] if limits.min else [])], dtype)
    yield from (single(name, x) for name in ("Abs", "Neg", "Square"))
    yield from (single("Cast", x, np.dtype(target)) for target in (*FLOATS, "int8", "uint64", "bool"))
    yield from (single(name, *all_pairs(x)) for name in ("Add", "Mul", "Maximum"))
    # MindSpore goes through float64, which loses int64's ends, and the least value over -1 can trap.
    a, b = all_pairs(x[(x != limits.min) | (x == 0)] if dtype != "int64" else x[abs(x / 2) < 99])
    yield from (single(name, a, b) for name in ("Div", "RealDiv", "FloorDiv", "Mod", "FloorMod"))
    a, b = all_pairs(x[abs(x / 2) < 99])
    precise = (abs(a) < 3) | (b < 9) if dtype == "int64" else slice(None)
    yield single("Pow", a[precise], b[precise])


@pytest.fixture(scope="module")
def answers(any_mindspore_python, tmp_path_factory):
    ops = [(case.op, False) for case in CASES if case.on_cpu]
    ops += [pair for dtype in FLOATS for pair in float_edges(dtype)]
    ops += [(op, True) for dtype in INTEGERS for op in integer_edges(dtype)]
    ops.append((single("Cast", np.array([1 + 2**-11 + 2**-30]), np.dtype("float16")), True))  # rounded twice
    ops += [(op, op.name != "LayerNorm") for op in traps()]
    calls = [*ops, *index_calls()]
    found = list(
        zip(calls, by_mindspore(any_mindspore_python, [op for op, _ in calls], tmp_path_factory.mktemp("unfused")))
    )
    return found[: len(ops)], found[len(ops) :]


def differences(got, expected, exact):
    if expected.dtype.kind in "biu":
        return got != expected
    if exact:
        return ~((got == expected) & (np.signbit(got) == np.signbit(expected)) | np.isnan(got) & np.isnan(expected))
    slack = max(1e-4, 8 * np.finfo(expected.dtype).eps)
    return ~np.isclose(got, expected, rtol=slack, atol=1e-4, equal_nan=True)


def test_results_are_those_of_unfused_mindspore(answers):
    faults = []
    for (op, exact), results in answers[0]:
        label = f"{op.name} {op.attrs} on {[getattr(x, 'dtype', x) for x in op.operands]}"
        if isinstance(results, str):
            faults.append(f"{label}: {results[:200]}")
            continue
        for got, expected in zip(by_kbuild(op, results), results, strict=True):
            if got is not None and (wrong := differences(got.ravel(), expected.ravel(), exact)).any():
                operands = [x.ravel()[wrong][:4] for x in op.operands if np.size(x) == wrong.size]
                faults.append(f"{label}: {operands} give {got.ravel()[wrong][:4]}, not {expected.ravel()[wrong][:4]}")
    assert not faults, "\n".join(faults)


def test_a_call_fails_just_where_unfused_mindspore_raises(answers):
    for (op, shape), results in answers[1]:
        graph = parse(json.dumps(described(op, [np.zeros(shape, "f")])).encode()).graph
        has_failed = status_of(graph, [x for x in op.operands if isinstance(x, np.ndarray)])
        assert bool(has_failed) == isinstance(results, str), (op, results)
        if not has_failed:
            np.testing.assert_array_equal(by_kbuild(op, results)[0], results[0])
