"""Stands around each of MindSpore's compiles: completes its flags, and compiles again what kbuild cannot take."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import inspect
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from . import kbuild_flags as flags
from . import kbuild_link as link
from .kbuild_dumps import subgraphs_of, unordered_write
from .kbuild_mindspore import Core
from .kbuild_process import variable_set
from .kbuild_repeats import Generators, drawing_again

if TYPE_CHECKING:
    from .kbuild_plans import Plans
    from .kbuild_runtime import Runtime

_FLAGS = "MS_DEV_GRAPH_KERNEL_FLAGS"


class Graph(NamedTuple):
    """What an executor's `compile` is given, and the generators as they were then."""

    executor: Any
    source: Any  # a cell or a function
    arguments: Any
    keywords: Any
    phase: str  # the key under which the executor keeps the compiled graph
    config: dict[str, Any]  # its `JitConfig`
    generators: Generators

    @property
    def name(self) -> str:
        return str(getattr(self.source, "__qualname__", type(self.source).__name__))

    @property
    def place(self) -> str:
        return place_of(self.source)


def place_of(source: Any) -> str:
    """The file and line of a function, or of the first `construct` in a cell that is not MindSpore's own."""
    cells = [cell for _, cell in source.cells_and_names()] if hasattr(source, "cells_and_names") else []
    functions = [type(cell).construct for cell in cells] or [source]
    codes = (
        getattr(inspect.unwrap(x), "__code__", None)
        for x in functions
        if not str(x.__module__).startswith("mindspore.")
    )
    return next((f"{code.co_filename}:{code.co_firstlineno}" for code in codes if code), "")


Watcher = Callable[[Graph], "contextlib.AbstractContextManager[None]"]


