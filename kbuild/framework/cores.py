"""Shares a host's cores among the servers that are building on it at one time."""

import contextlib
import os
import socket
from collections.abc import Iterator

from kbuild import machine


@contextlib.contextmanager
def claimed(most: int | None) -> Iterator[int]:
    """Claims the cores that no other server has, and gives the number of jobs to run: at least one.

    A claim is an abstract socket's name, which needs no file and ends with its process.
    """
    cores = machine.usable_cores()
    with contextlib.ExitStack() as claims:
        count, wanted = 0, min(most or cores, cores)
        for core in sorted(os.sched_getaffinity(0)):
            if count < wanted:
                with contextlib.suppress(OSError):
                    claims.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0kbuild-core-{core}")
                    count += 1
        yield max(count, 1)
