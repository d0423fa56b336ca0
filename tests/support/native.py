"""Compiles descriptions with the native compiler, and runs them."""

import pytest

from kbuild.compiler.cpu import target
from kbuild.compiler.passes.pins import Pins
from kbuild.compiler.pipeline import compile_graph
from kbuild.runtime.loader import Kernel
from kbuild.verify import check, run, sample_inputs

HOST = target.host()


def runnable(cpu):
    chosen = target.NAMED[cpu]
    if chosen.arch != HOST.arch or not set(chosen.features) <= set(HOST.features):
        pytest.skip(f"this host cannot run {cpu}")
    return chosen


def files_of(description, cpu=HOST, schedule=None):
    return compile_graph(description.name, description.graph, cpu, Pins(schedule or ""))


def results_of(description, *inputs, cpu=HOST, threads=3):
    with Kernel(files_of(description, cpu)[".so"], description.name) as kernel:
        return run(kernel, description.graph, inputs, threads)


def assert_right(description, cpu=HOST, schedule=None, inputs=None):
    graph = description.graph
    with Kernel(files_of(description, cpu, schedule)[".so"], description.name) as kernel:
        verdict = check(kernel, graph, sample_inputs(graph) if inputs is None else inputs)
    assert verdict.status != "wrong", verdict.reason
    return verdict
