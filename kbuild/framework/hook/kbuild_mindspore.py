"""All that running plans needs of MindSpore's private names."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .kbuild_repeats import without_compile_cache


class MindSpore:
    def __init__(self, core: Any) -> None:
        """Raises `AttributeError` if a name is missing. It must come before anything stands around the executors."""
        package = sys.modules["mindspore"]
        self._core, self._package, self._numbers = core, package, itertools.count()
        self.tensor_over, self.address_of = package.Tensor.from_numpy, package.Tensor.data_ptr
        eager = core.PyNativeExecutor_.get_instance()
        self.wait, self.records_gradient = eager.sync, eager.requires_grad
        graphs = core.GraphExecutor_
        self._compile, self._run, self._forget = graphs.compile, graphs.__call__, graphs.del_net_res
        self._load, self._cell_class = package.load, package.nn.GraphCell
        for executor in (graphs, core.JitExecutor_):
            executor.get_func_graph_proto, executor.get_params  # noqa: B018

    @contextlib.contextmanager
    def meeting_tensors(self) -> Iterator[dict[int, Any]]:
        """Collects the tensors, parameters apart, that a compile takes in. It asks each whether it is a named tuple."""
        met, package = {}, self._package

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
        return bytes(executor.get_func_graph_proto(phase, "mind_ir", True))

    def parsed(self, mindir: bytes) -> Any:
        return sys.modules["mindspore.train.mind_ir_pb2"].ModelProto.FromString(mindir)

    def parameters_of(self, executor: Any, phase: str) -> dict[str, Any]:
        return dict(executor.get_params(phase))

    def compiled(self, mindir: bytes, examples: Sequence[Any]) -> tuple[Callable[[tuple[Any, ...]], Any], Any]:
        """A function that runs that graph on such tensors, and one that frees it."""
        with tempfile.NamedTemporaryFile(suffix=".mindir") as file:
            file.write(mindir)
            file.flush()
            graph = self._load(file.name)
        cell, executor = self._cell_class(graph), self._core.GraphExecutor_.get_instance()
        cell._add_attr("graph_load_from_mindir", graph)
        phase = f"graph_load_from_mindir.kbuild{next(self._numbers)}"
        executor.generate_arguments_key(cell, tuple(examples), {}, False)
        with without_compile_cache(self._core):
            self._compile(executor, cell, tuple(examples), {}, phase, self._package.JitConfig().jit_config_dict)
        return lambda inputs: self._run(executor, inputs, phase), functools.partial(
            self._forget, executor, cell, {phase}
        )

    def on_forgetting(self, forget: Callable[[str], object]) -> None:
        """`forget` gets the phase of each graph that MindSpore frees."""

        def around(original: Callable[..., Any]) -> Callable[..., Any]:
            def forgetting(executor: Any, source: Any, phases: Any) -> Any:
                for phase in list(phases):
                    forget(phase)
                return original(executor, source, phases)

            return forgetting

        for executor in (self._core.GraphExecutor_, self._core.JitExecutor_):
            executor.del_net_res = around(executor.del_net_res)
