"""Runs a compiled graph by kbuild's plan for it. The unfused graph stays, for any call that the plan cannot take."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import kbuild_link as link
from . import kbuild_outline as outline
from .kbuild_arguments import Arguments, UnfitError
from .kbuild_captured import Captured
from .kbuild_dropout import first_state
from .kbuild_interpreter import Interpreter, Scratch
from .kbuild_mindspore import MindSpore
from .kbuild_repeats import variable_set
from .kbuild_runs import around_graph_runs
from .kbuild_runtime import Runtime

VERSION = 1


class NoPlanError(Exception):
    """Its message completes "The graph ..."."""


class UnorderedError(NoPlanError):
    """The pass would move the graph's ops too."""


class Plan(NamedTuple):
    document: dict[str, Any]
    interpreter: Interpreter
    arguments: Arguments
    generators: list[tuple[list[int], Any]]  # the seeds of each Dropout, and the array that has its state
    frees: list[Callable[[], object]]  # for its remainders


class Plans:
    def __init__(self, core: Any, runtime: Runtime) -> None:
        """Raises `AttributeError` if this MindSpore lacks a name that is needed."""
        self.mindspore, self._runtime = MindSpore(core), runtime
        self._graphs: dict[str, tuple[Plan, Captured]] = {}  # by phase
        self._scratch, self._lock = Scratch(), threading.RLock()
        self.mindspore.on_forgetting(self.forget)
        around_graph_runs(core, self._run_graph)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def adopt(self, executor: Any, phase: str, folder: str, unwanted: Sequence[str], met: Iterable[Any]) -> None:
        """Takes over a graph that was just compiled unfused, and met those tensors. Raises `NoPlanError`."""
        export = functools.partial(self.mindspore.mindir_of, executor, phase)
        try:
            mindir = export()
        except RuntimeError as error:
            raise NoPlanError("calls into Python, as it does to return None or a dict") from error
        try:
            plan = self.load(mindir, folder, unwanted, functools.partial(self.mindspore.parameters_of, executor, phase))
        except UnorderedError as error:
            print(f"kbuild: warning: a graph runs unfused, because it {error}", file=sys.stderr)
            return
        if plan:
            self._graphs[phase] = plan, Captured(met, plan.document["constants"], mindir, export)

    def load(
        self, mindir: bytes, folder: str, unwanted: Sequence[str], parameters: Callable[[], Any] | None = None
    ) -> Plan | None:
        """None if it would have no kernel. With no `parameters`, each run is given them. Raises `NoPlanError`."""
        if link.is_frozen():
            plan, constants = _stored_plan(self.mindspore, mindir, folder)
        else:
            plan, constants = _new_plan(mindir, {"folder": folder, "unwanted": unwanted, "is_traced": not parameters})
        if "refusal" in plan:
            raise (UnorderedError if plan.get("is_unordered") else NoPlanError)(plan["refusal"])
        if not plan["kernels"]:
            return None
        try:
            kernels = {name: self._runtime.kernel(f"{folder}/{name}.so", name) for name in plan["kernels"]}
            with variable_set("MS_DEV_GRAPH_KERNEL_FLAGS", "--opt_level=0"):
                remainders = [self._compiled(remainder) for remainder in plan["remainders"]]
        except Exception as error:
            raise NoPlanError(f"has a plan that does not load: {' '.join(str(error).split())[:200]}") from error
        arrays = [_kept_array(one, constants) for one in plan["kept"]]
        kept = list(map(self.mindspore.tensor_over, arrays))
        return Plan(
            plan,
            Interpreter(plan, self.mindspore, kernels, [run for run, _ in remainders], kept),
            Arguments(plan, self.mindspore, parameters),
            [(one["seeds"], array) for one, array in zip(plan["kept"], arrays) if "seeds" in one],
            [free for _, free in remainders],
        )

    def _compiled(self, remainder: dict[str, Any]) -> tuple[Any, Any]:
        examples = [self.mindspore.tensor_over(np.empty(*kind)) for kind in remainder["inputs"]]
        return self.mindspore.compiled(base64.b64decode(remainder["mindir"]), examples)

    def run(self, plan: Plan, inputs: tuple[Any, ...]) -> Any:
        """Raises `UnfitError`."""
        with self._lock:
            return plan.interpreter.run(plan.arguments.of_call(inputs), self._scratch.of_size(plan.document["scratch"]))

    def forget(self, phase: str) -> None:
        for free in graph[0].frees if (graph := self._graphs.pop(phase, None)) else ():
            free()

    def _run_graph(self, phase: str, inputs: tuple[Any, ...], run_unfused: Callable[[], Any]) -> Any:
        if phase not in self._graphs or self.mindspore.records_gradient():
            return run_unfused()
        plan, captured = self._graphs[phase]
        self.mindspore.wait()  # for eager ops that make its inputs, or read what it writes
        if captured.has_changed():
            cause = "the program changes a tensor that the graph holds as a constant; make that a Parameter"
            print(f"kbuild: warning: a graph runs unfused from now on, because {cause}", file=sys.stderr)
            self.forget(phase)
            return run_unfused()
        with contextlib.suppress(UnfitError):
            return self.run(plan, inputs)
        return run_unfused()


def _new_plan(mindir: bytes, heading: dict[str, Any]) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    """The plan, and a function that gives the bytes of a constant that it keeps."""
    request = json.dumps(heading).encode() + b"\n" + mindir
    plan = json.loads(link.fetch(["plan", str(os.getpid())], request) or '{"refusal": "got no answer from kbuild"}')
    return plan, lambda one: memoryview(mindir)[slice(*plan["places"][str(one["constant"])])]


def _stored_plan(mindspore: MindSpore, mindir: bytes, folder: str) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    model = mindspore.parsed(mindir)
    try:
        with open(f"{folder}/{outline.PLANS}/{outline.digest_of(model)}.json", "rb") as file:
            plan = json.load(file)
    except (OSError, ValueError):
        plan = {}
    plan = plan if plan.get("version") == VERSION else {"refusal": "has no plan in the frozen folder"}
    return plan, lambda one: outline.constant_at(model, one["constant"])


def _kept_array(kept: dict[str, Any], constants: Callable[[Any], Any]) -> Any:
    shape, dtype = kept["type"]
    if "constant" in kept:
        return np.frombuffer(constants(kept), dtype).reshape(shape).copy()
    return np.full(shape, first_state(*kept["seeds"]), dtype)
