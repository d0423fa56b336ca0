"""A built model as a Python function. It needs neither MindSpore nor LLVM."""

import ctypes
import functools
import mmap
import os
import re
import struct
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kbuild import machine
from kbuild.errors import KbuildError, KernelIndexError, KernelMemoryError
from kbuild.framework.hook.kbuild_runtime import Runtime, address_of
from kbuild.framework.hook.kbuild_sizes import value_of
from kbuild.runtime import model_format
from kbuild.runtime.libraries import load_library

Array = np.ndarray[Any, np.dtype[Any]]
_ERRORS: dict[str, type[Exception]] = {"index out of range": KernelIndexError, "out of memory": KernelMemoryError}
_MOST_SHAPES_KEPT = 1024


@functools.cache
def _runtime(image: bytes) -> Runtime:
    runtime = Runtime(image, model_format.TABLE, is_shared=False)
    runtime.use_threads(machine.usable_cores())
    return runtime


class Model:
    """Call it with the model's inputs, in order or by name. It returns a tuple of the outputs.

    Threads may call it at once. A model that writes its parameters is called through a state, from `open`.
    """

    def __init__(self, path: Path, image: bytes, facts: Mapping[str, Any]) -> None:
        """Raises `KbuildError`."""
        self._facts = model = facts["model"]
        if model.get("version") != model_format.VERSION:
            raise KbuildError(f"{path} is from a later release of kbuild; use that one, or build the model again")
        if obstacle := model_format.host_lacks(facts["target"]):
            raise KbuildError(f"{path} cannot run here: {obstacle}")
        self.inputs, self.outputs = model["inputs"], model["outputs"]
        self._names, self._dtypes = [x["name"] for x in self.inputs], [np.dtype(x["dtype"]) for x in self.inputs]
        self._weights = _mapped(path.with_name(model["weightsFile"]), model, path)
        self._state_positions = [position for position, x in enumerate(model["weights"]) if x["isState"]]
        self._addresses = self.table_of(self._weights)
        try:
            self._callbacks = ctypes.addressof(_runtime(_checked(path.with_name(model["runtimeFile"]))).state)
            self._library = load_library(image)
        except OSError as error:
            raise KbuildError(f"{path} does not load: {error}") from None
        name = facts["kernelName"].removesuffix("_kernel")
        can_fail = hasattr(self._library, f"{name}_checked")
        entry = address_of(self._library, f"{name}_checked" if can_fail else f"{name}_kernel")
        self._entry = ctypes.CFUNCTYPE(ctypes.c_char_p if can_fail else None, ctypes.c_char_p)(entry or 0)
        self._sized = functools.lru_cache(_MOST_SHAPES_KEPT)(functools.partial(_sized, model))

    def __call__(self, /, *inputs: Any, **named: Any) -> tuple[Array, ...]:
        if self._state_positions:
            raise TypeError("this model keeps a state: call `state = model.open()`, and then `state(...)`")
        return self.run(self._addresses, inputs, named)

    def open(self) -> "State":
        """A state of its own for one conversation, as it was when the model was exported."""
        return State(self, self._weights, self._state_positions)

    @staticmethod
    def table_of(arrays: Sequence[Array]) -> bytes:
        return struct.pack(f"{len(arrays)}P", *(x.ctypes.data for x in arrays))

    def run(self, weights: bytes, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Array, ...]:
        """`weights` is a table of their addresses."""
        rest = self._names[len(inputs) :]
        if len(inputs) + len(named) != len(self._names) or not all(name in named for name in rest):
            given = ", ".join((f"{len(inputs)} by position", *named))
            raise TypeError(f"the model takes {', '.join(self._names) or 'nothing'}, and was given {given}")
        arrays = list(map(_as_array, (*inputs, *map(named.__getitem__, rest)), self._names, self._dtypes))
        shapes, sizes, _ = sized = self._sized(tuple(x.shape for x in arrays))
        outputs = tuple(np.empty(shape, x["dtype"]) for shape, x in zip(shapes, self.outputs))
        first, last = struct.pack("P", self._callbacks), struct.pack("P", ctypes.addressof(sizes))
        if failure := self._entry(b"".join((first, self.table_of(arrays), weights, self.table_of(outputs), last))):
            raise self._error(failure.decode())
        del sized  # another thread may have pushed it out of the cache meanwhile
        return outputs

    def _error(self, message: str) -> Exception:
        def place(found: re.Match[str]) -> str:
            return f"at {self._facts['places'].get(found[1], 'some place')}"

        return _ERRORS.get(message.partition(":")[0], ValueError)(re.sub(r"\(op_desc\[(\d+)\]\)", place, message))


