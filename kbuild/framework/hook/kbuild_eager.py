"""Finds out whether a program that has graphs still spends much of its time on eager ops, which are not fused."""

from __future__ import annotations

import atexit
import contextlib
import glob
import time

from . import kbuild_link as link
from .kbuild_compiling import Compiler
from .kbuild_cores import text_of

_EAGER_THREAD = "backend_queue"  # MindSpore runs eager ops there, and nothing else
_LARGE_SHARE, _LEAST_SECONDS = 0.25, 0.5  # the first use of each op is slow


def note_eager_time_at_exit(compiler: Compiler) -> None:
    started = time.monotonic()

    def judge() -> None:
        running = time.monotonic() - started - compiler.seconds
        if compiler.is_fusing and _eager_seconds() > max(_LEAST_SECONDS, _LARGE_SHARE * running):
            link.note("eager")

    atexit.register(judge)


def _eager_seconds() -> float:
    """The time in which that thread ran, or waited for a core."""
    for thread in glob.glob("/proc/self/task/*"):
        with contextlib.suppress(OSError):  # the thread has ended
            if text_of(f"{thread}/comm").strip() == _EAGER_THREAD:
                return sum(map(int, text_of(f"{thread}/schedstat").split()[:2])) / 1e9
    return 0.0
