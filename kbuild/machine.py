"""The cores and the memory that this process may use: the machine's, or less if a cgroup around it says so."""

import contextlib

from kbuild.framework.hook.kbuild_cores import cgroups, text_of, usable_cores

__all__ = ["free_memory", "usable_cores"]

# For cgroups of version 2 and 1: the limits, the use, and the part of that which is page cache and can be reclaimed.
_MEMORY_FILES = (
    (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def free_memory(root: str = "") -> int:
    import psutil

    free = psutil.virtual_memory().available
    for group in cgroups("memory", root):
        for limits, usage, cached in _MEMORY_FILES:
            for limit in limits:
                with contextlib.suppress(OSError, ValueError):  # the other version, or no limit
                    room = int(text_of(f"{group}/{limit}")) - int(text_of(f"{group}/{usage}"))
                    details = dict(map(str.split, text_of(f"{group}/memory.stat").splitlines()))
                    free = min(free, room + sum(int(details.get(name, 0)) for name in cached))
    return free
