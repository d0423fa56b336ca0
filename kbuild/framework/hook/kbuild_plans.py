"""Runs a compiled graph by kbuild's plan for it. The unfused graph stays, for any call that the plan cannot take."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import kbuild_link as link
from . import kbuild_outline as outline
from . import kbuild_sizes as sizing
from .kbuild_arguments import Arguments, UnfitError
from .kbuild_captured import Captured
from .kbuild_dropout import first_state
from .kbuild_interpreter import Interpreter, Scratch
from .kbuild_mindspore import Core, MindSpore
from .kbuild_process import variable_set
from .kbuild_runtime import Runtime

if TYPE_CHECKING:
    from .kbuild_compiling import Graph

VERSION = 1


class NoPlanError(Exception):
    """Its message completes "The graph ..."."""


class UnorderedError(NoPlanError):
    """The pass would move the graph's ops too."""


class MissingPlanError(NoPlanError):
    """The kernel folder lacks it, or one of its files."""


class Plan(NamedTuple):
    document: dict[str, Any]
    interpreter: Interpreter
    arguments: Arguments
    generators: list[tuple[list[int], Any]]  # the seeds of each Dropout, and the array that has its state
    frees: list[Callable[[], object]]  # for its remainders


class _Graph(NamedTuple):
    plan: Plan
    captured: Captured
    compile_unfused: Callable[[tuple[Any, ...]], None] | None  # for one that MindSpore has not compiled yet


class SizedPlan(NamedTuple):
    """One kernel for any sizes."""

    document: dict[str, Any]
    at: Callable[[Mapping[str, int], Any], Plan]  # takes sizes, and the parameters as `Plans.load` does

    def sizes_in(self, shapes: Sequence[sizing.Shape]) -> dict[str, int] | None:
        """None if it does not take inputs of these shapes."""
        places = {name: [int(n) for n in name[1:].split("_")] for name in self.document["sizes"]}
        sizes = {name: shapes[position][axis] for name, (position, axis) in places.items()}
        given = [tuple(shape) for shape, _ in sizing.with_sizes(self.document["given"][: len(shapes)], sizes)]
        return sizes if given == list(shapes) and sizing.are_allowed(sizes, self.document["sizes"]) else None


