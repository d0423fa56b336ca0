"""Puts the stand-ins for CANN where the vendor's code finds them, and runs MindSpore's own scripts."""

import os
import subprocess
from pathlib import Path

from tests.support.describe import Sketch

CANN = Path(__file__).with_name("cann")


def cann_environment():
    """What sourcing the toolkit's set_env.sh would add."""
    return {"PATH": f"{CANN / 'bin'}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(CANN / "python")}


def mindspore_package(python):
    (package,) = Path(python).parent.parent.glob("lib/python*/site-packages/mindspore")
    return package


def mindspore_scripts(python):
    return mindspore_package(python) / "_extends/parallel_compile/akg_compiler"


def run_mindspore_compiler(python, info, backend, folder):
    """One new Python for one kernel, as MindSpore does it. Files go to `kernel_meta` and `composite` in `folder`."""
    (folder / "composite").mkdir(parents=True, exist_ok=True)
    attrs = '{"dump_composite_graph": "composite", "optimize_for_tbe": true}'
    plugin = mindspore_package(python) / "lib/plugin/ascend"
    environment = {**os.environ, **cann_environment(), "LD_LIBRARY_PATH": str(plugin)}
    command = [python, mindspore_scripts(python) / "compiler.py", info, backend, attrs, folder]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")


def use_cann(monkeypatch):
    for name, value in cann_environment().items():
        monkeypatch.setenv(name, value)


def scaled_sum(name="Fused_scaled_sum", process="aicore", shape=(64, 512), **top_level):
    """The text of a description of (x + y) * 0.5."""
    sketch = Sketch(name, process, **top_level)
    total = sketch.op("Add", sketch.input(shape), sketch.input(shape))
    return sketch.text(sketch.op("Mul", total, sketch.constant(0.5)))


def engine_argument(shape, dtype="float32", layout="ND"):
    """A tensor of this logical shape, as the graph engine passes it."""
    packed = list(shape)
    if layout == "FRACTAL_NZ":
        *batch, rows, columns = (1,) * (2 - len(shape)) + tuple(shape)
        packed = [*batch, -(-columns // 16), -(-rows // 16), 16, 16]
    return {"shape": packed, "ori_shape": list(shape), "format": layout, "ori_format": "ND", "dtype": dtype}


def engine_arguments(document):
    """For the types and shapes that a description declares."""
    tensors = [group[0] for group in document["input_desc"] or ()] + document["output_desc"]
    return [engine_argument(tensor["shape"], tensor["data_type"]) for tensor in tensors]
