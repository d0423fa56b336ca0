"""The library that keeps kernels' workspaces. It joins a process for good, so each test starts one."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kbuild.framework.hook.kbuild_runtime import KEPT_BLOCKS, Runtime
from kbuild.runtime.loader import Kernel
from kbuild.runtime.services import library
from kbuild.verify import Runtime as Callbacks
from tests.support.describe import Sketch
from tests.support.native import files_of


def concurrent_calls():
    runtime, sketch = Runtime(library()), Sketch()
    x = sketch.input([400, 400])
    description = sketch.parse(sketch.op("MatMul", sketch.op("MatMul", x, x), x))
    kernel = Kernel(files_of(description)[".so"], description.name)

    def cube(number):
        result, callbacks = np.empty((400, 400), "f"), Callbacks(2)
        x = np.full((400, 400), number % 4, "f")
        kernel.bind(callbacks.address, [x, result])()
        assert (result == (number % 4) ** 3 * 400**2).all()

    for number in range(3):
        cube(number)
    assert [bool(block.address) for block in runtime.state.blocks] == [True] + [False] * (KEPT_BLOCKS - 1)
    with ThreadPoolExecutor(2 * KEPT_BLOCKS) as pool:
        list(pool.map(cube, range(100)))
    assert not any(block.is_taken for block in runtime.state.blocks)


def test_a_workspace_is_kept_and_concurrent_calls_each_have_their_own():
    program = "from tests.runtime.test_services import concurrent_calls; concurrent_calls()"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
