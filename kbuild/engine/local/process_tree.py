"""Process trees, and the memory that there is for them."""

import contextlib
import os
import signal
from collections.abc import Iterable, Iterator, Sequence

from kbuild.store import files

# For cgroups of version 2 and 1: the mount, and the names for the limit, the use, and what is reclaimable.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_memory(root: str = "") -> int:
    """What the machine has free, or less if a cgroup around this process has less."""
    import psutil

    return min([psutil.virtual_memory().available, *_cgroup_room(root)])


def _cgroup_room(root: str) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for line in _text(f"{root}/proc/self/cgroup").splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _CGROUPS:
                mount, limit, usage, reclaimable = _CGROUPS[controller]
                steps = path.rstrip("/").split("/")
                for depth in range(1, len(steps) + 1):
                    group = root + mount + "/".join(steps[:depth])
                    with contextlib.suppress(OSError, ValueError):  # no such level, or no limit on it
                        room = int(_text(f"{group}/{limit}")) - int(_text(f"{group}/{usage}"))
                        details = dict(map(str.split, _text(f"{group}/memory.stat").splitlines()))
                        yield room + int(details.get(reclaimable, 0))


def _text(path: str) -> str:
    with open(path) as file:
        return file.read()


def trees(roots: Sequence[int]) -> list[list[int]]:
    """Each of these processes with its descendants."""
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            parent = files.read(f"/proc/{pid}/stat", 1024).rpartition(b")")[2].split(None, 2)[1]
            children.setdefault(int(parent), []).append(int(pid))
    found = [[root] for root in roots]
    for tree in found:
        for member in tree:
            tree += children.pop(member, ())
    return found


def private_memory(pids: Iterable[int]) -> int:
    """Resident bytes, without the libraries' pages, which all share."""
    pages = 0
    for pid in pids:
        with contextlib.suppress(OSError, ValueError):
            _, resident, shared, *_ = map(int, files.read(f"/proc/{pid}/statm", 1024).split())
            pages += resident - shared
    return pages * os.sysconf("SC_PAGE_SIZE")


def proportional_memory(pids: Iterable[int]) -> int:
    """Counts a page once though forked processes share it, and is slow to take."""
    import psutil

    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            total += psutil.Process(pid).memory_full_info().pss
    return total


def kill_tree(root: int) -> None:
    """Each process is stopped before any is killed, so that none can start another unseen."""
    stopped: set[int] = set()
    while fresh := set(trees([root])[0]) - stopped:
        for pid in fresh:
            send(pid, signal.SIGSTOP)
        stopped |= fresh
    for pid in stopped:
        send(pid, signal.SIGKILL)


def send(target: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(target, number)
