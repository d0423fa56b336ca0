"""kbuild's answer to `op_select_format`, beside that of MindSpore's own `custom.py`."""

import json
import os
import subprocess

import numpy as np
import pytest

from kbuild.ascend.inference import Inference
from kbuild.ascend.offers import offers
from tests.support.describe import Sketch
from tests.support.vendor import cann_environment, engine_arguments, mindspore_scripts

NZ = "FRACTAL_NZ"


@pytest.fixture
def answers(mindspore_python, tmp_path):
    def both(sketch, *outputs):
        (tmp_path / "k.info").write_bytes(sketch.text(*outputs))
        arguments = engine_arguments(sketch.document(*outputs))
        script = f"import custom; print(custom.op_select_format(*{arguments!r}, {str(tmp_path / 'k.info')!r}))"
        theirs = subprocess.check_output(
            [mindspore_python, "-Bc", script],
            cwd=mindspore_scripts(mindspore_python),
            env=os.environ | cann_environment(),
        )
        return offers(Inference(sketch.parse(*outputs), arguments)), json.loads(theirs)

    return both


@pytest.mark.parametrize(
    ("left", "right"),
    [([7], [7]), ([7], [1]), ([32, 48], [48]), ([5, 48], [48]), ([48], [5, 48]), ([32, 1], [32, 48]),
     ([2, 16, 16], [16, 16]), ([32, 1], [1, 48])],
)  # fmt: skip
def test_broadcasts_agree(answers, left, right):
    sketch = Sketch("Fused_broadcast", "aicore")
    x = sketch.op("Sub", sketch.input(left), sketch.input(right), shape=np.broadcast_shapes(left, right))
    ours, theirs = answers(sketch, sketch.op("Reciprocal", x), sketch.op("Exp", sketch.input([3], "float16")))
    assert ours == theirs


@pytest.mark.parametrize(("dtype", "axis", "factor"), [("float16", 0, 2.0), ("float32", 0, 1e6), ("int32", -1, 2)])
def test_reductions_and_constants_agree(answers, dtype, axis, factor):
    sketch = Sketch("Fused_reduce", "aicore")
    x = sketch.op("Mul", sketch.input([16, 16, 16], dtype), sketch.constant(factor, dtype))
    total = sketch.op("ReduceSum", x, sketch.constant([axis], "int64"), shape=[16, 16], keep_dims=False)
    ours, theirs = answers(sketch, total, sketch.op("Add", sketch.input([4]), sketch.constant(float(factor))))
    assert ours == theirs


@pytest.mark.parametrize("top_level", [{}, {"target_info": {"arch": "Ascend910B2"}}, {"enable_cce_lib": True}])
def test_products_agree(answers, top_level):
    sketch = Sketch("Fused_MatMul_Add", "aicore", **top_level)
    x = sketch.input([32, 32], "float16")
    x = sketch.op("MatMul", x, sketch.input([32, 32], "float16"), transpose_a=False, transpose_b=False)
    ours, theirs = answers(sketch, sketch.op("Add", x, sketch.input([32], "float16")))
    assert ours == theirs


def test_differs_where_mindspore_offers_a_packed_result_of_a_plain_broadcast(answers):
    sketch = Sketch("Fused_BroadcastTo_Neg", "aicore")
    x = sketch.op("BroadcastTo", sketch.input([1]), sketch.constant([32, 32], "int64"), shape=[32, 32])
    ours, theirs = answers(sketch, sketch.op("Neg", x))
    assert NZ in theirs["output0"]["format"]
    assert ours["output0"] == {"name": "y0", "dtype": "float32,float16", "format": "ND,ND"}


def test_differs_where_mindspore_drops_a_products_float32_result(answers):
    sketch = Sketch("Fused_MatMul", "aicore")
    x, y = sketch.input([32, 32], "float16"), sketch.input([32, 32], "float16")
    ours, theirs = answers(sketch, sketch.op("MatMul", x, y, dtype="float32", transpose_a=False, transpose_b=False))
    assert ours["input0"] == theirs["input0"]
    assert (ours["output0"]["dtype"], theirs["output0"]["dtype"]) == ("float32,float32", "float16,float32")
