"""`verify` on graphs that are too deep for intervals: right kernels, and seeded mutants of them."""

import copy
import json
import random
from collections import Counter

import numpy as np
import pytest

from kbuild.description import parse
from kbuild.reference import evaluate
from kbuild.verify import sample_inputs, verify
from tests.support.describe import Sketch
from tests.support.model_graphs import model_description, transformer_description
from tests.support.native import files_of

OTHER_OPERATOR = {"Add": "Sub", "Sub": "Add", "Mul": "Add", "Tanh": "Softsign", "GeLU": "SiLU", "SiLU": "FastGeLU"}
OTHER_OPERATOR |= {"ReLU": "Abs", "ReduceSum": "ReduceMax", "MaxPool": "AvgPool", "Softmax": "Sigmoid"}


def spliced(document, position, change):
    """Puts `change(sketch, result)` in the place of one op's result."""
    sketch, (result,) = Sketch(), document["op_desc"][position]["output_desc"]
    sketch._numbers = iter(range(10**6, 10**7))
    original = result | {"tensor_name": "before_the_fault"}
    change(sketch, original)
    sketch.ops[-1]["output_desc"], document["op_desc"][position]["output_desc"] = [result], [original]
    document["op_desc"] += sketch.ops


def values(document):
    return [n for n, op in enumerate(document["op_desc"]) if op["name"] != "Assign"]


def operator(document, chance):
    op = chance.choice([op for op in document["op_desc"] if op["name"] in OTHER_OPERATOR])
    op["name"] = OTHER_OPERATOR[op["name"]]


def constant(document, chance):
    factor = chance.choice((1.003, 1.02, 0.5))
    spliced(document, chance.choice(values(document)), lambda s, x: s.op("Mul", x, s.constant(factor)))


def index(document, chance):
    """The last axis of one tensor is read one element off."""

    def rolled(s, x):
        length = x["shape"][-1]
        return s.op("Gather", x, s.constant([*range(1, length), length - 1], "int32"), axis=-1)

    spliced(document, chance.choice(values(document)), rolled)


def edge_tile(document, chance):
    """The corner of one tensor is left at zero."""

    def cut(s, x):
        mask = np.ones(x["shape"])
        mask[(-1,) * (mask.ndim - 1) + (slice(-chance.randint(1, 3), None),)] = 0
        return s.op("Mul", x, s.constant(mask.ravel().tolist(), shape=x["shape"]))

    spliced(document, chance.choice(values(document)), cut)


def scaled_output(document, chance):
    names = {x["tensor_name"] for x in document["output_desc"]}
    outputs = [n for n in values(document) if document["op_desc"][n]["output_desc"][0]["tensor_name"] in names]
    spliced(document, chance.choice(outputs), lambda s, x: s.op("Mul", x, s.constant(0.99)))


def difference(graph, other):
    """The largest, as a share of its result's root mean square, on inputs that the verifier does not use."""
    inputs = sample_inputs(graph, seed=99)
    results = [
        [*(x for x in y.outputs if x is not None), *map(y.written.get, sorted(y.written))]
        for y in (evaluate(graph, inputs), evaluate(other, inputs))
    ]
    return max(np.abs(a - b).max() / np.sqrt(np.mean(np.square(a, dtype=float))) for a, b in zip(*results))


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.thorough) for first in range(6, 48, 6))])
def test_no_mutant_is_verified(first):
    verdicts = Counter()
    for seed in range(first, first + 6):
        description, chance = model_description(seed, layers=1 + seed % 12), random.Random(seed)
        assert verify(description, files_of(description)) == ("verified", ""), seed
        for mutate in (operator, constant, index, edge_tile, scaled_output):
            document = copy.deepcopy(description.document)
            mutate(document, chance)
            mutant = parse(json.dumps(document).encode())
            if difference(description.graph, mutant.graph) > 1e-3:
                verdicts[verify(description, files_of(mutant)).status, seed, mutate.__name__] += 1
    assert len(verdicts) >= 20 and [key for key in verdicts if key[0] != "wrong"] == []


def test_a_transformer_of_12_layers_is_verified():
    description = transformer_description(12)
    assert verify(description, files_of(description)) == ("verified", "")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("factor", [1, 0.99, 0.5, 0])
def test_six_layers_whose_output_is_scaled(dtype, factor):
    def layers(scale):
        s = Sketch()
        x = s.input([16, 256], dtype)
        for _ in range(6):
            x = s.op("Tanh", s.op("MatMul", x, s.input([256, 256], dtype)))
        return s.parse(s.op("Mul", x, s.constant(scale, dtype)))

    status = verify(layers(1), files_of(layers(factor))).status
    assert status == "verified" if factor == 1 else status == "wrong" or (status, factor) == ("not verified", 0.99)
    assert status != "not verified" or "16" in dtype


def test_sample_inputs_keep_a_deep_graph_in_range():
    graph = transformer_description(12).graph
    (result,) = evaluate(graph, sample_inputs(graph)).outputs
    assert 0.5 < result.std(0).mean() < 1e4
