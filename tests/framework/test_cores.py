"""How many threads a program's kernels get."""

import os

import pytest

from kbuild.framework.hook import kbuild_cores

RANK = {"MS_ROLE": "MS_WORKER", "MS_WORKER_NUM": "16"}


@pytest.mark.parametrize(
    ("variables", "own_cores", "threads"),
    [
        ({}, 32, 32),
        ({"OMP_NUM_THREADS": "4"}, 32, 4),
        ({"OMP_NUM_THREADS": "16,2"}, 1, 1),
        ({"OMP_NUM_THREADS": "4 "}, 32, 32),  # MindSpore's own, from a parent
        ({"OMP_NUM_THREADS": "many"}, 32, 32),
        ({"OMP_PROC_BIND": "true"}, 32, 0),
        (RANK | {"_KBUILD_LOCAL_RANKS": "2", "OMP_NUM_THREADS": "4 "}, 32, 16),
        (RANK | {"_KBUILD_LOCAL_RANKS": "2"}, 5, 5),
        (RANK | {"_KBUILD_LOCAL_RANKS": "64"}, 32, 2),
        (RANK, 32, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "64"}, 32, 1),
    ],
)
def test_on_a_host_of_32_cores(monkeypatch, variables, own_cores, threads):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(kbuild_cores, "usable_cores", lambda: own_cores)
    assert kbuild_cores.kernel_threads(32) == threads
