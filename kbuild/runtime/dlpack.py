"""Views another library's tensor as an array. NumPy's own `from_dlpack` lacks bfloat16, and gives read-only arrays."""

import ctypes
import math
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np

from kbuild.description.dtypes import DTYPES
from kbuild.reference.arrays import Array, numpy_type

_TYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}  # by DLPack's code
_HOST_DEVICES = (1, 3)  # plain memory, and that which CUDA has pinned
_READ_ONLY = 1
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int32) for name in ("device", "device_number", "rank")),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (("version", c_uint32 * 2), ("owner", c_void_p * 2), ("flags", c_uint64), ("tensor", _Tensor))


def view_of(given: Any) -> Array:
    """Raises `BufferError` if it is not on the CPU, or is of a type that no kernel takes."""
    try:
        capsule = given.__dlpack__(max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0, which has no read-only tensors
        capsule = given.__dlpack__()
    address, is_read_only = _pointer_in(capsule, name := _name_of(capsule)), False
    if name == b"dltensor_versioned":
        is_read_only, address = (
            bool(_Versioned.from_address(address).flags & _READ_ONLY),
            address + _Versioned.tensor.offset,
        )
    tensor = _Tensor.from_address(address)
    dtype = DTYPES.get(_TYPE_NAMES.get(tensor.code, "").format(tensor.bits))
    if tensor.device not in _HOST_DEVICES or not dtype or tensor.lanes != 1:
        raise BufferError("it is not on the CPU" if dtype else "no kernel takes its type")
    shape = tuple(tensor.shape[: tensor.rank])
    if not math.prod(shape):
        return np.empty(shape, numpy_type(dtype))
    interface = {
        "version": 3,
        "data": (tensor.data + tensor.byte_offset, is_read_only),
        "typestr": f"|V{dtype.size}",
        "shape": shape,
        "strides": tuple(step * dtype.size for step in tensor.strides[: tensor.rank]) if tensor.strides else None,
    }
    # The array keeps the capsule, which hands the memory back when it goes.
    return np.asarray(SimpleNamespace(__array_interface__=interface, capsule=capsule)).view(numpy_type(dtype))
