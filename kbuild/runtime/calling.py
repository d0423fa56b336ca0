"""`kbuild.load`: a built kernel as a Python function."""

import ctypes
import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kbuild import machine
from kbuild.description.dtypes import DTYPES
from kbuild.description.graph import UNKNOWN
from kbuild.errors import KbuildError
from kbuild.framework.hook.kbuild_runtime import Runtime, address_of
from kbuild.reference.arrays import Array, numpy_type
from kbuild.runtime import services
from kbuild.runtime.loader import ContractError, Kernel, host_lacks

_OWN_TABLE = "kbuild_callbacks_1"  # not the table that kernels look for, so other kernels in the process are unaffected

Signature = Mapping[str, Sequence[Mapping[str, Any]]]


def load(path: str | os.PathLike[str]) -> "LoadedKernel":
    """Loads a CPU kernel that `native` built, from its `.so` and the `.json` beside it. Raises `KbuildError`."""
    library = Path(path)
    try:
        image, facts = library.read_bytes(), json.loads(library.with_suffix(".json").read_bytes())
    except (OSError, ValueError) as error:
        raise KbuildError(f"{library} and its .json cannot be read: {error}") from None
    if not isinstance(facts, dict) or "signature" not in facts:
        raise KbuildError(f"{library} states no signature; build it again with the backend native")
    if obstacle := host_lacks(image, facts["target"]):
        raise KbuildError(f"{library} cannot run here: {obstacle}")
    try:
        kernel = Kernel(image, facts["kernelName"].removesuffix("_kernel"), _is_dynamic(facts["signature"]))
    except (OSError, ContractError) as error:
        raise KbuildError(f"{library} does not load: {error}") from None
    if _is_dynamic(facts["signature"]) and not kernel.companion("shapes"):
        raise KbuildError(f"{library} cannot tell the sizes of its outputs; build it again")
    return LoadedKernel(kernel, facts["signature"])


def _is_dynamic(signature: Signature) -> bool:
    return any(UNKNOWN in x["shape"] for side in ("inputs", "outputs") for x in signature[side])


@functools.cache
def _callbacks() -> ctypes.Array[ctypes.c_void_p]:
    """Threads, and a workspace that is kept between calls."""
    runtime = Runtime(services.library(_OWN_TABLE), _OWN_TABLE)
    runtime.use_threads(machine.usable_cores())
    return (ctypes.c_void_p * 4)(
        *(address_of(runtime.library, f"kbuild_{x}") for x in ("launch", "allocate", "release"))
    )


class LoadedKernel:
    """Call it with the inputs. It returns a tuple of the outputs, with None for one that stands for an `Assign`."""

    def __init__(self, kernel: Kernel, signature: Signature) -> None:
        self._kernel, self.signature, self._callbacks = kernel, signature, _callbacks()
        self._is_dynamic = _is_dynamic(signature)

    def __call__(self, *inputs: Any) -> tuple[Array | None, ...]:
        wanted, results = self.signature["inputs"], self.signature["outputs"]
        if len(inputs) != len(wanted):
            raise TypeError(f"the kernel takes {len(wanted)} inputs, not {len(inputs)}")
        arrays = [_checked(x, position, stated) for position, (x, stated) in enumerate(zip(inputs, wanted))]
        given, declared = [x.shape for x in arrays], [tuple(x["shape"]) for x in results]
        shapes = self._kernel.output_shapes(given, declared) if self._is_dynamic else declared
        if shapes is None:
            raise ValueError(f"the inputs' sizes do not fit one another: {', '.join(str(list(x)) for x in given)}")
        outputs = [np.empty(shape, numpy_type(DTYPES[x["dtype"]])) for shape, x in zip(shapes, results)]
        self._kernel.bind(ctypes.addressof(self._callbacks), [*arrays, *outputs])()
        return tuple(array if x["written"] else None for array, x in zip(outputs, results))


def _checked(given: Any, position: int, stated: Mapping[str, Any]) -> Array:
    if isinstance(given, np.ndarray | np.generic):
        array = np.asarray(given)
    elif hasattr(given, "__dlpack__"):
        array = np.from_dlpack(given)
    else:
        raise TypeError(f"input {position} must be a NumPy array or have __dlpack__, and is a {type(given).__name__}")
    if array.dtype != numpy_type(DTYPES[stated["dtype"]]):
        raise TypeError(f"input {position} must be of {stated['dtype']}, not {array.dtype}")
    shape = array.shape or (1,)
    if len(shape) != len(stated["shape"]) or any(n not in (given, UNKNOWN) for given, n in zip(shape, stated["shape"])):
        raise ValueError(f"input {position} must have the shape {stated['shape']}, not {list(array.shape)}")
    if stated["written"] and not (array.flags.carray and not isinstance(given, np.generic)):
        raise ValueError(f"the kernel assigns to input {position}, so it must be writable and contiguous")
    return np.require(array, requirements=["C", "A"]).reshape(shape)
