"""MindSpore's private names: `Core` has those that every entrance needs, and `MindSpore` those for plans.

The tracer must also know every way into MindSpore's C++, which `kbuild_intercepts` and `kbuild_tensors` list.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import re
import sys
import tempfile
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .kbuild_process import errors_dropped_on_failure, variable_set

# Takes the graph's phase, its inputs and the run itself, and gives the run's result.
Around = Callable[[str, tuple[Any, ...], Callable[[], Any]], Any]
Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]

_ABOUT_A_PHASE = (
    "get_func_graph",
    "get_func_graph_proto",
    "get_params",
    "has_compiled",
    "updata_param_node_default_input",
)


def classes_named(name: str) -> list[Any]:
    """MindSpore's releases keep them in different modules."""
    modules = (module for key, module in list(sys.modules.items()) if key.startswith("mindspore.") and module)
    found = (vars(module).get(name) for module in modules)
    kinds = dict.fromkeys(x for x in found if isinstance(x, type) and x.__name__ == name)
    return [x for x in kinds if re.match(r"mindspore\.(common|graph|nn|ops|train)\.", x.__module__)]


@contextlib.contextmanager
def compiling_apart(source: Any) -> Iterator[None]:
    """As `jit` marks a function for as long as it compiles it."""
    function = getattr(source, "__func__", source)
    is_unmarked = hasattr(function, "__code__") and not hasattr(function, "__jit_function__")
    if is_unmarked:
        function.__jit_function__ = True
    try:
        yield
    finally:
        if is_unmarked:
            del function.__jit_function__


def op_seeds() -> Any:
    """The counts from which ops get their seeds."""
    return getattr(sys.modules.get("mindspore.common.seed"), "_KERNEL_SEED", {})


def seed_unseeded_ops(draw: Callable[[], int]) -> None:
    """An op with no seed draws its own as it starts. Drawn here, that is as random, and a twin can have the same."""
    graph_seed = sys.modules["mindspore.common.seed"]._get_graph_seed

    def always_seeded(*arguments: Any) -> Any:
        seeds = graph_seed(*arguments)
        return seeds if any(seeds) else (draw(), draw())

    for name, module in list(sys.modules.items()):
        if name.startswith(("mindspore.nn.", "mindspore.ops.")) and vars(module).get("_get_graph_seed") is graph_seed:
            vars(module)["_get_graph_seed"] = always_seeded


def _negated(x):  # type: ignore[no-untyped-def]
    return -x


