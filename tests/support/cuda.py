"""Builds descriptions for the GPU, and assembles their PTX."""

import json
import re
import subprocess
import tempfile
from importlib.metadata import files as package_files
from pathlib import Path

from kbuild.compiler.cuda import pipeline
from kbuild.compiler.cuda.target import CAPABILITIES
from kbuild.description import parse

(PTXAS,) = (path.locate() for path in package_files("nvidia-cuda-nvcc-cu12") if path.name == "ptxas")


def for_gpu(description):
    return parse(json.dumps(description.document | {"process": "cuda"}).encode())


def files_of(description, capability="8.0"):
    target = CAPABILITIES[capability]
    return pipeline.files_of(description, pipeline.source_of(description, target), target)


def spilled_bytes(ptx, capability="8.0"):
    """Runs CUDA 12's `ptxas`, the last that knows compute capability 7.0. Raises if it refuses the PTX."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_bytes(ptx)
        done = subprocess.run(
            [PTXAS, "-v", f"-arch=sm_{capability.replace('.', '')}", "k.ptx"], cwd=folder, capture_output=True
        )
    assert done.returncode == 0, done.stderr.decode()
    return sum(map(int, re.findall(rb"(\d+) bytes spill stores", done.stderr)))
