"""Loads a CPU kernel's library, and calls it as MindSpore does."""

import _ctypes
import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_void_p
from typing import Any, Self

import numpy as np

from kbuild.reference.arrays import Array

_ELF_MACHINES = {b"\x3e\x00": "x86_64", b"\xb7\x00": "aarch64"}


def host_lacks(library: bytes, target: Mapping[str, Any]) -> str | None:
    """Why this host cannot run a library. `target` is from its `.json`."""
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


class Kernel:
    """A loaded `.so`. It is loaded from memory, so no folder has to allow execution."""

    def __init__(self, library: bytes, name: str, dynamic: bool = False) -> None:
        """`name` and `dynamic` are the description's. Raises `OSError` if the library does not load."""
        self._dynamic, symbol = dynamic, name if dynamic else f"{name}_kernel"
        self._file = os.memfd_create("kernel")
        self._path = f"/proc/self/fd/{self._file}"
        try:
            with open(self._file, "wb", closefd=False) as file:
                file.write(library)
            self.library = ctypes.CDLL(self._path)
        except OSError:
            os.close(self._file)
            raise
        try:
            self.entry = self.library[symbol]
        except AttributeError:
            self.close()
            raise ContractError(f"does not export {symbol}") from None
        self.entry.restype = None

    def bind(self, callbacks: int, arrays: Sequence[Array]) -> Callable[[], None]:
        """A call on the inputs and then the outputs, which must outlive it. `callbacks` is `Runtime.address`."""
        if self._dynamic:
            tensors = (c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))
            sizes = [np.array([0, *x.shape, *(step // x.itemsize for step in x.strides)], np.int64) for x in arrays]
            return lambda: self.entry(tensors, (c_void_p * len(sizes))(*(row.ctypes.data for row in sizes)))
        arguments = (c_void_p * (1 + len(arrays)))(callbacks, *(x.ctypes.data for x in arrays))
        return lambda: self.entry(arguments)

    def close(self) -> None:
        _ctypes.dlclose(self.library._handle)
        try:
            ctypes.CDLL(self._path, os.RTLD_NOLOAD)
        except OSError:
            # Only now may the path be used again: the loader would answer to it with a library that stayed.
            os.close(self._file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()
