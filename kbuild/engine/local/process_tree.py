"""Process trees, and the memory that they take."""

import contextlib
import os
import signal
from collections.abc import Iterable, Sequence

from kbuild.store import files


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