class State:
    """The parameters that a model writes, such as a decoder's keys and values. Call it as you would the model."""

    def __init__(self, model: Model, weights: Sequence[Array], positions: Sequence[int]) -> None:
        self._model, self._lock = model, threading.Lock()
        self._own = {position: (weights[position].copy(), weights[position]) for position in positions}
        self._addresses = model.table_of([self._own.get(n, [x])[0] for n, x in enumerate(weights)])

    def __call__(self, /, *inputs: Any, **named: Any) -> tuple[Array, ...]:
        with self._lock:
            return self._model.run(self._addresses, inputs, named)

    def reset(self) -> None:
        with self._lock:
            for own, first in self._own.values():
                own[...] = first


def _checked(path: Path) -> bytes:
    """A side file's name has a part of its digest."""
    import hashlib

    image = path.read_bytes()
    if hashlib.sha256(image).hexdigest()[:16] not in path.name:
        raise OSError(f"{path} is cut or changed")
    return image


def _mapped(path: Path, model: Mapping[str, Any], library: Path) -> list[Array]:
    """The bytes of each weight. Processes share them, and a page that no call reads is never loaded."""
    try:
        with open(path, "rb") as file:
            data = mmap.mmap(file.fileno(), os.fstat(file.fileno()).st_size, prot=mmap.PROT_READ)
        index, start = model_format.index_of(data)
        digest = index["__metadata__"]["digest"].strip()
    except OSError as error:
        raise KbuildError(f"the weights {path} cannot be read: {error.strerror}") from None
    except (ValueError, LookupError, TypeError):
        digest = None
    if digest != model["weightsDigest"]:
        raise KbuildError(f"the weights {path} do not match {library}: they are damaged, or from another build")
    spans = [index[x["name"]]["data_offsets"] for x in model["weights"]]
    if start + max((stop for _, stop in spans), default=0) != len(data):
        raise KbuildError(f"the weights {path} are cut")
    return [np.frombuffer(data, np.uint8, stop - first, start + first) for first, stop in spans]


def _as_array(given: Any, name: str, dtype: np.dtype[Any]) -> Array:
    if isinstance(given, list | tuple | int | float):  # Python's numbers have no type of their own
        array = np.asarray(given)
        is_exact = array.dtype.kind in "iub" and (array.astype(dtype) == array).all()
        given = array.astype(dtype) if is_exact or array.dtype.kind == dtype.kind == "f" else array
    array = np.asarray(given.asnumpy() if hasattr(given, "asnumpy") else given)
    if array.dtype != dtype:
        raise TypeError(f"the input {name!r} must be of {dtype}, not {array.dtype}")
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _sized(model: Mapping[str, Any], given: tuple[tuple[int, ...], ...]) -> tuple[list[Any], Any, Any]:
    """The outputs' shapes; the table of sizes that the kernel reads; and the rows that it points to."""
    sizes: dict[str, int] = {}

    def shape_of(stated: Mapping[str, Any]) -> tuple[int, ...]:
        return tuple(value_of(extent, sizes) for extent in stated["shape"])

    for shape, stated in zip(given, model["inputs"]):
        subject = f"the input {stated['name']!r}"
        if len(shape) != len(stated["shape"]):
            raise ValueError(f"{subject} must have {len(stated['shape'])} axes, and its shape is {list(shape)}")
        for axis, (extent, name) in enumerate(zip(shape, stated["shape"])):
            if name in model["sizes"] and name not in sizes:
                sizes[name], (least, greatest) = extent, model["sizes"][name]
                if not least <= extent <= (greatest or extent):
                    allowed = f"from {least} to {greatest}" if greatest else f"at least {least}"
                    raise ValueError(f"axis {axis} of {subject} must be {allowed}, not {extent}")
        if shape != shape_of(stated):
            raise ValueError(f"{subject} must have the shape {list(shape_of(stated))}, not {list(shape)}")
    results = list(map(shape_of, model["outputs"]))
    rows = [(ctypes.c_int64 * (1 + len(x)))(0, *x) for x in (*given, *results)]  # an offset, and the shape
    addresses = [ctypes.addressof(row) for row in rows]
    addresses[len(given) : len(given)] = [0] * len(model["weights"])
    return results, (ctypes.c_void_p * len(addresses))(*addresses), rows
