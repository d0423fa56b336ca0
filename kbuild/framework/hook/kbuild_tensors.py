"""What the tracer does with MindSpore's tensors, and its deferred ones: those that have a shape and no value yet."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

# What a deferred tensor holds meanwhile. An op that got past the tracer would fail on it, and not give a number.
_PLACEHOLDER = np.empty((0, 7, 0, 11, 0), np.complex128)
_FIELDS_AT_REST = ("init", "init_flag", "init_finished", "const_arg", "param_info", "symbolic_shape", "virtual_flag")


class Kind(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    is_parameter: bool = False
    is_trainable: bool = False
    is_contiguous: bool = True


class Tensors:
    def __init__(self, package: Any, core: Any, wait: Callable[[], None], demand: Callable[[Any], Any]) -> None:
        """`demand` finds the value of a deferred tensor. Raises `AttributeError` if MindSpore lacks a name."""
        self.base, self.dtype_class, self.float32, self.wait = core.TensorPy, core.typing.Type, package.float32, wait
        self._tensor, self._parameter, self.over = package.Tensor, package.Parameter, package.Tensor.from_numpy
        self.array_of, self._assign = self.base.asnumpy, self.base.assign_value_cpp
        self._address_of, self._offset_of = self._tensor.data_ptr, self.base.storage_offset
        self._hooks_of, self._is_contiguous = self.base.hooks, self.base.is_contiguous
        self.deferred_class = _deferred_class(self._tensor, self.base, demand)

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

    def is_deferred(self, x: Any) -> bool:
        return type(x) is self.deferred_class

    def deferred(self, kind: Kind) -> Any:
        tensor = self.over(_PLACEHOLDER)
        tensor.__class__ = self.deferred_class
        tensor._kbuild_kind = kind
        return tensor

    def resolve(self, deferred: Any, real: Any) -> Any:
        """Turns it into an ordinary tensor with the other's memory and history."""
        if self.is_deferred(deferred):
            self._assign(deferred, real)  # first, as another thread may be looking
            deferred.__class__ = self._tensor
            del deferred._kbuild_kind
        return deferred


def _deferred_class(tensor_class: Any, base: Any, demand: Callable[[Any], Any]) -> Any:
    def field(name: str) -> property:
        def get(self: Any) -> Any:
            return getattr(demand(self), name)

        def set_to(self: Any, value: Any) -> None:
            setattr(demand(self), name, value)

        return property(get, set_to)

    def like(self: Any) -> Any:
        return tensor_class(shape=(0,), dtype=self.dtype)

    fields = (name for name, x in vars(base).items() if type(x).__name__ == "getset_descriptor")
    members: dict[str, Any] = {name: field(name) for name in fields if name not in (*_FIELDS_AT_REST, "device")}
    members |= dict.fromkeys(("shape", "_shape"), property(lambda self: self._kbuild_kind.shape))
    members |= dict.fromkeys(("dtype", "_dtype"), property(lambda self: self._kbuild_kind.dtype))
    members |= {
        "_size": property(lambda self: int(np.prod(self.shape, dtype=np.int64))),
        "_itemsize": property(lambda self: like(self)._itemsize),
        "_nbytes": property(lambda self: self._size * self._itemsize),
        "dim": lambda self: len(self.shape),
        "is_complex": lambda self: like(self).is_complex(),
        "is_signed": lambda self: like(self).is_signed(),
        "__module__": tensor_class.__module__,
    }
    return type(tensor_class)(tensor_class.__name__, (tensor_class,), members)
