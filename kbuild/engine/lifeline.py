"""Ties a process's life to another's."""

import contextlib
import fcntl
import os


def signal_on_hangup(pipe: int, target: int, number: int) -> None:
    """Has the kernel signal a process (or, if negative, a group) when the pipe's writer goes, however it goes."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, target)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, number)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        if not os.read(pipe, 1):
            os.kill(target, number)
