"""Gets the MindIR of a compiled graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from .kbuild_dumps import calls_python_only_for_none
from .kbuild_mindspore import MindSpore
from .kbuild_plans import NoPlanError
from .kbuild_process import variable_set
from .kbuild_repeats import drawing_again

if TYPE_CHECKING:
    from .kbuild_compiling import Graph


def exported(mindspore: MindSpore, graph: Graph) -> tuple[bytes, Callable[[], bytes]]:
    """Also a function that exports it anew. Raises `NoPlanError`."""
    with contextlib.suppress(RuntimeError):
        return (export := functools.partial(mindspore.mindir_of, graph.executor, graph.phase))(), export
    if graph.keywords or not calls_python_only_for_none(mindspore.core.dump(graph.executor, graph.phase)):
        raise NoPlanError("calls into Python, as it does to return a dict")
    # Under the strict syntax, None is a constant.
    phase, config = f"export.mindir.{graph.phase}", graph.config | {"jit_syntax_level": "STRICT"}
    try:
        with drawing_again(graph.generators), variable_set("MS_DEV_JIT_SYNTAX_LEVEL", "0"):
            mindspore.compile_for_export(graph.executor, graph.source, graph.arguments, phase, config)
        return (export := functools.partial(mindspore.mindir_of, graph.executor, phase))(), export
    except Exception as error:
        raise NoPlanError("returns None, and does not compile under the strict syntax") from error
