"""The cores and the memory that this process may use: the machine's, or less if a cgroup around it says so."""

import contextlib
import math
import os
from collections.abc import Iterator

# For cgroups of version 2 and 1: the limits, the use, and the part of that which is page cache and can be reclaimed.
_MEMORY_FILES = (
    (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def usable_cores(root: str = "") -> int:
    cores = len(os.sched_getaffinity(0))
    for group in _cgroups("cpu", root):
        for names in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # the other version, or no quota
                quota, period = map(int, " ".join(_text(f"{group}/{name}") for name in names).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def free_memory(root: str = "") -> int:
    import psutil

    free = psutil.virtual_memory().available
    for group in _cgroups("memory", root):
        for limits, usage, cached in _MEMORY_FILES:
            for limit in limits:
                with contextlib.suppress(OSError, ValueError):  # the other version, or no limit
                    room = int(_text(f"{group}/{limit}")) - int(_text(f"{group}/{usage}"))
                    details = dict(map(str.split, _text(f"{group}/memory.stat").splitlines()))
                    free = min(free, room + sum(int(details.get(name, 0)) for name in cached))
    return free


def _cgroups(controller: str, root: str) -> Iterator[str]:
    """The folders of this process's cgroup and of those around it."""
    with contextlib.suppress(OSError):
        for line in _text(f"{root}/proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                steps = [f"{root}/sys/fs/cgroup/{controllers}", *filter(None, path.split("/"))]
                yield from ("/".join(steps[:depth]) for depth in range(1, len(steps) + 1))


def _text(path: str) -> str:
    with open(path) as file:
        return file.read()
