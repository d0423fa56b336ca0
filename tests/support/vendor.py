"""Puts the stand-ins for CANN where the vendor's code finds them, and runs MindSpore's own scripts."""

import os
import subprocess
from pathlib import Path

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