class Plans:
    def __init__(self, core: Core, runtime: Runtime) -> None:
        """Raises `AttributeError` if this MindSpore lacks a name that is needed."""
        self.mindspore, self._runtime = MindSpore(core), runtime
        self._graphs: dict[str, _Graph] = {}  # by phase
        self._scratch, self._lock = Scratch(), threading.RLock()
        self._has_replaced_a_graph = False
        self.mindspore.on_forgetting(self.forget)
        core.around_graph_runs(self._run_graph)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def adopt(
        self,
        graph: Graph,
        exported: tuple[bytes, Callable[[], bytes]],
        folder: str,
        unwanted: Sequence[str],
        met: Iterable[Any],
    ) -> None:
        """Takes over a graph that was just compiled unfused, and met those tensors. Raises `NoPlanError`."""
        (mindir, export), phase = exported, graph.phase
        try:
            plan = self.load(
                mindir, folder, unwanted, functools.partial(self.mindspore.core.parameters_of, graph.executor, phase)
            )
        except UnorderedError as error:
            print(f"kbuild: warning: a graph runs unfused, because it {error}", file=sys.stderr)
            return
        if plan and not self._has_replaced_a_graph:
            self._has_replaced_a_graph = True
            with variable_set("MS_DEV_GRAPH_KERNEL_FLAGS", "--opt_level=0"):
                self.mindspore.run_some_graph()
        if plan:
            self.take(phase, plan, Captured(met, plan.document["constants"], mindir, export), None)

    def take(self, phase: str, plan: Plan, captured: Captured, compile_unfused: Any) -> None:
        self._graphs[phase] = _Graph(plan, captured, compile_unfused)

    def plan_for(self, phase: str) -> Plan | None:
        return self._graphs[phase].plan if phase in self._graphs else None

    def load(
        self, mindir: bytes, folder: str, unwanted: Sequence[str], parameters: Callable[[], Any] | None = None
    ) -> Plan | None:
        """None if it would have no kernel. With no `parameters`, each run is given them. Raises `NoPlanError`."""
        plan, constants = self._document(mindir, {"folder": folder, "unwanted": unwanted, "is_traced": not parameters})
        if not plan["kernels"]:
            return None
        with _loading():
            kernels = {name: self._runtime.kernel(f"{folder}/{name}.so", name) for name in plan["kernels"]}
            with variable_set("MS_DEV_GRAPH_KERNEL_FLAGS", "--opt_level=0"):
                remainders = [self._compiled(remainder) for remainder in plan["remainders"]]
        return self._assembled(plan, kernels, remainders, [_constant(x, constants) for x in plan["kept"]], parameters)

    def load_sized(
        self, mindir: bytes, folder: str, unwanted: Sequence[str], shapes: Sequence[Any], hints: Mapping[str, int]
    ) -> SizedPlan:
        """`shapes` are the inputs', with a `Formula` for each unknown extent. Raises `NoPlanError`."""
        texts = [[extent if type(extent) is int else str(extent) for extent in shape] for shape in shapes]
        heading = {"folder": folder, "unwanted": unwanted, "is_traced": True, "shapes": texts, "hints": hints}
        document, constants = self._document(mindir, heading)
        if not document["kernels"]:
            raise NoPlanError("has no op that a kernel takes")
        (name,), arrays = document["kernels"], [_constant(x, constants) for x in document["kept"]]
        with _loading():
            kernel = self._runtime.kernel(f"{folder}/{name}.so", name, has_sizes=True)

        def at(sizes: Mapping[str, int], parameters: Any) -> Plan:
            plan = document | {key: sizing.with_sizes(document[key], sizes) for key in ("functions", "given")}
            (step,), first = plan["functions"][0]["steps"], len(shapes)
            tensors = [*(x for x, _ in plan["given"][:first]), *[()] * (len(step["inputs"]) - first)]
            tensors += [shape for _, shape, *_ in step["outputs"]]
            rows = np.zeros((len(tensors), 1 + max(map(len, tensors))), np.int64)  # each an offset, and the shape
            for row, shape in zip(rows, tensors):
                row[1 : 1 + len(shape)] = shape
            table = rows.ctypes.data + np.arange(len(rows)) * rows.strides[0]

            def run(addresses: Sequence[int], kept_alive: Any = rows) -> None:
                kernel([*addresses, table.ctypes.data])

            return self._assembled(plan, {name: run}, [], arrays, parameters)

        return SizedPlan(document, at)

    def _document(self, mindir: bytes, heading: dict[str, Any]) -> tuple[dict[str, Any], Callable[[Any], Any]]:
        is_frozen = link.is_frozen()
        plan, constants = (
            _stored_plan(self.mindspore, mindir, heading["folder"]) if is_frozen else _new_plan(mindir, heading)
        )
        if "refusal" in plan:
            raise (UnorderedError if plan.get("is_unordered") else NoPlanError)(plan["refusal"])
        return plan, constants

    def _assembled(self, plan: dict[str, Any], kernels: Any, remainders: Any, constants: Any, parameters: Any) -> Plan:
        """`constants` has None for each generator, which starts anew."""
        kept = list(zip(plan["kept"], constants))
        arrays = [np.array([first_state(*one["seeds"])], np.int64) if x is None else x for one, x in kept]
        tensors = list(map(self.mindspore.tensor_over, arrays))
        return Plan(
            plan,
            Interpreter(plan, self.mindspore, kernels, [run for run, _ in remainders], tensors),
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
        for free in graph.plan.frees if (graph := self._graphs.pop(phase, None)) else ():
            free()

    def _run_graph(self, phase: str, inputs: tuple[Any, ...], run_unfused: Callable[[], Any]) -> Any:
        if not (graph := self._graphs.get(phase)):
            return run_unfused()
        if not self.mindspore.records_gradient():
            self.mindspore.wait()  # for eager ops that make its inputs, or read what it writes
            if graph.captured.has_changed():
                cause = "the program changes a tensor that the graph holds as a constant; make that a Parameter"
                print(f"kbuild: warning: a graph runs unfused from now on, because {cause}", file=sys.stderr)
                self.forget(phase)
            else:
                with contextlib.suppress(UnfitError):
                    return self.run(graph.plan, inputs)
        if graph.compile_unfused:
            graph.compile_unfused(inputs)
            if phase in self._graphs:
                self.take(phase, graph.plan, graph.captured, None)
        return run_unfused()


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise MissingPlanError(
            f"has a plan that does not load: {' '.join(str(error).strip('-').split())[:200]}"
        ) from error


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
    if plan.get("version") != VERSION:
        raise MissingPlanError("has no plan in the frozen folder")
    return plan, lambda one: outline.constant_at(model, one["constant"])


def _constant(kept: dict[str, Any], constants: Callable[[Any], Any]) -> Any:
    shape, dtype = kept["type"]
    return np.frombuffer(constants(kept), dtype).reshape(shape).copy() if "constant" in kept else None
