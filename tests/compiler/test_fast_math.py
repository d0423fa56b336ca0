"""`--fast-math`."""

import json

import numpy as np
import pytest

from kbuild.compiler.llvm.math import FAST_FUNCTIONS
from kbuild.verify import verify
from tests.support.describe import Sketch
from tests.support.math_kernels import kernel
from tests.support.math_truth import errors, random_inputs, special_inputs, truth
from tests.support.model_graphs import model_description
from tests.support.native import HOST, files_of, results_of, runnable
from tests.support.random_graphs import random_description

FAST = HOST._replace(fast_math=True)


@pytest.mark.parametrize("name", FAST_FUNCTIONS)
def test_the_short_functions_keep_their_edge_values_and_their_bound(name):
    for operands in (special_inputs(name, np.float32), random_inputs(name, np.float32, 100_000, 0)):
        assert errors(kernel(name, "float", FAST)(*operands), truth(name, operands)).max() < 128


def test_graphs_verify_under_their_stated_numerics():
    descriptions = [
        *(random_description(seed, 2000) for seed in range(60)),
        *(model_description(n, 3) for n in range(6)),
    ]
    verdicts = [verify(description, files_of(description, FAST)) for description in descriptions]
    assert [verdict for verdict in verdicts if verdict.status == "wrong"] == []
    assert json.loads(files_of(descriptions[0], FAST)[".json"])["numerics"] == "fast"


def test_only_fast_math_contracts():
    cpu, sketch = runnable("x86-64-v3"), Sketch()
    x = sketch.input([16])
    description = sketch.parse(sketch.op("Sub", sketch.op("Mul", x, x), sketch.constant(1 + 2**-11)))
    values = np.full(16, 1 + 2**-12, np.float32)
    assert results_of(description, values, cpu=cpu).outputs[0][0] == 0
    assert results_of(description, values, cpu=cpu._replace(fast_math=True)).outputs[0][0] == 2**-24