class Compiler:
    def __init__(self, core: Core, options: dict[str, Any]) -> None:
        self.core, self._options, self.setting, self.change_setting = core, options, core.setting, core.change_setting
        self._variables = {name: text for name, text in os.environ.items() if name.startswith("_KBUILD_")}
        self._users_text: dict[str, str] = {}  # for each text of flags that kbuild wrote, what it replaced
        self._spaces = self._refusals_seen = 0
        self._handed_back: list[str] = []
        self._takes_whole_clusters = self._fuses_unknown_sizes = self._are_gradients_unfused = False
        self._users_flags: flags.Flags = {}
        self.plans: Plans | None = None
        self._is_compiled = False  # the graph at hand, once already
        self.watchers: list[Watcher] = []  # each stands around every compile of a graph that is to run
        self.is_fusing = False  # in the latest compile
        self.seconds = 0.0  # of all the compiles
        core.around_compiles(self._around)
        core.around_graph_runs(self._run_graph)
        core.around_eager_backward(self._around_backward)
        atexit.register(self._vouch_for_own_flags)

    def _vouch_for_own_flags(self) -> None:
        """A program that runs by plans never reaches the passes that kbuild disables."""
        if self._flags_allow_plans():
            self.core.mark_disabled_passes_as_met(len(flags.disabled_passes(flags.with_whole_clusters({}))))

    def take_whole_graphs(self, runtime: Runtime) -> None:
        """From now on a graph runs by a plan if it can, and is left to MindSpore's graph-kernel pass if not."""
        from .kbuild_lengths import Lengths
        from .kbuild_plans import Plans

        try:
            self.plans = Plans(self.core, runtime)
            self._lengths = Lengths(self.plans, self.unfused)
        except AttributeError as error:
            link.note(f"{link.NO_PLAN}needs what this MindSpore lacks: {error}")

    def unwanted_ops(self) -> list[str] | None:
        """The ops that the user leaves out of plans. None if the program or its flags allow no plan."""
        self.prepare()
        link.note("fused" if self.is_fusing else "unfused")
        return flags.unwanted_ops(self._users_flags) if self._flags_allow_plans() else None

    def _flags_allow_plans(self) -> bool:
        return self._takes_whole_clusters and not flags.asks_for_the_pass(self._users_flags)

    def _around(self, compile_graph: Callable[..., Any]) -> Callable[..., Any]:
        def prepared(*given: Any) -> Any:
            if len(given) != len(Graph._fields) - 1 or not isinstance(given[-1], dict):  # as a later release may
                self.prepare()
                return compile_graph(*given)
            graph, started = Graph._make((*given, Generators.now())), time.monotonic()
            try:
                return self._compile(graph._replace(config=dict(graph.config)))
            finally:
                self.seconds += time.monotonic() - started

        return prepared

    def _as_mindspore_would(self, graph: Graph) -> Any:
        return self.core.compile(*graph[:-1])

    def _once_more(self, graph: Graph) -> Any:
        """Compiles it, whether or not for the first time."""
        was_compiled, self._is_compiled = self._is_compiled, True
        return self._again(graph) if was_compiled else self._as_mindspore_would(graph)

    def _again(self, graph: Graph) -> Any:
        with drawing_again(graph.generators), self.core.without_compile_cache():
            return self._as_mindspore_would(graph)

    def _compile(self, graph: Graph) -> Any:
        self.prepare(graph.config)
        link.note("fused" if self.is_fusing else "unfused")
        if self.is_fusing and not self._fuses_unknown_sizes and _has_unknown_size(graph.arguments):
            link.note("unknown sizes")
        if graph.phase.startswith("export"):
            return self._as_mindspore_would(graph)
        with contextlib.ExitStack() as watching:
            for watcher in self.watchers:
                watching.enter_context(watcher(graph))
            self._is_compiled = False
            if self.plans:
                self.plans.forget(graph.phase)
            if not self.is_fusing:
                return self._as_mindspore_would(graph)
            return self._planned(graph) or self._fused_if_possible(graph)

    def _planned(self, graph: Graph) -> Any:
        """None if the graph is left to the pass."""
        from .kbuild_exporting import exported
        from .kbuild_plans import NoPlanError

        if not (self.plans and self._flags_allow_plans()):
            return None
        obstacles = {
            "runs inside an eager gradient": self.plans.mindspore.records_gradient(),
            "has an input of unknown size": _has_unknown_size(graph.arguments),
            "is split over ranks by MindSpore": self.plans.mindspore.splits_graphs(),
        }
        if not (cause := next((cause for cause, holds in obstacles.items() if holds), "")):
            unwanted = flags.unwanted_ops(self._users_flags)
            with variable_set(_FLAGS, "--opt_level=0"):
                if self._lengths.serve(graph, self.folder(), unwanted):
                    return True
            with variable_set(_FLAGS, "--opt_level=0"), self.plans.mindspore.meeting_tensors() as met:
                compiled = self._once_more(graph)
            try:
                self.plans.adopt(graph, exported(self.plans.mindspore, graph), self.folder(), unwanted, met.values())
                self._lengths.note_compiled(graph)
            except NoPlanError as error:
                cause = str(error)
            else:
                _trim_heap()
                return compiled
        link.note(link.NO_PLAN + cause)
        return None

    def _fused_if_possible(self, graph: Graph) -> Any:
        try:
            compiled = self._handing_back(graph) if self._takes_whole_clusters else self._as_mindspore_would(graph)
        except Exception as error:
            if not self._options["fuse"] and not self._takes_whole_clusters:
                raise  # the program asked for MindSpore's fusion, so this is what it gets without kbuild
            cause = first_line(error)
        else:
            cause = self._order_at_risk(graph) or self._backward_at_risk(graph)
        if not cause:
            _trim_heap()
            return compiled
        compiled = self.unfused(graph)  # a fault of the program's is raised here
        self._are_gradients_unfused |= self._is_in_gradient()
        print(f"kbuild: warning: a graph runs unfused, because it cannot be fused: {cause}", file=sys.stderr)
        return compiled

    def _backward_at_risk(self, graph: Graph) -> str:
        """With branches in a backward graph, the pass raises in some runs."""
        has_branches = self._is_in_gradient() and len(subgraphs_of(self.core.dump(graph.executor, graph.phase))) > 1
        return "it has a branch or a loop, and runs inside an eager gradient" * has_branches

    def _is_in_gradient(self) -> bool:
        return self.core.eager_state()[1]()

    def _run_graph(self, phase: str, inputs: Any, run: Callable[[], Any]) -> Any:
        """An eager gradient compiles a graph's forward and backward parts only as they run.

        The second works out some of the first's values again and compares them, so both must round alike.
        """
        return (_without_fusion(run) if self._are_gradients_unfused and self._is_in_gradient() else run)()

    def _around_backward(self, run: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given: (_without_fusion(run) if self._are_gradients_unfused else run)(*given)

    def _order_at_risk(self, graph: Graph) -> str:
        """Fusion moves ops, which only the graph's own edges hold in their order."""
        name = unordered_write(self.core.dump(graph.executor, graph.phase))
        return name and f"MindSpore's graph does not say whether {name!r} is read before it is written, or after"

    def _handing_back(self, graph: Graph) -> Any:
        """An op that kbuild cannot build would leave its whole cluster unfused, so the graph is compiled without it.

        MindSpore's own way, a `_split.json`, kills the program if two nodes share the kernel.
        """
        try:
            while True:
                try:
                    compiled = self._once_more(graph)
                except Exception:  # as when it cannot take a missing kernel's cluster apart
                    if not self._hand_back(graph):
                        raise
                else:
                    if not self._hand_back(graph):
                        return compiled
        finally:
            self._handed_back = []

    def _hand_back(self, graph: Graph) -> bool:
        """Gives whether the last compile met an op that kbuild refuses. The next will then leave it out."""
        names = link.refused_ops()
        new, self._refusals_seen = names[self._refusals_seen :], len(names)
        if refused := [name for name in dict.fromkeys(new) if name not in self._handed_back]:
            self._handed_back += refused
            print(f"kbuild: fusing a graph again, with {', '.join(refused)} left to MindSpore", file=sys.stderr)
            self.prepare(graph.config)
        return bool(refused)

    def unfused(self, graph: Graph) -> Any:
        """Compiles it again, with no fusion."""
        with variable_set(_FLAGS, "--opt_level=0"):
            return self._again(graph)

    def prepare(self, config: dict[str, Any] | None = None) -> None:
        """Completes the flags in the place that MindSpore will take them from."""
        os.environ.update(self._variables)  # the program may have cleared them
        if self.setting("device_target") == "GPU" and (device := self.setting("device_id")):
            os.environ["_KBUILD_DEVICE"] = str(device)  # for the server, which verifies kernels there
        if self._options["fuse"]:
            self.change_setting("enable_graph_kernel", True)
        in_context = self.setting("graph_kernel_flags")
        self.change_setting("graph_kernel_flags", self._users_text.get(in_context, in_context))
        if _FLAGS in os.environ:
            os.environ[_FLAGS] = self._completed(os.environ[_FLAGS])
        elif config and "graph_kernel_flags" in config:
            config["graph_kernel_flags"] = self._completed(config["graph_kernel_flags"])
        else:
            self.change_setting("graph_kernel_flags", self._completed(in_context))
        if self._options["check"]:  # the setting wins over the variable, which the program may use for its own files
            self.change_setting("compile_cache_path", self._options["check"][0])
        elif not link.is_frozen():
            self._inspect_folder()

    def _completed(self, text: str) -> str:
        text = self._users_text.get(text, text)
        given, is_cpu = flags.parse(text), self.setting("device_target") == "CPU"
        self.is_fusing = given.get("opt_level", "2" if self.setting("enable_graph_kernel") else "0") != "0"
        self._users_flags, self._fuses_unknown_sizes = given, flags.is_dynamic(given)
        chooses = is_cpu and self._options["chooses"] and self.is_fusing
        self._takes_whole_clusters = chooses and flags.takes_whole_clusters(given)
        if self._takes_whole_clusters:
            # MindSpore warns of a pass that is disabled twice, unless the text has changed in between.
            self._spaces = 1 - self._spaces
            completed = flags.text_of(flags.with_whole_clusters(given, self._handed_back)) + " " * self._spaces
        elif self.is_fusing:
            if self._fuses_unknown_sizes and self.setting("device_target") != "Ascend":
                os.environ.setdefault("MS_DEV_SYMBOL_JIT", "off")  # it would abort, on a file that it has yet to write
                given = flags.for_dynamic_kernels(given)
            completed = flags.text_of(flags.with_mindspores_choice(given, is_cpu))
        else:
            return text
        self._users_text[completed] = text
        return completed

    def folder(self) -> str:
        root: str = self.setting("compile_cache_path") or os.environ.get("MS_COMPILER_CACHE_PATH", "")
        return os.path.realpath(os.path.join(root, "akg_kernel_meta"))

    def _inspect_folder(self) -> None:
        folder = self.folder()
        if not os.access(next(filter(os.path.exists, (folder, os.path.dirname(folder), "."))), os.W_OK):
            link.note("read-only")
        if os.path.isdir(folder):
            _inspect(folder)


def _without_fusion(function: Callable[..., Any]) -> Callable[..., Any]:
    return variable_set(_FLAGS, "--opt_level=0")(function)


def _trim_heap() -> None:
    """A compile leaves it full of holes, and tensors have their own pool."""
    ctypes.CDLL(None).malloc_trim(0)


def first_line(error: Exception) -> str:
    """MindSpore's messages may start with rules and headings."""
    return next((line for line in str(error).splitlines() if line.strip() and line[0] != "-"), type(error).__name__)


def _has_unknown_size(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_has_unknown_size, value))
    is_tensor = isinstance(value, sys.modules["mindspore"].Tensor)
    return is_tensor and any(extent is None or extent < 0 for extent in value.shape)


@functools.cache
def _inspect(folder: str) -> None:
    if not link.call(["inspect", folder]):
        import subprocess

        subprocess.run(link.cold_command(["inspect", folder]), stdin=subprocess.DEVNULL)
