"""Finds every way in which eager Python reaches MindSpore's C++, and puts the tracer in front of each."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from . import kbuild_callees as callees
from . import kbuild_dropout as dropout
from .kbuild_callees import Callee, Role
from .kbuild_mindspore import classes_named

_REACHES_CPP = re.compile(r"pyboost_\w+|_run_op|run_op_async|super|_tensordump_exec")
_ONLY_METADATA = ("dim", "is_complex", "is_signed", "is_init", "gather_nd", "gather_elements", "from_numpy")
_GRADIENT_CALLS = ("new_graph", "end_graph", "grad", "check_run", "set_grad_flag", "grad_flag", "high_order")
_GRADIENT_CALLS += ("requires_grad", "enable_grad")  # type: ignore[assignment]
_SETTINGS = ("set_enable_grad", "set_mixed_precision_type")
# The flags of a gradient's operation that decide what MindSpore's executor gives.
_GRADIENT_FLAGS = ("get_all", "get_by_list", "get_by_position", "sens_param")
# Python of MindSpore's that hands tensors to C++, or changes how ops run there.
_OTHERS = {
    "_JitExecutor": ("__call__", "compile"),
    "Cell": ("compile", "compile_and_run"),
    "_Function": ("apply",),
    "AmpDecorator": ("__enter__", "__exit__"),
    "COOTensor": ("__init__",),
    "CSRTensor": ("__init__",),
    "RowTensor": ("__init__",),
    "Tensor": ("data", "_requires_grad"),
    "Parameter": ("data", "requires_grad", "set_data", "register_hook"),
}
_MISSING = object()


class Listener(Protocol):
    tape: Any  # None while nothing is traced

    def call(self, callee: Callee, function: Any, receiver: Any, operands: Any, keywords: dict[str, Any]) -> Any: ...


class Intercepts:
    def __init__(self, package: Any, core: Any, listener: Listener, fields: Iterable[tuple[str, Any]]) -> None:
        """`fields` go on the class of tensors. Raises `AttributeError` if MindSpore lacks a name."""
        self._package, self._core, self._listener = package, core, listener
        self.undifferentiated: set[int] = set()  # the functions that have really run for a gradient still to come
        self.mixed_precisions = 0  # how many cells have really set one
        self._primitives: dict[int, tuple[Any, dict[str, Any], Callee, dict[Any, int]]] = {}
        self._run_dropout = package.ops.Dropout.__call__
        self._fields = dict(fields)
        found = [*self._for_primitives(), *self._for_tensors(), *self._for_executor(), *self._for_others()]
        self._changes = [(owner, name, vars(owner).get(name, _MISSING), new) for owner, name, new in found]
        self._is_installed = False

    def install(self) -> None:
        self._is_installed = True
        for owner, name, _, new in self._changes:
            setattr(owner, name, new)

    def remove(self) -> None:
        for owner, name, old, new in self._changes if self._is_installed else ():
            if vars(owner).get(name) is new:
                delattr(owner, name) if old is _MISSING else setattr(owner, name, old)
        self._changes = [x for x in self._changes if vars(x[0]).get(x[1], _MISSING) is x[2]]  # the program's stay
        self._is_installed = False

    @contextlib.contextmanager
    def removed(self) -> Iterator[None]:
        """MindSpore's compiler reads the source of what it meets, and knows its own functions by identity."""
        was_installed = self._is_installed
        self.remove()
        try:
            yield
        finally:
            if was_installed:
                self.install()

    @contextlib.contextmanager
    def keeping_attributes(self) -> Iterator[None]:
        """A compile notes things on the program's own primitives, as `N` on a `Stack`. They would make a new trace."""
        alive = (reference() for reference, *_ in list(self._primitives.values()))
        before = [(primitive, dict(primitive.attrs)) for primitive in alive if primitive is not None]
        try:
            yield
        finally:
            for primitive, attributes in before:
                for name, value in list(primitive.attrs.items()):
                    if name not in attributes:
                        primitive.del_prim_attr(name)
                    elif value is not attributes[name]:
                        primitive.add_prim_attr(name, attributes[name])

    def _front(self, callee: Callee, real: Any, has_receiver: bool = False) -> Any:
        listener = self._listener

        def front(*operands: Any, **keywords: Any) -> Any:
            if listener.tape is None:
                return real(*operands, **keywords)
            if has_receiver:
                return listener.call(callee, real, operands[0], operands[1:], keywords)
            return listener.call(callee, real, None, operands, keywords)

        return functools.update_wrapper(front, real, updated=())

    def _for_primitives(self) -> Iterator[tuple[Any, str, Any]]:
        for kind in dict.fromkeys(_family(self._package.ops.Primitive)):
            code = getattr(vars(kind).get("__call__"), "__code__", None)
            if kind is self._package.ops.Dropout:
                yield kind, "__call__", self._dropout_front()
            elif code and kind.__module__.startswith("mindspore.") and any(map(_REACHES_CPP.fullmatch, code.co_names)):
                yield kind, "__call__", self._primitive_front(kind.__call__)
        inner = vars(sys.modules["mindspore.ops.auto_generate.pyboost_inner_prim"])
        kinds = [x for name, x in inner.items() if name.startswith("_Pyboost")]
        for kind in (*kinds, *(x for name, x in vars(self._core).items() if re.fullmatch(r"\w+Functional_", name))):
            yield kind, "__call__", self._front(callees.of_function(kind), kind.__call__, has_receiver=True)

    def _known(self, primitive: Any) -> tuple[Any, dict[str, Any], Callee, dict[Any, int]]:
        """With the state of its generator for each kind of operand, as MindSpore has a kernel for each."""
        known = self._primitives.get(key := id(primitive))
        with contextlib.suppress(ValueError, RuntimeError):  # an array is one of its attributes
            if known and known[1] == primitive.attrs:
                return known
        reference = known[0] if known else weakref.ref(primitive, lambda _: self._primitives.pop(key, None))
        callee = callees.of_primitive(primitive.name, type(primitive), primitive.attrs)
        self._primitives[key] = known = reference, dict(primitive.attrs), callee, {}
        return known

    def _primitive_front(self, real: Any) -> Any:
        listener, known = self._listener, self._known

        @functools.wraps(real)
        def front(primitive: Any, *operands: Any, **keywords: Any) -> Any:
            if listener.tape is None:
                return real(primitive, *operands, **keywords)
            return listener.call(known(primitive)[2], real, primitive, operands, keywords)

        return front

    def _dropout_front(self) -> Any:
        real, package, listener = self._run_dropout, self._package, self._listener
        alone = callees.callee("Dropout", Role.ALONE, "Dropout of another type")

        def from_state(drawing: tuple[float, int], x: Any) -> Any:
            primitive = package.ops.Dropout(drawing[0], *dropout.seeds_for(drawing[1]))
            return real(primitive.add_prim_attr("random_cache", False), x)

        @functools.wraps(real)
        def front(primitive: Any, x: Any) -> Any:
            _, _, callee, states = self._known(primitive)
            if callee.role is not Role.DROPOUT or getattr(x, "dtype", None) not in (package.float32, package.float64):
                return listener.call(alone, real, primitive, (x,), {})
            kind, is_kept = (x.shape, x.dtype), primitive.attrs.get("random_cache", True)
            state = (is_kept and states.get(kind)) or dropout.first_state(primitive.Seed0, primitive.Seed1)
            states[kind] = dropout.after_draws(state, x.size)
            return listener.call(callee, from_state, (primitive.keep_prob, state), (x,), {})

        return front

    def _for_tensors(self) -> Iterator[tuple[Any, str, Any]]:
        tensor = self._package.Tensor
        for name in dir(tensor):
            member = inspect.getattr_static(tensor, name)
            is_cpp = isinstance(member, types.MethodDescriptorType) and not hasattr(object, name)
            calls_cpp = isinstance(member, types.FunctionType) and "TensorPy_" in member.__code__.co_names
            if (is_cpp or calls_cpp or name == "contiguous") and name not in _ONLY_METADATA:
                yield tensor, name, (front := self._front(callees.of_method(name), member))
                front.__wrapped__ = _by_name(name) if is_cpp else member
            elif isinstance(member, types.FunctionType) and not member.__module__.startswith("mindspore."):
                raise AttributeError(f"its own Tensor.{name}, which was replaced before kbuild was attached")
        yield from ((tensor, name, member) for name, member in self._fields.items() if name not in _OTHERS["Tensor"])
        yield tensor, "__init__", self._front(callees.callee("Tensor()", Role.ALONE), tensor.__init__, True)

    def _for_executor(self) -> Iterator[tuple[Any, str, Any]]:
        executor = self._core.PyNativeExecutor_
        for name in (*_GRADIENT_CALLS, *_SETTINGS):
            yield executor, name, self._executor_front(name, self._noting(name, getattr(executor, name)))
        for name in vars(executor):
            if not name.startswith("_") and name not in ("get_instance", *_GRADIENT_CALLS, *_SETTINGS):
                yield executor, name, self._front(callees.callee(name, Role.UNKNOWN), getattr(executor, name))

    def _executor_front(self, name: str, real: Any) -> Any:
        listener, plain = self._listener, callees.callee(name, Role.GRADIENT)

        def front(executor: Any, *operands: Any, **keywords: Any) -> Any:
            if listener.tape is None:
                return real(executor, *operands, **keywords)
            if name in _SETTINGS or name == "set_grad_flag":
                role = Role.SETTING if name in _SETTINGS else Role.GRADIENT
                callee, function = callees.callee(name, role, f"{name}{operands}"), lambda _: real(executor, *operands)
                return listener.call(callee, function, operands, (), {})
            callee = plain
            if name == "grad":  # its operation, the function, the weights, the positions, and whether it has aux
                flags = [flag for flag in _GRADIENT_FLAGS if getattr(operands[0], flag, False)]
                callee = callees.callee(name, Role.GRADIENT, f"grad{flags, operands[3:5]}")
            return listener.call(callee, real, executor, operands, keywords)

        return front

    def _noting(self, name: str, real: Any) -> Any:
        """Keeps track of the executor's state where it has no way to ask."""

        def noting(executor: Any, *operands: Any, **keywords: Any) -> Any:
            if name == "new_graph":
                self.undifferentiated.add(id(operands[0]))
            elif name == "grad":
                self.undifferentiated.discard(id(operands[1]))
            else:
                self.mixed_precisions += 1 if operands[1] else -1
            return real(executor, *operands, **keywords)

        return noting if name in ("new_graph", "grad", "set_mixed_precision_type") else real

    def _for_others(self) -> Iterator[tuple[Any, str, Any]]:
        for class_name, names in _OTHERS.items():
            if not (kinds := classes_named(class_name)):
                raise AttributeError(class_name)
            for kind, name in ((kind, name) for kind in kinds for name in names):
                member = inspect.getattr_static(kind, name)
                member = self._fields.get(name, member) if member is vars(self._core.TensorPy).get(name) else member
                role = Role.ALONE if name == "__init__" else Role.UNKNOWN
                front: Callable[[Any], Any] = functools.partial(
                    self._front, callees.callee(f"{class_name}.{name}", role)
                )
                if isinstance(member, classmethod):
                    yield kind, name, classmethod(front(member.__func__))
                elif hasattr(member, "__set__"):
                    yield kind, name, property(getattr(member, "fget", member.__get__), front(member.__set__))
                else:
                    yield kind, name, front(member)


def _by_name(name: str) -> Any:
    """What MindSpore's compiler reads in place of a method that the program has kept, as `add = Tensor.add` does."""

    def method(tensor, *operands, **keywords):  # type: ignore[no-untyped-def]
        return getattr(tensor, name)(*operands, **keywords)

    return method


def _family(kind: Any) -> Iterator[Any]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)