class Core:
    def __init__(self) -> None:
        """Raises `KeyError` or `AttributeError` if this MindSpore lacks a name."""
        self.native: Any = sys.modules["mindspore._c_expression"]
        self._names, self._context = self.native.ms_ctx_param, self.native.MSContext.get_instance()
        self.executors = self.native.GraphExecutor_, self.native.JitExecutor_
        self._compiles = {executor: executor.compile for executor in self.executors}

    def use_server_in(self, folder: str) -> None:
        """Each executor takes the server's folder from a module's path as it is made, and some are made already."""
        sys.modules["mindspore._extends.remote.kernel_build_server"].__file__ = f"{folder}/kernel_build_server.py"
        self.native.GraphExecutor_.get_instance().set_kernel_build_server_dir(f"{folder}/")

    def setting(self, name: str) -> Any:
        """Without the warnings that `set_context` and `get_context` print."""
        return self._context.get_param(getattr(self._names, name))

    def change_setting(self, name: str, value: object) -> None:
        self._context.set_param(getattr(self._names, name), value)

    def mark_disabled_passes_as_met(self, count: int) -> None:
        """At its exit MindSpore calls each disabled pass that it has not met "not valid". Only C++ keeps that list."""
        library, checker = ctypes.CDLL(self.native.__file__), "_ZN9mindspore11graphkernel22GraphKernelPassChecker"
        with contextlib.suppress(AttributeError):  # a release without these names just prints its warnings
            instance, mark = library[f"{checker}11GetInstanceEv"], library[f"{checker}20SetDisablePassActiveEmb"]
            instance.restype, mark.argtypes = ctypes.c_void_p, (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool)
            for index in range(count):
                mark(instance(), index, True)

    def compile(self, executor: Any, *given: Any) -> Any:
        """As MindSpore would."""
        return self._compiles[type(executor)](executor, *given)

    def around_compiles(self, wrap: Wrapper) -> None:
        for executor, compile_graph in self._compiles.items():
            executor.compile = wrap(compile_graph)

    @contextlib.contextmanager
    def without_compile_cache(self) -> Iterator[None]:
        """MindSpore numbers its cached graphs by counting compiles. One more would give each later graph another's."""
        setting = self.setting("enable_compile_cache")
        self.change_setting("enable_compile_cache", 0)
        try:
            with variable_set("MS_COMPILER_CACHE_ENABLE", "0"):
                yield
        finally:
            self.change_setting("enable_compile_cache", setting)

    def dump(self, executor: Any, phase: str) -> str:
        """A compiled graph as text, as it was before any fusion."""
        compiled = executor.get_func_graph(phase)
        return str(self.native.dump_func_graph(compiled)) if compiled else ""

    def parameters_of(self, executor: Any, phase: str) -> dict[str, Any]:
        return dict(executor.get_params(phase))

    def around_graph_runs(self, around: Around) -> None:
        """Graph mode calls its executor. A `jit` function tells the eager executor its phase, and then calls that."""
        eager, jit_phase = self.native.PyNativeExecutor_, ""
        set_phase, run_jit = eager.set_jit_compile_phase, eager.grad_jit

        def remember_phase(executor: Any, phase: str) -> Any:
            nonlocal jit_phase
            jit_phase = phase
            return set_phase(executor, phase)

        def watched_jit(executor: Any, *inputs: Any) -> Any:
            return around(jit_phase, inputs, functools.partial(run_jit, executor, *inputs))

        def watched(run: Callable[..., Any]) -> Callable[..., Any]:
            return lambda executor, inputs, phase: around(
                phase, inputs, functools.partial(run, executor, inputs, phase)
            )

        eager.set_jit_compile_phase, eager.grad_jit = remember_phase, watched_jit
        for executor in self.executors:
            executor.__call__ = watched(executor.__call__)

    def around_eager_backward(self, wrap: Wrapper) -> None:
        self.native.PyNativeExecutor_.grad = wrap(self.native.PyNativeExecutor_.grad)

    def eager_state(self) -> tuple[Callable[[], None], Callable[[], bool]]:
        """Two functions: one waits for the eager ops, and one tells whether a gradient is being recorded."""
        eager = self.native.PyNativeExecutor_.get_instance()
        return eager.sync, eager.requires_grad

    def start_profiler(self, folder: str) -> Callable[[], object]:
        """Gives the function that stops it, and writes the ops' times there."""
        profiler = self.native.Profiler.get_instance("CPU")
        profiler.init(folder)
        profiler.step_profiling_enable(True)
        profiler.enable_op_time()
        return profiler.stop  # type: ignore[no-any-return]


