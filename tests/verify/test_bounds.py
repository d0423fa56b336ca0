"""Bounds are sound: a kernel that uses all of its freedom, on a graph however ill-conditioned, is never wrong."""

import numpy as np
import pytest

from kbuild.description.builder import Builder
from kbuild.description.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, UINT64
from kbuild.description.graph import (
    ARITHMETIC,
    COMPARISONS,
    FLOAT_TESTS,
    REDUCTIONS,
    ROUNDING,
    TRANSCENDENTAL,
    Graph,
    Output,
)
from kbuild.reference import numpy_type
from kbuild.reference.elementwise import finished, is_approximated, unrounded
from kbuild.reference.evaluation import Results, compute, walk
from kbuild.verify import BY_THE_GRAPH, sample_inputs
from kbuild.verify.compare import compare, expect
from kbuild.verify.intervals.structured import term_count

SIDE = 12
UNARY = sorted({"Sqrt", "Abs", "Neg", "Sign", *TRANSCENDENTAL, *ROUNDING} - {"Atan2"})
ON_INTEGERS = sorted(ARITHMETIC - set(UNARY))
BINARY = sorted({"Atan2", *ON_INTEGERS} - {"FloorMod", "FloorDiv"})
EDGES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2, 0.5, np.pi / 2, np.pi, 1e-40, 88.7228, 2**31, 3e38, -3e38]


def random_graph(random):
    """Every tensor on the way is an output."""
    b = Builder()
    dtype = [FLOAT32, FLOAT32, FLOAT64, FLOAT16, BFLOAT16][random.integers(5)]
    inputs = [b.tensor((SIDE, SIDE), dtype) for _ in range(3)]
    # A value that is within its error of a whole number sits on every kind of step and pole.
    pool = [*inputs, b.apply("Log", b.apply("Exp", b.apply("Round", inputs[0])))]

    def pick(options):
        return options[random.integers(len(options))]

    def row_of(x):
        return b.cast(b.reshape(b.take(x, 0, range(1)), (SIDE,)), INT32)

    makers = [
        lambda x, y: b.apply(pick(UNARY), x),
        lambda x, y: b.apply(pick(UNARY), x),
        lambda x, y: b.apply(pick(BINARY), x, y),
        lambda x, y: b.apply(pick(BINARY), x, pick([y, x, 0, 1, -1, 2, 3, 0.5])),
        lambda x, y: b.apply("Mul", x, pick([1e6, 1e-30, np.pi / 2])),
        lambda x, y: b.select(b.apply(pick(sorted(COMPARISONS)), x, y), pick(pool), pick(pool)),
        lambda x, y: b.apply(pick(["And", "Or", "Xor"]), b.apply(pick(sorted(FLOAT_TESTS)), x), b.cast(y, BOOL)),
        lambda x, y: b.cast(x, pick([INT8, INT32, UINT64, FLOAT16, FLOAT64])),
        lambda x, y: b.apply(pick(ON_INTEGERS), b.cast(x, INT32), b.cast(y, INT32)),
        lambda x, y: b.reduce(pick(sorted(REDUCTIONS)), pick([x, b.cast(x, INT8)]), [1]),
        lambda x, y: b.scan(pick(["CumSum", "CumProd"]), x, 0, pick([False, True]), pick([False, True])),
        lambda x, y: b.apply("FloorDiv", b.widen(x), y),
        lambda x, y: b.matmul(x, y),
        lambda x, y: b.gather(x, row_of(y), pick([0, 1])),
        lambda x, y: b.scatter_add(x, row_of(y), pick(pool)),
        lambda x, y: b.take(b.pad(b.transpose(x, [1, 0]), [1, 0], [0, 0], 3), 0, range(SIDE)),
    ]  # fmt: skip
    for _ in range(8):
        made = pick(makers)(pick(pool[-3:]), pick(pool))
        pool.append(b.broadcast(b.cast(made, dtype), (SIDE, SIDE)))
    return Graph(tuple(inputs), tuple(b.ops), tuple(Output(op.output, op.output) for op in b.ops), {})


def erring(random):
    """Computes an op as a kernel might: functions up to 4 ulps off, and sums in their own type in any order."""

    def step(op, *operands):
        if is_approximated(op):
            epsilon = np.finfo(np.float64 if op.output.dtype == FLOAT64 else np.float32).eps
            return finished(
                op, unrounded(op, *operands) * (1 + random.integers(-4, 5, op.output.shape) * float(epsilon))
            )
        if op.name in ("ReduceSum", "ReduceProd", "MatMul"):
            terms = operands[0][:, None] * operands[1].T if op.name == "MatMul" else operands[0][:, None]
            combine = np.multiply if op.name == "ReduceProd" else np.add
            return combine.accumulate(terms[..., random.permutation(term_count(op))], -1, terms.dtype)[..., -1]
        return compute(op, *operands)

    return step


@pytest.mark.parametrize("edges", [False, True])
def test_no_right_kernel_is_found_wrong(edges):
    compared = total = 0
    for seed in range(250):
        random = np.random.default_rng(seed)
        graph = random_graph(random)
        inputs = sample_inputs(graph, seed)
        with np.errstate(all="ignore"):
            for x in inputs if edges else ():
                x.flat[random.integers(x.size, size=40)] = random.choice(EDGES, 40)
            outputs = walk(graph, inputs, lambda x: x, erring(random)).outputs
            stored = [x.astype(numpy_type(output.declared.dtype)) for x, output in zip(outputs, graph.outputs)]
        findings = compare(graph, expect(graph, inputs, BY_THE_GRAPH), Results(stored, {}))
        faults = [(op.name, finding.fault) for op, finding in zip(graph.ops, findings) if finding.fault]
        assert not faults, f"seed {seed}"
        compared += findings[-1].compared
        total += findings[-1].size
    assert compared > total / 2


def bounds_of(build, values):
    b = Builder()
    x = b.tensor(values.shape, FLOAT32)
    result = build(b, x)
    graph = Graph((x,), tuple(b.ops), (Output(result, result),), {})
    return expect(graph, [values.astype(np.float32)], BY_THE_GRAPH).outputs[0]


def test_the_bounds_on_a_softmax_are_tight():
    def softmax(b, x):
        powers = b.apply("Exp", b.apply("Sub", x, b.reduce("ReduceMax", x, [1])))
        return b.apply("Div", powers, b.reduce("ReduceSum", powers, [1]))

    low, high, unknown = bounds_of(softmax, np.random.default_rng(0).normal(size=(8, 1000)))
    assert unknown is None
    assert (high / low).max() < 1 + 1.2e-5


def test_a_comparison_that_could_go_either_way_does_not_blind_a_sum():
    def count(b, x):
        return b.reduce("ReduceSum", b.cast(b.apply("Greater", b.apply("Exp", x), 1), FLOAT32), [0])

    low, high, unknown = bounds_of(count, np.linspace(-1, 1, 1001))
    assert (round(low[0]), round(high[0]), unknown) == (500, 501, None)
