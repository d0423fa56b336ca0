"""All the Python state that MindSpore could read as it compiles a function, as a value that can be compared."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

_MOST_OBJECTS = 50_000
_BOOKKEEPING = {"arguments_key", "compile_cache", "phase_cache", "current_phase", "phase", "grad_fn"}
_CELLS_OWN = {
    "_cells",
    "_params",
    "_params_list",
    "_buffers",
    "_forward_hook",
    "_forward_pre_hook",
    "_func_graph_flags",
}
_LIBRARIES = ("mindspore", "numpy", *getattr(sys, "stdlib_module_names", ("builtins", "math", "functools")))


def fingerprint_of(source: Any) -> list[Any] | None:
    """Of a function or a cell. None if too much can be reached from it."""
    package, found, seen = sys.modules["mindspore"], list[Any](), dict[int, Any]()
    pending: list[tuple[Any, tuple[str, ...]]] = [(source, ())]
    while pending:
        x, names = pending.pop()
        if x is None or isinstance(x, (int, float, str, bytes)):
            found.append(repr(x))
        elif id(x) not in seen:
            seen[id(x)] = x
            if isinstance(x, package.Tensor):
                found.append((id(x), isinstance(x, package.Parameter) and x.requires_grad))
            elif hasattr(type(x), "tobytes") and hasattr(x, "dtype"):
                found.append(hash(x.tobytes()))
            else:
                parts = list(_parts_of(x, names))
                found.append((type(x), len(parts), getattr(x, "__code__", None) if parts else id(x)))
                pending += parts
        if len(found) > _MOST_OBJECTS:
            return None
    return found


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, types.CodeType) else ()


def _parts_of(x: Any, names: tuple[str, ...]) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """With each, the names in the code that leads to it: a module shows only those."""
    parts: list[Any] = []
    if isinstance(x, dict):
        parts = [*x.keys(), *x.values()]
    elif isinstance(x, (tuple, list, set, frozenset)):
        parts = list(x) or [None]
    elif isinstance(x, types.FunctionType):
        names = tuple(_names_in(x.__code__))
        parts = [x.__defaults__, x.__kwdefaults__, getattr(x, "__wrapped__", None)]
        parts += [cell.cell_contents for cell in x.__closure__ or () if cell != types.CellType()]
        parts += [x.__globals__.get(name) for name in names if _is_users(x.__globals__.get("__name__"))]
    elif isinstance(x, types.ModuleType):
        parts = [vars(x).get(name) for name in names if _is_users(x.__name__)]
    elif isinstance(x, type):
        parts = [value for kind in x.__mro__ if _is_users(kind.__module__) for value in vars(kind).values()]
    elif not isinstance(x, sys.modules["mindspore"].ops.Primitive):
        wrapped = ("__func__", "__self__", "func", "args", "keywords", "fget")  # of methods, partials and properties
        is_wrapper = type(x).__module__ in ("builtins", "functools")
        parts = [getattr(x, name) for name in wrapped if is_wrapper and hasattr(x, name)]
        is_cell = isinstance(x, sys.modules["mindspore"].nn.Cell)
        for name, value in getattr(x, "__dict__", {}).items():
            is_mindspores = name in _BOOKKEEPING or (is_cell and name in _private_names() and name not in _CELLS_OWN)
            parts += [] if is_mindspores or name.startswith("__") else [value]
        parts += [type(x)] * _is_users(type(x).__module__)
    return ((part, names) for part in parts)


@functools.cache
def _private_names() -> set[str]:
    """Those that MindSpore's own code sets on every cell."""
    methods = vars(sys.modules["mindspore"].nn.Cell).values()
    codes = (x.__code__ for x in methods if isinstance(x, types.FunctionType))
    return {text for code in codes for text in (*code.co_names, *code.co_consts) if str(text).startswith("_")}