class MindSpore:
    def __init__(self, core: Core) -> None:
        """Raises `AttributeError` if a name is missing."""
        package: Any = sys.modules["mindspore"]
        self.core, self._native, self.package, self._numbers = core, core.native, package, itertools.count()
        self.tensor_over, self.address_of = package.Tensor.from_numpy, package.Tensor.data_ptr
        self.wait, self.records_gradient = core.eager_state()
        eager = core.native.PyNativeExecutor_.get_instance()
        self.records_history, self._is_in_gradient = eager.enable_grad, eager.grad_flag
        graphs = core.native.GraphExecutor_
        self._compile, self._run, self._forget = graphs.compile, graphs.__call__, graphs.del_net_res
        self._lenders: dict[str, str] = {}  # by phase
        self._load, self._cell_class = package.load, package.nn.GraphCell
        for executor in core.executors:
            executor.get_func_graph_proto, executor.get_params  # noqa: B018

    @contextlib.contextmanager
    def meeting_tensors(self) -> Iterator[dict[int, Any]]:
        """Collects the tensors, parameters apart, that a compile takes in. It asks each whether it is a named tuple."""
        met, package = {}, self.package

        def note(tensor: Any) -> None:
            if not isinstance(tensor, package.Parameter):
                met[id(tensor)] = tensor
            raise AttributeError("_fields")

        outer, package.Tensor._fields = vars(package.Tensor).get("_fields"), property(note)
        try:
            yield met
        finally:
            del package.Tensor._fields
            if outer:  # a `constexpr` has compiled a graph of its own
                package.Tensor._fields = outer

    def mindir_of(self, executor: Any, phase: str) -> bytes:
        """Of a compiled graph, as its front end left it, without the parameters' values."""
        with errors_dropped_on_failure():
            return bytes(executor.get_func_graph_proto(phase, "mind_ir", True))

    def parsed(self, mindir: bytes) -> Any:
        return sys.modules["mindspore.train.mind_ir_pb2"].ModelProto.FromString(mindir)

    def compiled(self, mindir: bytes, examples: Sequence[Any]) -> tuple[Callable[[tuple[Any, ...]], Any], Any]:
        """A function that runs that graph on such tensors, and one that frees it."""
        with tempfile.NamedTemporaryFile(suffix=".mindir") as file:
            file.write(mindir)
            file.flush()
            graph = self._load(file.name)
        cell, executor = self._cell_class(graph), self._native.GraphExecutor_.get_instance()
        cell._add_attr("graph_load_from_mindir", graph)
        phase = f"graph_load_from_mindir.kbuild{next(self._numbers)}"
        executor.generate_arguments_key(cell, tuple(examples), {}, False)
        with self.core.without_compile_cache():
            self._compile(executor, cell, tuple(examples), {}, phase, self.package.JitConfig().jit_config_dict)
        return lambda inputs: self._run(executor, inputs, phase), functools.partial(
            self._forget, executor, cell, {phase}
        )

    def run_some_graph(self) -> None:
        """MindSpore's idle threads spin until it has run a graph, and that slows its eager ops by a third."""
        executor, phase = self._native.GraphExecutor_.get_instance(), "kbuild.negated"
        inputs = (self.package.Tensor([1.0], self.package.float32),)
        with self.core.without_compile_cache(), compiling_apart(_negated):
            executor.generate_arguments_key(_negated, inputs, {}, False)
            self.core.compile(executor, _negated, inputs, {}, phase, self.package.JitConfig().jit_config_dict)
        self._run(executor, inputs, phase).asnumpy()

    def example(self, shape: Sequence[Any], dtype: Any) -> Any:
        """A tensor to compile with. Nothing is stored in it, and an extent that is no number is unknown."""
        if not all(type(extent) is int for extent in shape):
            return self.package.Tensor(shape=[x if type(x) is int else None for x in shape], dtype=dtype)
        return self.package.Tensor(shape=tuple(shape), dtype=dtype, init=self.package.common.initializer.Zero())

    def compile_for_export(self, executor: Any, source: Any, arguments: Any, phase: str, config: Any) -> None:
        """Runs only the front end, and leaves no trace of a failure. The phase must start with `export.mindir`."""
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            stack.enter_context(variable_set("MS_OM_PATH", folder))  # where a failed compile leaves its dump
            for context in (errors_dropped_on_failure(), self.core.without_compile_cache(), compiling_apart(source)):
                stack.enter_context(context)
            executor.generate_arguments_key(source, arguments, {}, False)
            self.core.compile(executor, source, arguments, {}, phase, config)

    def borrow_phase(self, phase: str, lender: str | None) -> None:
        """What is asked about a graph that was never compiled is then answered from another's. None ends that."""
        if not self._lenders:
            for executor, name in itertools.product(self.core.executors, _ABOUT_A_PHASE):
                if hasattr(executor, name):
                    setattr(executor, name, self._with_lender(getattr(executor, name)))
        self._lenders[phase] = lender or phase

    def _with_lender(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda executor, phase, *rest: method(executor, self._lenders.get(phase, phase), *rest)

    def exported(self, source: str, names: dict[str, Any], name: str, examples: Sequence[Any]) -> bytes:
        """The MindIR of the function of that name in the source, whose globals are `names`."""
        module, executor = (
            types.ModuleType(f"kbuild_trace{next(self._numbers)}"),
            self._native.GraphExecutor_.get_instance(),
        )
        phase = f"export.mindir.{module.__name__}"
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            module.__file__, sys.modules[module.__name__] = f"{folder}/{module.__name__}.py", module
            stack.callback(sys.modules.pop, module.__name__)
            with open(module.__file__, "w") as file:  # the front end reads it
                file.write(source)
            vars(module).update(names)
            exec(compile(source, module.__file__, "exec"), vars(module))
            function = vars(module)[name]
            self.compile_for_export(
                executor, function, tuple(examples), phase, self.package.JitConfig().jit_config_dict
            )
            stack.callback(self._forget, executor, function, {phase})
            return self.mindir_of(executor, phase)

    def splits_graphs(self) -> bool:
        return self.package.get_auto_parallel_context("parallel_mode") not in ("stand_alone", "data_parallel")

    def is_plainly_eager(self) -> bool:
        """Whether an op would now run on the CPU as it is called, with no gradient open and no type chosen for it."""
        setting = self.core.setting
        is_eager = setting("mode") == self.package.PYNATIVE_MODE and setting("device_target") == "CPU"
        return is_eager and not self._is_in_gradient() and self._native.amp.get_curr_amp_strategy() is None

    def around_eager_calls(self, around: Callable[..., Any], before_capture: Callable[[], None]) -> None:
        """`around` gets the cell or the differentiated function, what to call, and its arguments and keywords.

        `before_capture` is called when the program asks MindSpore to capture a function by its bytecode or a trace,
        which would take the tracer for part of the program.
        """
        cell_class, (capture,), (tracer,) = (
            self.package.nn.Cell,
            *map(classes_named, ("PIJitCaptureContext", "TraceJitContext")),
        )
        operations = [*classes_named("GradOperation"), *classes_named("_Grad")]
        call_cell, tracing = cell_class.__call__, vars(sys.modules[tracer.__module__])
        self._native.amp.get_curr_amp_strategy  # noqa: B018

        def traced_gradients(make: Callable[..., Any]) -> Callable[..., Any]:
            def making(operation: Any, fn: Any, *arguments: Any, **keywords: Any) -> Any:
                gradient = make(operation, fn, *arguments, **keywords)
                if not operation.pynative_:  # this one may be compiled; in eager mode it only makes one of the others
                    return gradient
                return lambda *given, **named: around(fn, gradient, given, named)

            return functools.wraps(make)(making)

        def announced(function: Callable[..., Any]) -> Callable[..., Any]:
            def announcing(*arguments: Any, **keywords: Any) -> Any:
                cell_class.__call__ = call_cell
                before_capture()
                return function(*arguments, **keywords)

            return announcing

        capture.__init__, tracing["_jit_trace_begin"] = map(announced, (capture.__init__, tracing["_jit_trace_begin"]))
        cell_class.__call__ = functools.wraps(call_cell)(
            lambda *given, **named: around(given[0], call_cell, given, named)
        )
        for operation in operations:
            operation.__call__ = traced_gradients(operation.__call__)

    def on_forgetting(self, forget: Callable[[str], object]) -> None:
        """`forget` gets the phase of each graph that MindSpore frees."""

        def around(original: Callable[..., Any]) -> Callable[..., Any]:
            def forgetting(executor: Any, source: Any, phases: Any) -> Any:
                for phase in list(phases):
                    forget(phase)
                return original(executor, source, phases)

            return forgetting

        for executor in self.core.executors:
            executor.del_net_res = around(executor.del_net_res)
