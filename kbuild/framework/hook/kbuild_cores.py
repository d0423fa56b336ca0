"""The cores that a process may use, and how many of them a program's kernels get."""

from __future__ import annotations

import contextlib
import os
import sys

TYPE_CHECKING = False  # every Python that the program starts loads this file, and `typing` is slow to load
if TYPE_CHECKING:
    from collections.abc import Iterator

_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))  # for cgroups of version 2 and 1
# A user who sets one of these has asked for OpenMP's threads.
_OPENMP_SETTINGS = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
_CAP = "OMP_NUM_THREADS"
_LOCAL_RANKS, _MSRUN_FLAG, _MSRUN_DEFAULT = "_KBUILD_LOCAL_RANKS", "--local_worker_num", 8


def usable_cores(root: str = "") -> int:
    """Those of the main thread, whichever thread asks, or fewer if a cgroup around the process says so."""
    cores = len(os.sched_getaffinity(os.getpid()))
    for group in cgroups("cpu", root):
        for names in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # the other version, or no quota
                quota, period = map(int, " ".join(text_of(f"{group}/{name}") for name in names).split())
                cores = min(cores, -(-quota // period)) if quota > 0 else cores
    return cores


def cgroups(controller: str, root: str) -> Iterator[str]:
    """The folders of this process's cgroup and of those around it."""
    with contextlib.suppress(OSError):
        for line in text_of(f"{root}/proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                steps = [f"{root}/sys/fs/cgroup/{controllers}", *filter(None, path.split("/"))]
                yield from ("/".join(steps[:depth]) for depth in range(1, len(steps) + 1))


def text_of(path: str) -> str:
    with open(path) as file:
        return file.read()


def kernel_threads(host_cores: int) -> int:
    """How many threads a kernel may use; 0 if the user's settings ask for OpenMP's."""
    if any(name in os.environ for name in _OPENMP_SETTINGS):
        return 0
    cores, cap = usable_cores(), os.environ.get(_CAP, "")
    if not cap.endswith(" ") and (chosen := _count(cap.partition(",")[0])):
        return min(cores, chosen)
    return max(1, min(cores, host_cores // _local_ranks()))


def tell_children() -> None:
    """Called once MindSpore is imported. Leaves in the environment what `kernel_threads` needs in a child process."""
    import ctypes

    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    # MindSpore caps OpenMP at an eighth of the cores, behind Python's back. A space marks it as not the user's.
    if _CAP not in os.environ and (default := getenv(_CAP.encode())):
        os.putenv(_CAP, default.strip() + b" ")
    words = [part for word in sys.argv for part in word.split("=", 1)]
    if _MSRUN_FLAG in words[:-1]:  # `msrun` does not tell its ranks
        os.environ[_LOCAL_RANKS] = words[words.index(_MSRUN_FLAG) + 1]


def _local_ranks() -> int:
    """How many ranks of this job share the host."""
    if os.environ.get("MS_ROLE") == "MS_WORKER":
        local = _count(os.environ.get(_LOCAL_RANKS, "")) or _MSRUN_DEFAULT
        return min(local, _count(os.environ.get("MS_WORKER_NUM", "")) or 1)
    return _count(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "")) or 1


def _count(text: str) -> int:
    return int(text) if text.strip().isdecimal() else 0
