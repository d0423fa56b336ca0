"""Loads a CPU kernel's library, and calls it as MindSpore does."""

import _ctypes
import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_void_p
from typing import Any, Self

from kbuild.compiler.ir.layout import dense_strides
from kbuild.description.graph import Shape
from kbuild.reference.arrays import Array
from kbuild.runtime.libraries import load_library

_ELF_MACHINES = {b"\x3e\x00": "x86_64", b"\xb7\x00": "aarch64"}


def host_lacks(library: bytes, target: Mapping[str, Any]) -> str | None:
    """Why this host cannot run a library. `target` is from its `.json`, and only `native` states one."""
    host = os.uname().machine
    arch = target.get("arch") or _ELF_MACHINES.get(library[18:20], host)
    if arch != host:
        return f"it is built for {arch}, and this host is {host}"
    if not target.get("features"):
        return None
    import llvmlite.binding as llvm

    present = llvm.get_host_cpu_features()
    missing = [feature for feature in target["features"] if not present.get(feature)]
    return f"this host's CPU lacks {', '.join(missing)}" if missing else None


class ContractError(Exception):
    """A kernel broke the calling convention. The message completes "The kernel ..."."""


def _words(words: Sequence[int]) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(words))(*words)


class Sizes:
    """What a kernel of unknown sizes is told of its tensors: for each an offset of 0, its shape, and its strides."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self.rows = [(ctypes.c_int64 * (1 + 2 * len(x)))(0, *x, *dense_strides(x)) for x in shapes]
        self._table = _words([ctypes.addressof(row) for row in self.rows])
        self.address = ctypes.addressof(self._table)


class Kernel:
    """A loaded `.so`."""

    def __init__(self, library: bytes, name: str, dynamic: bool = False) -> None:
        """`name` and `dynamic` are the description's. Raises `OSError` if the library does not load."""
        self._name, self.is_dynamic, symbol = name, dynamic, name if dynamic else f"{name}_kernel"
        self.library = load_library(library)
        try:
            self.entry = self.library[symbol]
        except AttributeError:
            self.close()
            raise ContractError(f"does not export {symbol}") from None
        self.entry.restype = None
        self.checked = self.companion("checked", ctypes.c_char_p)  # gives the message of a failure, and raises nothing

    def bind(self, callbacks: int, arrays: Sequence[Array]) -> Callable[[], bytes | None]:
        """A call on the inputs and then the outputs, which must outlive it. It gives the message of a failure.

        `callbacks` is `Runtime.address`. MindSpore gives a kernel of unknown sizes none, and that is the call that 0
        makes; a failure then ends the process.
        """
        addresses = [x.ctypes.data for x in arrays]
        if not self.is_dynamic:
            return functools.partial(self.checked or self.entry, _words([callbacks, *addresses]))
        sizes = Sizes([x.shape for x in arrays])
        if callbacks and (sized := self.checked or self.companion("sized")):
            return lambda: sized(_words([callbacks, *addresses, sizes.address]))
        return lambda: self.entry(_words(addresses), c_void_p(sizes.address))

    def companion(self, suffix: str, result: Any = None) -> Any:
        """A further function that `native` gives the kernels that need it, or None."""
        with contextlib.suppress(AttributeError):
            function = self.library[f"{self._name}_{suffix}"]
            function.restype = result
            return function

    def output_shapes(self, inputs: Sequence[Shape], declared: Sequence[Shape]) -> list[Shape] | None:
        """For a kernel of unknown sizes. None if the inputs do not fit one another."""
        sizes = Sizes([*inputs, *declared])
        fits = self.companion("shapes", ctypes.c_int)(_words([*[0] * (1 + len(sizes.rows)), sizes.address]))
        return [tuple(row[1 : 1 + len(x)]) for row, x in zip(sizes.rows[len(inputs) :], declared)] if fits else None

    def close(self) -> None:
        _ctypes.dlclose(self.library._handle)

    def close_when_unused(self) -> None:
        weakref.finalize(self, _ctypes.dlclose, self.library._handle).atexit = False  # a daemon thread may be in a call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()
