"""Watches the program's tensors that a graph may hold as constants. Unfused, it would see them change in place."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any


class Captured:
    def __init__(
        self, met: Iterable[Any], constants: Sequence[Any], mindir: bytes, export: Callable[[], bytes]
    ) -> None:
        """`met` are the tensors that its compile looked at. `constants` has the shape and the SHA-256 of each."""
        self._export, self._digest = export, hashlib.sha256(mindir).digest()
        self._has_changed = False
        shapes, digests = {tuple(shape) for shape, _ in constants}, {digest for _, digest in constants}
        alike = ((x, _bytes_of(x)) for x in met if x.shape in shapes and _has_array(x))
        self._suspects = [(x, raw) for x, raw in alike if hashlib.sha256(raw).hexdigest() in digests]

    def has_changed(self) -> bool:
        if self._has_changed:  # several graphs may share it
            return True
        same = [(tensor, raw) for tensor, raw in self._suspects if _bytes_of(tensor) == raw]
        if len(same) == len(self._suspects):
            return False
        self._suspects = same  # if the graph is as it was, the others were only equal to its constants
        self._has_changed = hashlib.sha256(self._export()).digest() != self._digest
        return self._has_changed


def _bytes_of(tensor: Any) -> bytes:
    if tensor.storage_offset() or not tensor.is_contiguous():
        return bytes(tensor.asnumpy().tobytes())
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)  # far quicker, for the scalars that most of them are


def _has_array(tensor: Any) -> bool:
    """To read one that is yet to be initialised would draw its random numbers."""
    return not tensor.has_init and str(tensor.dtype) not in ("BFloat16", "String")
