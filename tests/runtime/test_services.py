"""The library that gives kernels threads and workspaces. It joins a process for good, so each test starts one."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from kbuild.framework.hook.kbuild_runtime import KEPT_BLOCKS, Runtime
from kbuild.machine import usable_cores
from kbuild.runtime.loader import Kernel
from kbuild.runtime.services import library
from kbuild.verify import Runtime as Callbacks
from tests.support.building import wait_for
from tests.support.describe import Sketch
from tests.support.native import files_of


def cubing_kernel():
    runtime, sketch = Runtime(library()), Sketch()
    runtime.use_threads(3)
    x = sketch.input([400, 400])
    description = sketch.parse(sketch.op("MatMul", sketch.op("MatMul", x, x), x))
    kernel = Kernel(files_of(description)[".so"], description.name)

    def cube(number):
        result, callbacks = np.empty((400, 400), "f"), Callbacks(2)
        x = np.full((400, 400), number % 4, "f")
        kernel.bind(callbacks.address, [x, result])()
        assert (result == (number % 4) ** 3 * 400**2).all()

    return runtime, cube


def a_fork_starts_threads_of_its_own():
    _, cube = cubing_kernel()
    for _ in range(2):
        before = len(os.listdir("/proc/self/task"))
        cube(3)
        cube(2)
        assert len(os.listdir("/proc/self/task")) == before + 2
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            return


def concurrent_calls_each_have_a_kept_workspace():
    runtime, cube = cubing_kernel()
    for number in range(3):
        cube(number)
    assert [bool(block.address) for block in runtime.state.blocks] == [True] + [False] * (KEPT_BLOCKS - 1)
    with ThreadPoolExecutor(2 * KEPT_BLOCKS) as pool:
        list(pool.map(cube, range(100)))
    assert not any(block.is_taken for block in runtime.state.blocks)


def first_calls_at_once_in_a_fork_all_end():
    runtime, cube = cubing_kernel()
    cube(1)
    runtime.state.launcher = os.getpid()  # as if another thread were in a call during each fork
    for _ in range(60):
        if not (child := os.fork()):
            signal.alarm(60)
            with ThreadPoolExecutor(2) as pool:
                start = threading.Barrier(2)
                list(pool.map(lambda number, start=start: (start.wait(), cube(number)), range(2)))
            os._exit(runtime.state.helpers != 2 or runtime.state.launcher)
        assert os.waitpid(child, 0)[1] == 0


def helpers_of_a_pinned_thread_have_the_processes_cores():
    _, cube = cubing_kernel()
    cores, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))

    def pinned():
        os.sched_setaffinity(0, [min(cores)])
        before.add(str(threading.get_native_id()))
        cube(1)
        return usable_cores()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(pinned).result() == usable_cores()
    helpers = set(os.listdir("/proc/self/task")) - before
    wait_for(lambda: [os.sched_getaffinity(int(helper)) for helper in helpers] == [cores] * 2)


@pytest.mark.parametrize(
    "check",
    [
        a_fork_starts_threads_of_its_own,
        concurrent_calls_each_have_a_kept_workspace,
        first_calls_at_once_in_a_fork_all_end,
        helpers_of_a_pinned_thread_have_the_processes_cores,
    ],
)
def test_in_a_new_process(check):
    program = f"from tests.runtime import test_services; test_services.{check.__name__}()"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
