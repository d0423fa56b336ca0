"""Loads kbuild's runtime library into the program, and connects it to MindSpore's threads."""

from __future__ import annotations

import ctypes
import os
from ctypes import c_int64, c_void_p

KEPT_BLOCKS = 4  # of workspace: so many kernels can run at once without mapping memory
_TABLE = "kbuild_runtime_1"
# The pool is no public interface, so it is used only where it was tested. With each, where a pool lists its workers.
_TESTED_POOLS = {("2.7.1", "x86_64"): 48, ("2.10.0", "x86_64"): 48}
_FIND_POOL = ("lib/plugin/libmindspore_ops_cpu.so", "_ZN9mindspore6kernel26GetActorMgrInnerThreadPoolEv")
_LAUNCH = ("lib/libmindspore_core.so", "_ZN9mindspore10ThreadPool14ParallelLaunchERKSt8functionIFiPviffEES2_i")
# A user who sets one of these has asked for OpenMP's threads.
OPENMP_SETTINGS = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


class Block(ctypes.Structure):
    _fields_ = (("is_taken", c_int64), ("address", c_void_p), ("size", c_int64))


class Event(ctypes.Structure):
    """The kernel with this plan had done so many steps at this time."""

    _fields_ = (("plan", c_void_p), ("steps", c_int64), ("seconds", c_int64), ("nanoseconds", c_int64))


class State(ctypes.Structure):
    """Kernels read the first four words. One that is null leaves the framework's own callback in use."""

    _fields_ = (
        *((name, c_void_p) for name in ("launch", "allocate", "release", "observe")),
        *((name, c_void_p) for name in ("find_pool", "parallel_launch", "clock_gettime", "events")),
        *((name, c_int64) for name in ("workers", "threads", "event_count", "event_limit")),
        ("blocks", Block * KEPT_BLOCKS),
    )


def address_of(library: ctypes.CDLL, symbol: str) -> int | None:
    return ctypes.cast(library[symbol], c_void_p).value


class Runtime:
    def __init__(self, image: bytes) -> None:
        """Raises `OSError`. It must come before the kernels that are to use it."""
        self._file = os.memfd_create("kbuild-runtime")  # stays open, so that no other library gets the same path
        os.write(self._file, image)
        self.library = ctypes.CDLL(f"/proc/self/fd/{self._file}", os.RTLD_GLOBAL)
        self.state = State.in_dll(self.library, _TABLE)
        self.state.release = address_of(self.library, "kbuild_release")
        self.state.allocate = address_of(self.library, "kbuild_allocate")

    def use_pool(self, package: str, version: str, threads: int) -> None:
        """Runs kernels on at most `threads` of MindSpore's own, if this release is known to allow it."""
        workers = _TESTED_POOLS.get((version, os.uname().machine))
        if workers is None:
            return
        try:
            found = [
                address_of(ctypes.CDLL(f"{package}/{path}", os.RTLD_NOLOAD), name)
                for path, name in (_FIND_POOL, _LAUNCH)
            ]
        except (OSError, AttributeError):
            return  # another build of that release
        self.state.find_pool, self.state.parallel_launch = found
        self.state.workers, self.state.threads = workers, threads
        self.state.launch = address_of(self.library, "kbuild_launch")
