"""Graphs in the shape of models give the reference's results, and reach every part of the compiler."""

import json

import pytest

from kbuild.compiler.cpu.costs import cost_model
from kbuild.compiler.cpu.schedules import NAMES
from kbuild.compiler.ir.stages import Routine, Tiled, body_of, writes_in_place
from kbuild.compiler.passes.lower import lower
from kbuild.compiler.passes.rewrite import rewrite
from kbuild.compiler.passes.staging import plan_stages
from tests.support.attention import attention
from tests.support.describe import Sketch
from tests.support.model_graphs import model_description
from tests.support.native import HOST, assert_right, files_of, runnable

# The seed, the layers, and a factor for the rows. Tiles need many rows.
DEEP = [(seed, 10, 1) for seed in range(6)]
TALL = [(seed, 3, 32) for seed in range(10, 22)]


def description_of(seed, layers, scale):
    return model_description(seed, layers, scale=scale)


@pytest.mark.parametrize("case", DEEP + TALL, ids=str)
def test_models(case):
    assert assert_right(description_of(*case)).status == "verified"


@pytest.mark.parametrize("cpu", ("x86-64-v2", "x86-64-v3"))
@pytest.mark.thorough(cpu="x86-64-v2")
def test_narrower_vectors(cpu):
    for case in TALL[:4]:
        assert assert_right(description_of(*case), runnable(cpu)).status == "verified"


def test_the_models_cover_what_they_should():
    descriptions = [description_of(*case) for case in DEEP + TALL]
    names = {op["name"] for description in descriptions for op in description.document["op_desc"]}
    assert {"BatchMatMul", "Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter", "Softmax", "Assign"} <= names
    assert max(len(description.document["op_desc"]) for description in descriptions) > 200
    plans = [plan_stages(lower(rewrite(description.graph)), cost_model(HOST)) for description in descriptions]
    stages = [stage for plan in plans for level in plan.levels for stage in level]
    tiled = [part for stage in stages if isinstance(stage, Tiled) for part in body_of(stage)]
    assert any(isinstance(part, Routine) and part.epilogue for part in tiled)
    assert any(not isinstance(part, Routine) and part.reductions for part in tiled)
    assert any(map(writes_in_place, stages))


def scans_and_scatters():
    sketch = Sketch()
    summed = sketch.op("CumSum", sketch.input([300, 3]), axis=0)
    shifted = sketch.op("Add", summed, sketch.input([3]))
    return sketch.parse(
        sketch.op("UnsortedSegmentSum", shifted, sketch.input([300], "int32"), shape=[9, 3], num_segments=9)
    )


def long_attention():
    sketch, results = attention([1, 1, 512, 4])
    return sketch.parse(*results)


@pytest.mark.parametrize("schedule", sorted(set(NAMES) - {"convolution"}))  # that one has `test_products.py`
def test_each_schedule_is_right_in_graphs_that_use_it(schedule):
    descriptions = [
        scans_and_scatters(),
        long_attention(),
        *(model_description(seed, 2, True, 32) for seed in range(30, 40)),
    ]
    using = (x for x in descriptions if schedule in json.loads(files_of(x, HOST, schedule)[".json"])["schedules"])
    assert (description := next(using, None)), "add a graph that this schedule fits"
    assert assert_right(description, HOST, schedule).status == "verified"
