"""Serves a graph at new sizes without compiling it again, once a size of its inputs has changed.

MindSpore compiles the function once more with those sizes unknown, so Python that depends on them is in that graph.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import kbuild_link as link
from . import kbuild_sizes as sizing
from .kbuild_arguments import Arguments, UnfitError
from .kbuild_captured import Captured
from .kbuild_closeness import gap_and_size
from .kbuild_dropout import first_state
from .kbuild_exporting import exported
from .kbuild_fingerprint import NoFingerprintError, fingerprint_of
from .kbuild_mindspore import compiling_apart
from .kbuild_plans import NoPlanError, Plan, Plans, SizedPlan
from .kbuild_repeats import Generators, drawing_again
from .kbuild_states import state_of

if TYPE_CHECKING:
    from .kbuild_compiling import Graph

_CLOSENESS, _UPDATE_CLOSENESS = 1e-3, 2e-2
_NOISY_SHARE = 0.01  # of the updated elements. Adam makes a whole step of a gradient that is only rounding
_MOST_FAMILIES = 64
_ARGUMENTS_NUMBER = re.compile(r"(\.\d{18,}(\.\d{10,})?)\.\d+")  # in a phase, after a time and a cell's `id`


class _Family:
    """The compiles of one function that differ only in the sizes of its inputs."""

    def __init__(self, first: Graph, fingerprint: Any) -> None:
        self.first, self.fingerprint, self.samples = first, fingerprint, [_shapes_of(first)]
        self.sized: tuple[SizedPlan, Captured] | None = None
        self.is_refused = False


class Lengths:
    def __init__(self, plans: Plans, compile_unfused: Callable[[Graph], Any]) -> None:
        self._plans, self._mindspore, self._compile_unfused = plans, plans.mindspore, compile_unfused
        self._families: dict[Any, _Family] = {}
        self._numbers = itertools.count()

    def note_compiled(self, graph: Graph) -> None:
        """It has a plan of its own."""
        key = _key_of(graph)
        if key and (key not in self._families or not self._plans.plan_for(self._families[key].first.phase)):
            self._families = dict(list(self._families.items())[-_MOST_FAMILIES:])
            self._families[key] = _Family(graph, _fingerprint(graph))

    def serve(self, graph: Graph, folder: str, unwanted: Sequence[str]) -> bool:
        """Whether the graph now runs by a plan for any sizes."""
        family = self._families.get(key := _key_of(graph))
        if not family or family.is_refused or not self._plans.plan_for(family.first.phase):
            return False
        if family.fingerprint != _fingerprint(graph):  # a compile of its own would see what has changed
            del self._families[key]
            return False
        shapes = _shapes_of(graph)
        if not (family.sized and family.sized[0].sizes_in(shapes)):
            family.samples += [shapes] * (shapes not in family.samples and min(sum(shapes, (2,))) >= sizing.LEAST)
            if family.sized or not sizing.is_time_for_symbols(family.samples):
                return False
            try:
                family.sized = self._for_any_sizes(graph, family, folder, unwanted)
            except NoPlanError as error:
                family.is_refused = True
                link.note(link.EACH_SIZE + str(error))
                return False
            family.fingerprint = _fingerprint(graph)
        sized, captured = family.sized
        if not (sizes := sized.sizes_in(shapes)):
            return False
        self._mindspore.borrow_phase(graph.phase, family.first.phase)
        parameters = functools.partial(self._mindspore.core.parameters_of, graph.executor, family.first.phase)
        bare = graph._replace(arguments=[_Given if _is_tensor(x) else x for x in graph.arguments])
        self._plans.take(graph.phase, sized.at(sizes, parameters), captured, functools.partial(self._compile_now, bare))
        return True

    def _compile_now(self, graph: Graph, inputs: tuple[Any, ...]) -> None:
        """For a call that no plan can take."""
        given = iter(inputs)
        self._mindspore.borrow_phase(graph.phase, None)
        with compiling_apart(graph.source):
            self._compile_unfused(
                graph._replace(arguments=tuple(next(given) if x is _Given else x for x in graph.arguments))
            )

    def _for_any_sizes(self, graph: Graph, family: _Family, folder: str, unwanted: Sequence[str]) -> Any:
        if isinstance(family.fingerprint, str):
            raise NoPlanError(family.fingerprint)
        mindspore, phase = self._mindspore, f"export.mindir.kbuild_sizes{next(self._numbers)}"
        shapes, sizes = sizing.general_shapes(family.samples)
        general = iter(shapes)
        arguments = tuple(mindspore.example(next(general), x.dtype) if _is_tensor(x) else x for x in graph.arguments)
        with drawing_again(graph.generators), mindspore.meeting_tensors() as met:
            try:
                mindspore.compile_for_export(graph.executor, graph.source, arguments, phase, graph.config)
            except Exception as error:
                raise NoPlanError("does not compile with a size unknown") from error
            if not Generators.now().equals(graph.generators):
                raise NoPlanError("draws new seeds or numbers whenever it is compiled")
        mindir, export = exported(mindspore, graph._replace(arguments=arguments, phase=phase))
        sized = self._plans.load_sized(mindir, folder, unwanted, shapes, sizes[-1])
        self._compare(family.first, sized)
        return sized, Captured(met.values(), sized.document["constants"], mindir, export)

    def _compare(self, first: Graph, sized: SizedPlan) -> None:
        """At the first sizes, the two plans must agree. It changes nothing of the program's."""
        mindspore, static = self._mindspore, self._plans.plan_for(first.phase)
        if not static or not (sizes := sized.sizes_in(_shapes_of(first))):
            raise NoPlanError("takes other sizes with one unknown than it did at first")
        mindspore.wait()
        inputs, parameters = (
            [x for x in first.arguments if _is_tensor(x)],
            mindspore.core.parameters_of(first.executor, first.phase),
        )
        try:
            (results, updated), (others, other_updated) = (
                self._trial(plan, inputs, parameters) for plan in (static, sized.at(sizes, None))
            )
        except (UnfitError, RuntimeError, KeyError) as error:
            raise NoPlanError("could not be tried with a size unknown") from error

        def is_close(x: Any, y: Any, before: Any, closeness: float) -> bool:
            gap, size = gap_and_size(x, y, before) if (x.shape, x.dtype) == (y.shape, y.dtype) else (1, None)
            return gap <= closeness * (size or 0)

        with np.errstate(all="ignore"):
            agrees = results.keys() == others.keys() and updated.keys() == other_updated.keys()
            agrees = agrees and all(
                is_close(others[key], x, 0, _CLOSENESS * 20 ** (x.size > 1)) for key, x in results.items()
            )
            pairs = ((x, other_updated[name], parameters[name].asnumpy()) for name, x in updated.items() if agrees)
            off = sum(x.size for x, other, before in pairs if not is_close(other, x, before, _UPDATE_CLOSENESS))
        if not agrees or off > _NOISY_SHARE * sum(x.size for x in updated.values()):
            raise NoPlanError("gives other results with a size unknown")

    def _trial(
        self, plan: Plan, inputs: list[Any], parameters: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its results, and the parameters that it writes, as arrays."""
        document, over = plan.document, self._mindspore.tensor_over
        given = [*inputs, *(parameters[name] for name in document["parameters"])]
        given = [over(x.asnumpy().copy()) if slot in document["written"] else x for slot, x in enumerate(given)]
        with contextlib.ExitStack() as restoring:
            for seeds, state in plan.generators:
                restoring.callback(state.fill, int(state[0]))
                state.fill(first_state(*seeds) if any(seeds) else 1)
            result = self._plans.run(plan._replace(arguments=Arguments(document, self._mindspore, None)), tuple(given))
        names = dict(enumerate(document["parameters"], len(inputs)))
        updated = {names[slot]: given[slot].asnumpy() for slot in document["written"] if slot in names}
        return state_of({}, (), result), updated


def _fingerprint(graph: Graph) -> list[Any] | str:
    """Or why it has none."""
    try:
        return fingerprint_of(graph.source)
    except NoFingerprintError as error:
        return str(error)


class _Given:
    """Stands for a tensor among a graph's arguments."""


def _is_tensor(x: Any) -> bool:
    return type(x) is sys.modules["mindspore"].Tensor and not x.const_arg


def _shapes_of(graph: Graph) -> list[sizing.Shape]:
    return [x.shape for x in graph.arguments if _is_tensor(x)]


def _key_of(graph: Graph) -> Any:
    """None if it is given anything but tensors and plain constants."""
    if graph.keywords or not all(
        _is_tensor(x) or type(x) in (int, float, bool, str, type(None)) for x in graph.arguments
    ):
        return None
    kinds = tuple((x.dtype, x.ndim) if _is_tensor(x) else repr(x) for x in graph.arguments)
    return _ARGUMENTS_NUMBER.sub(r"\1", graph.phase), kinds, repr(graph.config)
