"""A graph's twin is the same graph with no fusion. It runs from the program's state, which is then put back."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import kbuild_states as states
from .kbuild_compiling import Compiler, Graph, first_line
from .kbuild_dumps import nodes_of, subgraphs_of
from .kbuild_mindspore import compiling_apart
from .kbuild_states import Comparison, State

_NUDGE, _SHORT_NUDGE = 1e-4, 4e-3  # above MindSpore's own errors, such as that of its float32 Tanh
_NUDGES = ((0, 1), (0, -1), (1, 1), (1, -1))  # a seed and a sign: of a pair, one tips whatever is about to tip
# To run these twice would show outside the graph.
_OUTWARD = re.compile(
    r"Py(Execute|Interpret|Func)|\w*Hook\w*|GetNext|\w*Summary|TensorDump|Send|Receive|Broadcast|Reduce(Scatter)?|"
    r"All(Reduce|Gather|toAll)\w*|Barrier|Collective\w+|Dist\w+|MapTensor\w+"
)


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """Drops what a `Print` op writes."""

    def flush() -> None:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)

    flush()
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), open(os.dup(1), "wb") as kept:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            flush()
            os.dup2(kept.fileno(), 1)


class Twin:
    def __init__(self, graph: Graph, compiler: Compiler) -> None:
        """It is compiled when it is first needed."""
        self.graph, self._core, self._compiler = graph, compiler.core, compiler
        self._runs: dict[str, int] = {}  # of each copy so far, by its phase
        self._steps, self._text, self._has_failed = 0, "", False
        self._addresses: list[int] = []
        self._parameters: dict[str, Any] | None = None

    @property
    def parameters(self) -> dict[str, Any]:
        if self._parameters is None:
            self._parameters = self._core.parameters_of(self.graph.executor, self.graph.phase)
        return self._parameters

    def judge(self, inputs: tuple[Any, ...], run: Callable[[], Any], report: Callable[..., None]) -> Any:
        """Gives the result of the program's own step, after which the state is what that step left."""
        self._steps += 1
        if obstacle := self._obstacle():
            self._has_failed = True
            report("not judged", obstacle)
            return run()
        start, error, unfused = states.copy_of(states.state_of(self.parameters, inputs)), None, {}
        try:
            unfused = self._step(inputs, start)[1]
        except Exception as raised:
            error, self._has_failed = first_line(raised), True
        try:
            result = run()
            fused = states.state_of(self.parameters, inputs, result)
        except Exception as raised:
            report(
                *(["agrees"] if error else ["differs", f"raises, and the unfused one does not: {first_line(raised)}"])
            )
            raise
        if error:
            report("differs", f"goes on where the unfused one raises: {error}")
        else:
            with np.errstate(all="ignore"):
                report(*self._verdict(inputs, start, states.copy_of(fused), unfused))
        return result

    def _obstacle(self) -> str:
        self._text = self._text or self._core.dump(self.graph.executor, self.graph.phase)
        nodes = (node for subgraph in subgraphs_of(self._text) for node in nodes_of(subgraph) if node.op != "Print")
        outward = [node.op for node in nodes if _OUTWARD.fullmatch(node.op) or "side_effect_io" in node.attributes]
        addresses = [array.ctypes.data for array in states.state_of(self.parameters, ()).values()]
        self._addresses = self._addresses or addresses
        weights = re.findall(r"^%para\d+.*has_default", self._text, re.MULTILINE)
        causes = {
            "it is not for the CPU": self._compiler.setting("device_target") != "CPU",
            "it runs inside an eager gradient": self._core.eager_state()[1](),
            f"its {''.join(outward[:1])} op acts outside the graph": bool(outward),
            "two of its parameters have one name": len(weights) > len(self.parameters),
            "its parameters were replaced between two steps": addresses != self._addresses,
            "an earlier step could not be compared": self._has_failed,
        }
        return next((cause for cause, holds in causes.items() if holds), "")

    def _verdict(self, inputs: tuple[Any, ...], start: State, fused: State, unfused: State) -> tuple[str, str]:
        has_short_floats = "Float16" in self._text
        if "GatherD(" in self._text:
            unfused = _without_wrapped_indices(start, fused, unfused)
        comparison = Comparison(start, fused, unfused, has_short_floats)
        draws = "side_effect_hidden" in self._text
        if draws and comparison.differing():
            again = self._step(inputs, start, copy=1)[1]
            if Comparison(start, again, unfused, has_short_floats).differing():
                return "not judged", "its random numbers cannot be repeated"
        for number, (seed, sign) in enumerate(_NUDGES):
            if comparison.differing():
                nudged = _nudged(start, seed, sign * (_SHORT_NUDGE if has_short_floats else _NUDGE))
                # Each copy of a graph draws the same random numbers in its first run, in its second, and so on.
                with contextlib.suppress(RuntimeError):  # the nudge has moved an index out of range
                    comparison.allow_for(*self._step(inputs, nudged, copy=(2 + number) * draws))
        if not (names := comparison.differing()):
            return "agrees", ""
        others = f"; {len(names) - 1} more tensors differ" * (len(names) > 1)
        return "differs", f"does not end where the unfused one does: {comparison.describe(names[0])}{others}"

    def _step(self, inputs: tuple[Any, ...], start: State, copy: int = 0) -> tuple[State, State]:
        """Runs one copy of the unfused graph. Gives the states at its start and its end."""
        phase, tensor = f"{self.graph.phase}.unfused{copy}", sys.modules["mindspore"].Tensor
        if phase not in self._runs:
            self._compile(phase)
        own = states.map_tensors(lambda x: x if states.is_parameter(x) else tensor(x.asnumpy().copy()), inputs)
        live = states.state_of(self.parameters, own)
        kept = states.copy_of(live)
        try:
            while True:
                for name, array in live.items():
                    array[...] = start[name]
                with _silence() if "= Print(" in self._text else contextlib.nullcontext():
                    result = self.graph.executor(own, phase)
                    end = states.copy_of(states.state_of(self.parameters, own, result))
                self._runs[phase] += 1
                if self._runs[phase] >= self._steps:
                    return start, end
        finally:
            for name, array in live.items():
                array[...] = kept[name]

    def _compile(self, phase: str) -> None:
        with compiling_apart(self.graph.source):
            self._compiler.unfused(self.graph._replace(phase=phase))
        self._runs[phase] = 0


def _without_wrapped_indices(start: State, fused: State, unfused: State) -> State:
    """The unfused `GatherD` adds the axis's extent to a negative index in the caller's own tensor. kbuild does not."""
    kept = (name for name, x in start.items() if x.dtype.kind == "i" and np.array_equal(x, fused[name]))
    return unfused | {name: np.where(start[name] < 0, start[name], unfused[name]) for name in kept}


def _nudged(state: State, seed: int, size: float) -> State:
    """Whole numbers and scalars stay, since they are mostly masks, labels, counts and rates."""
    signs, nudged = np.random.default_rng(seed), dict(state)
    for name, array in state.items():
        if array.size > 1 and states.is_float(array) and array.dtype.kind != "c":
            wide = array.astype(np.float64)
            moved = wide * (1 + size * signs.uniform(-1, 1, array.shape))
            nudged[name] = np.where(wide == np.round(wide), wide, moved).astype(array.dtype)
    return nudged
