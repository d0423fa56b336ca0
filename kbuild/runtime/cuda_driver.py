"""The little of NVIDIA's driver that it takes to run and time a kernel as MindSpore's loader would."""

import contextlib
import ctypes
import os
import re
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p

from kbuild.reference.arrays import Array

_LIBRARY = "libcuda.so.1"
_MAJOR, _MINOR = 75, 76  # the device's attributes that make its compute capability
# The hook sets the first to MindSpore's `device_id`; `msrun` and `mpirun` set the others.
_DEVICE_VARIABLES = ("_KBUILD_DEVICE", "DEVICE_ID", "OMPI_COMM_WORLD_LOCAL_RANK")


class DriverError(Exception):
    """There is no driver or no GPU, or a call failed. The message says which."""


class Gpu:
    """This rank's device, in its primary context."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(_LIBRARY)
        except OSError:
            raise DriverError(f"there is no NVIDIA driver ({_LIBRARY})") from None
        device, context, major, minor = c_int(), c_void_p(), c_int(), c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), self._own_number())
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuDeviceGetAttribute", byref(major), _MAJOR, device)
        self._call("cuDeviceGetAttribute", byref(minor), _MINOR, device)
        self.capability = f"{major.value}.{minor.value}"

    def _own_number(self) -> int:
        """Where ranks outnumber the devices that can be seen, they share them in turn."""
        stated = next(filter(str.isdecimal, (os.environ.get(name, "") for name in _DEVICE_VARIABLES)), "0")
        if not int(stated):
            return 0
        devices = c_int()
        self._call("cuDeviceGetCount", byref(devices))
        return int(stated) % max(1, devices.value)

    def can_run(self, ptx: bytes) -> bool:
        """Whether the device is at least as new as the one that the PTX is for."""
        stated = re.search(rb"^\.target sm_(\d+)", ptx, re.MULTILINE)
        return not stated or int(stated[1]) <= int(self.capability.replace(".", ""))

    def _call(self, function: str, *arguments: object) -> None:
        if status := self._library[function](*arguments):
            name = c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise DriverError(f"{function} failed with {(name.value or b'').decode() or status}")

    @contextlib.contextmanager
    def function(self, ptx: bytes, symbol: str) -> Iterator[c_void_p]:
        module, function = c_void_p(), c_void_p()
        self._call("cuModuleLoadData", byref(module), ptx)
        try:
            self._call("cuModuleGetFunction", byref(function), module, symbol.encode())
            yield function
        finally:
            self._library.cuModuleUnload(module)

    @contextlib.contextmanager
    def copies(self, arrays: Sequence[Array]) -> Iterator[list[int]]:
        """The device's address of a copy of each contiguous array. What they then hold is copied back."""
        with contextlib.ExitStack() as allocated:
            addresses = [c_uint64() for _ in arrays]
            for address, x in zip(addresses, arrays):
                self._call("cuMemAlloc_v2", byref(address), c_size_t(max(1, x.nbytes)))
                allocated.callback(self._library.cuMemFree_v2, address)
                self._call("cuMemcpyHtoD_v2", address, c_void_p(x.ctypes.data), c_size_t(x.nbytes))
            yield [address.value for address in addresses]
            self._call("cuCtxSynchronize")
            for address, x in zip(addresses, arrays):
                self._call("cuMemcpyDtoH_v2", c_void_p(x.ctypes.data), address, c_size_t(x.nbytes))

    def launch(self, function: c_void_p, grid: Sequence[int], block: Sequence[int], parameters: Sequence[int]) -> None:
        words = (c_uint64 * len(parameters))(*parameters)
        places = (c_void_p * len(parameters))(*(ctypes.addressof(words) + 8 * n for n in range(len(parameters))))
        self._call("cuLaunchKernel", function, *grid, *block, 0, None, places, None)

    def copy(self, into: int, source: int, size: int) -> None:
        self._call("cuMemcpyDtoDAsync_v2", c_uint64(into), c_uint64(source), c_size_t(size), None)

    def seconds(self, work: Callable[[], None], times: int) -> float:
        """What the device takes for `work`, as the mean of so many in a row."""
        start, stop, milliseconds = c_void_p(), c_void_p(), c_float()
        for event in (start, stop):
            self._call("cuEventCreate", byref(event), 0)
        self._call("cuEventRecord", start, None)
        for _ in range(times):
            work()
        self._call("cuEventRecord", stop, None)
        self._call("cuEventSynchronize", stop)
        self._call("cuEventElapsedTime", byref(milliseconds), start, stop)
        for event in (start, stop):
            self._call("cuEventDestroy_v2", event)
        return milliseconds.value / 1e3 / times
