"""Judges whole steps for `kbuild run --check`: from the same state, a fused graph must end where its twin does."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .kbuild_compiling import Compiler, Graph
from .kbuild_mindspore import seed_unseeded_ops
from .kbuild_repeats import new_seeds

if TYPE_CHECKING:
    from .kbuild_twins import Twin

VERDICTS, GRAPHS = "verdicts", "graphs"


class Verdict(NamedTuple):
    time: float
    kind: str  # "agrees", "differs", "NaN" or "not judged"
    graph: str
    step: int  # counted from 1, among the runs of that graph
    text: str  # completes "The step ...", or says why it was not judged


def read_verdicts(folder: str) -> list[Verdict]:
    """Of all the program's processes, in order."""
    lines = (line for path in Path(folder).glob(f"{VERDICTS}-*") for line in path.read_bytes().splitlines())
    return sorted(Verdict(*json.loads(line)) for line in lines)


class StepChecker:
    def __init__(self, folder: str, steps: int, compiler: Compiler) -> None:
        """It compares so many first steps of each graph, and watches all of them for a NaN."""
        self._folder, self._steps, self._compiler = folder, steps, compiler
        self._twins: dict[str, tuple[Twin, Iterator[int]]] = {}
        self._has_seen_nan = False
        seed_unseeded_ops(lambda: new_seeds.randrange(1, 2**31))
        compiler.watchers += [self._keeping_twin, self._dumping]
        compiler.core.around_graph_runs(self._run)

    @contextlib.contextmanager
    def _keeping_twin(self, graph: Graph) -> Iterator[None]:
        from .kbuild_twins import Twin

        if users_folder := os.environ.get("MS_COMPILER_CACHE_PATH"):  # MindSpore would make it, but for `--check`
            with contextlib.suppress(OSError):
                os.makedirs(users_folder, exist_ok=True)
        yield
        if self._compiler.is_fusing:
            self._twins[graph.phase] = Twin(graph, self._compiler), itertools.count(1)

    @contextlib.contextmanager
    def _dumping(self, graph: Graph) -> Iterator[None]:
        """Only MindSpore's dumps tell each op's line. A program that dumps graphs keeps its own."""
        compiler, path = self._compiler, self._compiler.setting("save_graphs_path")
        if compiler.setting("save_graphs") or "MS_DEV_SAVE_GRAPHS" in os.environ:
            yield
            return
        os.environ.setdefault("MS_DEV_DUMP_IR_PASSES", "validate,graph_build")
        compiler.change_setting("save_graphs_path", f"{self._folder}/{GRAPHS}/{os.getpid()}")
        compiler.change_setting("save_graphs", 1)
        try:
            yield
        finally:
            compiler.change_setting("save_graphs", 0)
            compiler.change_setting("save_graphs_path", path)

    def report(self, kind: str, graph: str, step: int, text: str) -> None:
        with contextlib.suppress(FileNotFoundError), open(f"{self._folder}/{VERDICTS}-{os.getpid()}", "a") as file:
            print(json.dumps(Verdict(time.monotonic(), kind, graph, step, text)), file=file)

    def _run(self, phase: str, inputs: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        from . import kbuild_states as states

        if phase not in self._twins:
            return run()
        twin, steps = self._twins[phase]
        step = next(steps)

        def report(kind: str, text: str = "") -> None:
            self.report(kind, twin.graph.name, step, text)

        looks_for_nan = not self._has_seen_nan and not states.first_nan(states.state_of(twin.parameters, inputs))
        result = twin.judge(inputs, run, report) if step <= self._steps else run()
        if looks_for_nan and (name := states.first_nan(states.state_of(twin.parameters, inputs, result))):
            self._has_seen_nan = True
            report("NaN", f"leaves the first NaN, in {name}")
        return result
