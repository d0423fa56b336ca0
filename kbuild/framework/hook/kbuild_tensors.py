"""What the tracer does with MindSpore's tensors, and its deferred ones: those that have a shape and no value yet.

A deferred tensor is of MindSpore's own class, since programs and MindSpore itself ask for a tensor's exact type.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

# What a deferred tensor holds meanwhile. Most ops would fail on it, if one were to get past the tracer.
_PLACEHOLDER = np.empty((0, 7, 0, 11, 0), np.complex128)
_FIELDS_AT_REST = "init init_flag init_finished const_arg param_info symbolic_shape virtual_flag device is_meta"


class Kind(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    is_parameter: bool = False
    is_trainable: bool = False
    is_contiguous: bool = True


class Tensors:
    def __init__(self, package: Any, core: Any, wait: Callable[[], None]) -> None:
        """Raises `AttributeError` if MindSpore lacks a name."""
        self.base, self.dtype_class, self.float32, self.wait = core.TensorPy, core.typing.Type, package.float32, wait
        self._tensor, self._parameter, self.over = package.Tensor, package.Parameter, self.base.from_numpy
        self.array_of, self._assign = self.base.asnumpy, self.base.assign_value_cpp
        self._address_of, self._offset_of = self._tensor.data_ptr, self.base.storage_offset
        self._hooks_of, self._is_contiguous = self.base.hooks, self.base.is_contiguous
        self._deferred: dict[int, tuple[Any, Kind]] = {}  # by `id`, with a weak reference

    def is_parameter(self, x: Any) -> bool:
        return self._parameter in type(x).__mro__

    def kind_of_input(self, x: Any) -> Kind | None:
        """None if a trace cannot take it."""
        is_parameter = type(x) is not self._tensor and self.is_parameter(x)
        if not (is_parameter or type(x) is self._tensor) or x.init is not None or self._hooks_of(x):
            return None
        return Kind(x._shape, x._dtype, is_parameter, is_parameter and x.requires_grad, self._is_contiguous(x))

    def memory_of(self, x: Any) -> int:
        """The same for a tensor and all its views."""
        return int(self._address_of(x) - self._offset_of(x) * x._itemsize) if x._size else id(x)

    def among(self, values: Any) -> Iterator[Any]:
        for x in values:
            if isinstance(x, self.base):
                yield x
            elif isinstance(x, (tuple, list, dict, slice)):
                parts = (x.start, x.stop, x.step) if isinstance(x, slice) else x.values() if isinstance(x, dict) else x
                yield from self.among(parts)

    def mapped(self, function: Callable[[Any], Any], value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(self.mapped(function, item) for item in value)
        if type(value) is dict:
            return {key: self.mapped(function, item) for key, item in value.items()}
        return function(value) if isinstance(value, self.base) else value

    def copy_of(self, x: Any) -> Any:
        return self.over(self.array_of(x).copy())

    def deferred(self, kind: Kind) -> tuple[Any, Any]:
        """A new one, and a weak reference to it."""
        tensor = self.over(_PLACEHOLDER)
        self._deferred[id(tensor)] = (reference := weakref.ref(tensor)), kind
        return tensor, reference

    def is_deferred(self, x: Any) -> bool:
        return id(x) in self._deferred and self._deferred[id(x)][0]() is x

    def resolve(self, deferred: Any, real: Any) -> Any:
        """Gives it the other's memory and history."""
        if self.is_deferred(deferred):
            self._assign(deferred, real)  # first, as another thread may be looking
            del self._deferred[id(deferred)]
        return deferred

    def forget_dropped(self) -> None:
        for key in [key for key, (reference, _) in self._deferred.items() if reference() is None]:
            del self._deferred[key]

    def fields(self, demand: Callable[[Any], Any]) -> Iterator[tuple[str, Any]]:
        """What stands for the fields of MindSpore's tensors. `demand` finds the value of a deferred one."""
        deferred = self._deferred

        def like(kind: Kind) -> Any:
            return self._tensor(shape=(0,), dtype=kind.dtype)

        def getter(real: Callable[[Any], Any], of_kind: Callable[[Kind], Any] | None) -> Callable[[Any], Any]:
            def get(tensor: Any) -> Any:
                if not (found := deferred.get(id(tensor))) or found[0]() is not tensor:
                    return real(tensor)
                return of_kind(found[1]) if of_kind else real(demand(tensor))

            return get

        def setter(real: Any) -> Callable[[Any, Any], None]:
            return lambda tensor, value: real.__set__(demand(tensor) if self.is_deferred(tensor) else tensor, value)

        told: dict[str, Callable[[Kind], Any]] = {
            "_shape": lambda kind: kind.shape,
            "_dtype": lambda kind: kind.dtype,
            "_size": lambda kind: math.prod(kind.shape),
            "_itemsize": lambda kind: like(kind)._itemsize,
            "_nbytes": lambda kind: math.prod(kind.shape) * like(kind)._itemsize,
        }
        for name, member in vars(self.base).items():
            is_own = name not in vars(self._tensor) and name not in _FIELDS_AT_REST.split()
            if is_own and type(member).__name__ == "getset_descriptor":
                yield name, property(getter(member.__get__, told.get(name)), setter(member))
        for name in ("shape", "dtype"):  # each is Python that reads the field; this saves a call
            yield name, vars(self._tensor)[name].getter(getter(vars(self.base)[f"_{name}"].__get__, told[f"_{name}"]))
        yield "dim", getter(self.base.dim, lambda kind: len(kind.shape))
        yield "is_complex", getter(self.base.is_complex, lambda kind: like(kind).is_complex())
        yield "is_signed", getter(self.base.is_signed, lambda kind: like(kind).is_signed())
