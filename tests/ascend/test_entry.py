"""The generated `custom.py`, imported by MindSpore's Python, which does not have kbuild."""

import hashlib
import json
import os
import subprocess

import pytest

from kbuild.cli import execute
from tests.support.describe import Sketch
from tests.support.vendor import cann_environment, engine_argument, scaled_sum


@pytest.fixture
def engine(mindspore_python, tmp_path):
    """Calls a function of `custom.py` as the graph engine does, and returns its result or its `RuntimeError`."""
    execute(["gen-op-info", str(tmp_path / "config"), str(tmp_path / "dsl")])
    (tmp_path / "op.info").write_bytes(scaled_sum(shape=(64, 512)))

    def call(function, *arguments, **variables):
        script = f"""
import importlib.util, sys
assert not importlib.util.find_spec("kbuild")
sys.path.insert(0, "dsl")
import custom
from tbe.common.buildcfg import build_config
with build_config(kernel_meta_parent_dir="built"):
    try:
        print(custom.{function}(*{arguments!r}))
    except RuntimeError as error:
        print("RuntimeError:", error)
"""
        environment = os.environ | cann_environment() | variables
        return subprocess.check_output([mindspore_python, "-c", script], cwd=tmp_path, env=environment, text=True)

    return call


def counting_ccec(folder, ending='exec ccec "$@"'):
    (folder / "bin").mkdir()
    (folder / "bin/ccec").write_text(f'#!/bin/sh\necho >>"{folder}/calls"\nPATH=${{PATH#*:}}\n{ending}\n')
    (folder / "bin/ccec").chmod(0o755)
    return {"PATH": f"{folder / 'bin'}:{cann_environment()['PATH']}"}


def test_it_builds_for_the_engines_choice_and_caches(engine, tmp_path):
    answer = json.loads(engine("op_select_format", *[engine_argument([64, 512])] * 3, "op.info"))
    assert ("float16", "FRACTAL_NZ") in zip(*(answer["input0"][key].split(",") for key in ("dtype", "format")))

    arguments = (*[engine_argument([40, 512], "float16", "FRACTAL_NZ")] * 3, "op.info", "te_fused_1")
    variables = counting_ccec(tmp_path)
    assert engine("custom_train", *arguments, **variables) == "None\n"
    binary = tmp_path / "built/kernel_meta/te_fused_1.o"
    source = binary.read_bytes()  # the stand-in for ccec copies AKG's source
    assert b"te_fused_1_kernel0(__gm__ half*" in source
    assert json.loads(binary.with_suffix(".json").read_text())["sha256"] == hashlib.sha256(source).hexdigest()

    binary.unlink()
    (tmp_path / "calls").unlink()
    engine("custom_train", *arguments, **variables)
    assert binary.read_bytes() == source
    assert not (tmp_path / "calls").exists()


def test_a_packed_product_with_its_bias_builds(engine, tmp_path):
    sketch = Sketch("Fused_MatMul_Add", "aicore")
    a, b = sketch.input([64, 32], "float16"), sketch.input([32, 48], "float16")
    x = sketch.op("MatMul", a, b, shape=[64, 48], transpose_a=False, transpose_b=False)
    (tmp_path / "op.info").write_bytes(sketch.text(sketch.op("Add", x, sketch.input([48], "float16"))))
    a, b, result = (engine_argument(shape, "float16", "FRACTAL_NZ") for shape in ([64, 32], [32, 48], [64, 48]))
    assert engine("custom_train", a, b, engine_argument([48], "float16"), result, "op.info", "k") == "None\n"
    assert b"mad(" in (tmp_path / "built/kernel_meta/k.o").read_bytes()


def test_tbe_builds_only_if_akg_failed(engine, tmp_path):
    arguments = (*[engine_argument([64, 512])] * 3, "op.info", "k")
    assert engine("custom_train", *arguments, **counting_ccec(tmp_path, "exit 1")) == "None\n"
    assert json.loads((tmp_path / "built/kernel_meta/k.o").read_text())["by"] == "tbe"


def test_failures_are_runtime_errors_that_say_why(engine, tmp_path):
    tensors = [engine_argument([64, 512])] * 3
    assert engine("custom_train", *tensors, "op.info") == "None\n"
    assert not (tmp_path / "built").exists()
    assert engine("op_select_format", *tensors, "gone.info") == "RuntimeError: gone.info: No such file or directory\n"
    assert "the engine passed 2 tensors" in engine("custom_train", *tensors[1:], "op.info", "k")
    assert "is not a file name" in engine("custom_train", *tensors, "op.info", "../k")
    assert "set KBUILD_PYTHON" in engine("op_select_format", *tensors, "op.info", KBUILD_PYTHON=str(tmp_path / "no"))
    lacking = engine("custom_train", *tensors, "op.info", "k", KBUILD_AKG_PYTHON=str(tmp_path / "no"))
    assert lacking.startswith("RuntimeError: op.info: k: ")
    assert "is not an executable file" in lacking
