"""All the Python state that MindSpore could read as it compiles a function, as a value that can be compared."""

from __future__ import annotations

import collections
import functools
import os
import re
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
_PLAIN = (int, float, str, bytes, type(None))
_LIBRARIES = ("mindspore", "numpy", *getattr(sys, "stdlib_module_names", ("builtins", "math", "functools")))


_ASKS_IF_KNOWN = re.compile(r"isconstant|IsConstant|is_(sequence_\w+|dim|shape)_unknown|Is\w+UnKnown")
_KBUILDS_VARIABLES = ("MS_DEV_GRAPH_KERNEL_FLAGS",)


class NoFingerprintError(Exception):
    """Its message completes "The step ..."."""


def fingerprint_of(source: Any) -> list[Any]:
    """Of a function or a cell. Raises `NoFingerprintError`."""
    walk = _Walk(source)
    while walk.pending:
        while walk.pending:
            walk.visit(walk.pending.pop())
        walk.open_modules()
    if asked := sorted(filter(_ASKS_IF_KNOWN.fullmatch, walk.names)):
        raise NoFingerprintError(f"asks whether a size is known, by {asked[0]}")
    return [*walk.found, {name: text for name, text in os.environ.items() if name not in _KBUILDS_VARIABLES}]


class _Walk:
    def __init__(self, source: Any) -> None:
        self.pending, self.found, self._seen = [source], list[Any](), dict[int, Any]()
        self.names: set[str] = set()  # all that the program's code could look up
        self._unopened: list[dict[str, Any]] = []  # of each module, what has not been visited

    def visit(self, x: Any) -> None:
        package = sys.modules["mindspore"]
        if isinstance(x, _PLAIN):
            self.found.append(repr(x))
            self.names.update([x] if isinstance(x, str) else ())
        elif id(x) not in self._seen:
            self._seen[id(x)] = x
            if isinstance(x, package.Tensor):
                self.found.append((id(x), isinstance(x, package.Parameter) and x.requires_grad))
            elif isinstance(x, package.ops.Primitive):
                if hasattr(x, "infer_value") and ("<locals>" in type(x).__qualname__ or _is_users(type(x).__module__)):
                    raise NoFingerprintError("has a constexpr, which would see None for an unknown size")
                self.found.append(id(x))
            elif hasattr(type(x), "tobytes") and hasattr(x, "dtype"):
                self.found.append(hash(x.tobytes()))
            else:
                parts = self._parts_of(x)
                self.found.append((type(x), len(parts), getattr(x, "__code__", None) if parts else id(x)))
                self.pending += parts
        if len(self.found) > _MOST_OBJECTS:
            raise NoFingerprintError(f"can reach over {_MOST_OBJECTS:,} Python objects")

    def open_modules(self) -> None:
        """A module shows its numbers and texts, and whatever else some code or text names."""
        for members in self._unopened:
            shown = [name for name, x in members.items() if name in self.names or isinstance(x, _PLAIN)]
            self.pending += map(members.pop, shown)

    def _parts_of(self, x: Any) -> list[Any]:
        if isinstance(x, dict):
            return [*x.keys(), *x.values(), *_attributes_of(x)]
        if isinstance(x, (tuple, list, set, frozenset, collections.deque)):
            return list(x) or [None]
        if isinstance(x, types.FunctionType):
            names = list(_names_in(x.__code__)) if _is_users(x.__globals__.get("__name__")) else []
            self.names.update(names)
            cells = (cell.cell_contents for cell in x.__closure__ or () if cell != types.CellType())
            return [
                x.__defaults__,
                x.__kwdefaults__,
                *_attributes_of(x),
                getattr(x, "__wrapped__", None),
                *cells,
                *map(x.__globals__.get, names),
            ]
        if isinstance(x, types.ModuleType):
            members = vars(x).items() if _is_users(x.__name__) else ()
            self._unopened.append({name: value for name, value in members if not name.startswith("__")})
            return []
        if isinstance(x, type):
            return [value for kind in x.__mro__ if _is_users(kind.__module__) for value in vars(kind).values()]
        wrapped = ("__func__", "__self__", "func", "args", "keywords", "fget")  # of methods, partials and properties
        is_wrapper = type(x).__module__ in ("builtins", "functools")
        return [*(getattr(x, name) for name in wrapped if is_wrapper and hasattr(x, name)), *_attributes_of(x)]


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (text for text in code.co_consts if isinstance(text, str))
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, types.CodeType) else ()


def _attributes_of(x: Any) -> Iterator[Any]:
    is_cell = isinstance(x, sys.modules["mindspore"].nn.Cell)
    is_mindspores = is_cell or type(x).__module__.startswith("mindspore.")
    for name, value in getattr(x, "__dict__", {}).items():
        is_private = is_cell and name in _private_names() and name not in _CELLS_OWN
        if not (name.startswith("__") or is_private or (is_mindspores and name in _BOOKKEEPING)):
            yield value
    for kind in (kind for kind in type(x).__mro__ if _is_users(kind.__module__)):
        yield kind
        slots = (name for name, member in vars(kind).items() if isinstance(member, types.MemberDescriptorType))
        yield from (getattr(x, name, None) for name in slots)


@functools.cache
def _private_names() -> set[str]:
    """Those that MindSpore's own code sets on every cell."""
    methods = vars(sys.modules["mindspore"].nn.Cell).values()
    codes = (x.__code__ for x in methods if isinstance(x, types.FunctionType))
    return {text for code in codes for text in (*code.co_names, *code.co_consts) if str(text).startswith("_")}
