"""Lets the profiler or the checker stand around each run of a compiled graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

# Takes the graph's phase, its inputs and the run itself, and gives the run's result.
Around = Callable[[str, tuple[Any, ...], Callable[[], Any]], Any]


def around_graph_runs(core: Any, around: Around) -> None:
    """Graph mode calls its executor. A `jit` function tells the eager executor its phase, and then calls that one."""
    eager, jit_phase = core.PyNativeExecutor_, ""
    set_phase, run_jit = eager.set_jit_compile_phase, eager.grad_jit

    def remember_phase(executor: Any, phase: str) -> Any:
        nonlocal jit_phase
        jit_phase = phase
        return set_phase(executor, phase)

    def watched_jit(executor: Any, *inputs: Any) -> Any:
        return around(jit_phase, inputs, functools.partial(run_jit, executor, *inputs))

    def watched(run: Callable[..., Any]) -> Callable[..., Any]:
        return lambda executor, inputs, phase: around(phase, inputs, functools.partial(run, executor, inputs, phase))

    eager.set_jit_compile_phase, eager.grad_jit = remember_phase, watched_jit
    for executor in (core.GraphExecutor_, core.JitExecutor_):
        executor.__call__ = watched(executor.__call__)
