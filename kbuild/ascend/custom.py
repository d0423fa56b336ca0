"""The graph engine's entry for fused ops. `kbuild gen-op-info` writes this file.

It runs in the engine's Python, which need not have kbuild, and passes each call to the Python below, which does. On a
host that has kbuild elsewhere, set the environment variable KBUILD_PYTHON.
"""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
from typing import Any

KBUILD_PYTHON = "<python>"


def op_select_format(*arguments: Any, **_: Any) -> str:
    """Takes the inputs, the outputs and the description's path. Returns the types and formats on offer, as JSON."""
    *tensors, info_path = arguments
    return _ask_kbuild(call="op_select_format", tensors=tensors, info_path=info_path)


def custom_train(*arguments: Any, kernel_name: str | None = None, **_: Any) -> None:
    """Takes the inputs, the outputs, the description's path and the kernel's name. Raises `RuntimeError`."""
    *tensors, info_path, name = arguments if kernel_name is None else (*arguments, kernel_name)
    if isinstance(info_path, dict):  # the engine also calls with no name, and then wants nothing built
        return
    parent = importlib.import_module("tbe.common.buildcfg").get_current_build_config("kernel_meta_parent_dir")
    output = os.path.join(parent, "kernel_meta")
    _ask_kbuild(call="custom_train", tensors=tensors, info_path=info_path, kernel_name=name, output=output)


def _ask_kbuild(**request: Any) -> str:
    environment = dict(os.environ)
    python = environment.pop("KBUILD_PYTHON", "") or KBUILD_PYTHON
    text = json.dumps({"version": 1, "python": sys.executable, **request}, default=str)
    # -E and -P keep the engine's PYTHONPATH and working folder out of kbuild's imports; the compilers still get them.
    command = [python, "-E", "-P", "-m", "kbuild.ascend.entry"]
    try:
        done = subprocess.run(command, input=text, capture_output=True, errors="replace", env=environment)
    except OSError as error:
        raise RuntimeError(f"cannot run kbuild: {error}; set KBUILD_PYTHON to a Python that has it") from None
    if done.returncode:
        raise RuntimeError(done.stderr.strip() or f"kbuild ended with status {done.returncode}")
    return done.stdout.strip()
