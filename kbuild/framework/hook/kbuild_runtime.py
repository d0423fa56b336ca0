"""Loads kbuild's runtime library into the program."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p

KEPT_BLOCKS = 4  # of workspace: so many kernels can run at once without mapping memory
_TABLE, _RAISER = "kbuild_runtime_1", "kbuild_raise_1"
_OBSERVER = ctypes.CFUNCTYPE(None, c_void_p, ctypes.c_int64)  # takes an address in a kernel, and the stages done
_THROWERS = ("_ZSt21__throw_runtime_errorPKc", "_ZSt24__throw_invalid_argumentPKc")  # each takes the message


class Block(ctypes.Structure):
    _fields_ = (("is_taken", c_int64), ("address", c_void_p), ("size", c_int64))


class Event(ctypes.Structure):
    """The kernel with this plan had done so many steps at this time."""

    _fields_ = (("plan", c_void_p), ("steps", c_int64), ("seconds", c_int64), ("nanoseconds", c_int64))


class State(ctypes.Structure):
    """Kernels read the first four words. One that is null leaves the framework's own callback in use."""

    _fields_ = (
        *((name, c_void_p) for name in ("launch", "allocate", "release", "observe")),
        *((name, c_void_p) for name in ("create_thread", "clock_gettime", "events", "open_library", "find_symbol")),
        *((name, c_int64) for name in ("threads", "flushes", "event_count", "event_limit")),
        ("blocks", Block * KEPT_BLOCKS),
        # Of the threads.
        *((name, c_int64) for name in ("process", "launcher", "helpers", "task", "data", "team")),
        *((name, c_int64) for name in ("vacancies", "left", "launches", "sleepers")),
    )


def address_of(library: ctypes.CDLL, symbol: str) -> int | None:
    return ctypes.cast(library[symbol], c_void_p).value


class Runtime:
    def __init__(self, image: bytes, table: str = _TABLE, is_shared: bool = True) -> None:
        """Raises `OSError`. One that is shared must come before the kernels that are to find it."""
        self._file = os.memfd_create("kbuild-runtime")  # stays open, so that no other library gets the same path
        os.write(self._file, image)
        self.library = ctypes.CDLL(f"/proc/self/fd/{self._file}", os.RTLD_GLOBAL if is_shared else os.RTLD_LOCAL)
        self.state = State.in_dll(self.library, table)
        self.state.release = address_of(self.library, "kbuild_release")
        self.state.allocate = address_of(self.library, "kbuild_allocate")
        self.state.clock_gettime, self.state.open_library, self.state.find_symbol = (
            address_of(ctypes.CDLL(None), name) for name in ("clock_gettime", "dlopen", "dlsym")
        )

    def raise_failures(self) -> None:
        """A kernel that fails then throws as MindSpore's own ops do: a `RuntimeError`, or a `ValueError` for sizes."""
        library = ctypes.CDLL("libstdc++.so.6")
        (c_void_p * 2).in_dll(ctypes.CDLL(None), _RAISER)[:] = [address_of(library, name) for name in _THROWERS]

    def kernel(self, path: str, name: str, has_sizes: bool = False) -> Callable[[Sequence[int]], None]:
        """Loads a kernel, to call on its tensors' addresses and then any sizes'. A failure raises `RuntimeError`."""
        library, call = ctypes.CDLL(path), self.library["kbuild_call"]
        can_fail = hasattr(library, f"{name}_checked")
        entry = address_of(library, f"{name}_checked" if can_fail else f"{name}_kernel")
        call.argtypes, call.restype = (c_void_p, c_void_p), ctypes.c_char_p if can_fail else None

        callbacks = ctypes.addressof(self.state)  # it starts as their table does, for a kernel of another backend's

        def run(addresses: Sequence[int]) -> None:
            if failure := call(entry, struct.pack(f"{1 + len(addresses)}P", callbacks, *addresses)):
                raise RuntimeError(failure.decode())

        def observed(addresses: Sequence[int]) -> None:
            """A kernel for any sizes tells a profiler nothing itself."""
            observe = _OBSERVER(self.state.observe) if self.state.observe else lambda *_: None
            observe(entry, 0)
            run(addresses)
            observe(entry, 1)

        return observed if has_sizes else run

    def use_threads(self, threads: int, flushes_subnormals: bool = False) -> None:
        """Runs kernels on at most so many threads, in place of the caller's OpenMP."""
        self.state.create_thread, self.state.threads = address_of(ctypes.CDLL(None), "pthread_create"), threads
        self.state.flushes = flushes_subnormals
        self.state.launch = address_of(self.library, "kbuild_launch")
