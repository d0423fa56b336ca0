"""A built kernel as a Python function."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kbuild import machine
from kbuild.compiler.cpu.failures import BAD_INDEX, NO_MEMORY, UNFIT_SIZES
from kbuild.description.dtypes import BFLOAT16, DTYPES
from kbuild.description.graph import UNKNOWN
from kbuild.errors import KbuildError, KernelIndexError, KernelMemoryError
from kbuild.framework.hook.kbuild_runtime import Runtime, address_of
from kbuild.reference.arrays import Array, numpy_type
from kbuild.runtime import dlpack, services
from kbuild.runtime.libraries import check_digest
from kbuild.runtime.loader import ContractError, Kernel, host_lacks
from kbuild.runtime.model_format import TABLE
from kbuild.store.migration import kernel_facts

_ERRORS = {BAD_INDEX: KernelIndexError, NO_MEMORY: KernelMemoryError, UNFIT_SIZES: ValueError}

Signature = Mapping[str, Sequence[Mapping[str, Any]]]


def load_kernel(library: Path) -> "LoadedKernel":
    """Raises `KbuildError`."""
    try:
        image, facts = library.read_bytes(), kernel_facts(library.with_suffix(".json"))
    except (OSError, ValueError) as error:
        raise KbuildError(f"{library} and its .json cannot be read: {error}") from None
    if not isinstance(facts, dict) or "signature" not in facts:
        raise KbuildError(f"{library} states no signature; build it again with the backend native")
    check_digest(library, image, facts)
    if obstacle := host_lacks(image, facts["target"]):
        raise KbuildError(f"{library} cannot run here: {obstacle}")
    try:
        kernel = Kernel(image, facts["kernelName"].removesuffix("_kernel"), _is_dynamic(facts["signature"]))
    except (OSError, ContractError) as error:
        raise KbuildError(f"{library} does not load: {error}") from None
    return LoadedKernel(kernel, facts["signature"])


def _is_dynamic(signature: Signature) -> bool:
    return any(UNKNOWN in x["shape"] for side in ("inputs", "outputs") for x in signature[side])


@functools.cache
def _callbacks() -> ctypes.Array[ctypes.c_void_p]:
    """Threads, and a workspace that is kept between calls."""
    runtime = Runtime(services.library(TABLE), TABLE)
    runtime.use_threads(machine.usable_cores())
    return (ctypes.c_void_p * 4)(
        *(address_of(runtime.library, f"kbuild_{x}") for x in ("launch", "allocate", "release"))
    )


class LoadedKernel:
    """Call it with the inputs. It returns a tuple of the outputs, with None for one that stands for an `Assign`."""

    def __init__(self, kernel: Kernel, signature: Signature) -> None:
        self._kernel, self.signature, self._callbacks = kernel, signature, _callbacks()
        self._is_dynamic = _is_dynamic(signature)
        kernel.close_when_unused()

    def __call__(self, *inputs: Any) -> tuple[Array | None, ...]:
        wanted, results = self.signature["inputs"], self.signature["outputs"]
        if len(inputs) != len(wanted):
            raise TypeError(f"the kernel takes {len(wanted)} inputs, not {len(inputs)}")
        arrays = [_checked(x, position, stated) for position, (x, stated) in enumerate(zip(inputs, wanted))]
        arrays = _apart(arrays, [position for position, stated in enumerate(wanted) if stated["written"]])
        given, declared = [x.shape for x in arrays], [tuple(x["shape"]) for x in results]
        shapes = self._kernel.output_shapes(given, declared) if self._is_dynamic else declared
        if shapes is None:
            raise ValueError(f"the inputs' sizes do not fit one another: {', '.join(str(list(x)) for x in given)}")
        outputs = [np.empty(shape, numpy_type(DTYPES[x["dtype"]])) for shape, x in zip(shapes, results)]
        if failure := self._kernel.bind(ctypes.addressof(self._callbacks), [*arrays, *outputs])():
            raise _ERRORS[failure.decode().partition(":")[0]](failure.decode())
        return tuple(array if x["written"] else None for array, x in zip(outputs, results))


def _apart(arrays: list[Array], written: Sequence[int]) -> list[Array]:
    """Copies each input that shares some, but not all, of its memory with one that the kernel assigns to."""
    for position in written:
        target = arrays[position]
        for other, array in enumerate(arrays):
            if other != position and np.may_share_memory(target, array):  # exact, since both are contiguous
                if other in written:
                    raise ValueError(f"the kernel assigns to inputs {position} and {other}, so they cannot overlap")
                if (array.ctypes.data, array.nbytes, array.itemsize) != (
                    target.ctypes.data,
                    target.nbytes,
                    target.itemsize,
                ):
                    arrays[other] = array.copy()
    return arrays


def _as_array(given: Any, position: int) -> Array:
    if isinstance(given, np.ndarray | np.generic):
        return np.asarray(given)
    if hasattr(given, "asnumpy"):  # MindSpore's, which waits for the op that makes it, and shares its memory
        array = np.asarray(given.asnumpy())
        return array.view(numpy_type(BFLOAT16)) if array.dtype.name == "bfloat16" else array  # it has a type of its own
    if not hasattr(given, "__dlpack__"):
        raise TypeError(f"input {position} must be a NumPy array or have __dlpack__, and is a {type(given).__name__}")
    try:
        return dlpack.view_of(given)
    except BufferError as error:
        raise TypeError(f"input {position} cannot be read: {error}") from None


def _checked(given: Any, position: int, stated: Mapping[str, Any]) -> Array:
    array = _as_array(given, position)
    if array.dtype != numpy_type(DTYPES[stated["dtype"]]):
        raise TypeError(f"input {position} must be of {stated['dtype']}, not {array.dtype}")
    shape = array.shape or (1,)
    if len(shape) != len(stated["shape"]) or any(n not in (given, UNKNOWN) for given, n in zip(shape, stated["shape"])):
        raise ValueError(f"input {position} must have the shape {stated['shape']}, not {list(array.shape)}")
    if stated["written"] and not (array.flags.carray and not isinstance(given, np.generic)):
        raise ValueError(f"the kernel assigns to input {position}, so it must be writable and contiguous")
    return np.require(array, requirements=["C", "A"]).reshape(shape)
