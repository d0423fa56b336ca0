"""Buffers in which a kernel cannot stray unnoticed."""

import contextlib
import ctypes
import mmap
import os

import numpy as np

from kbuild.reference.arrays import Array

# As a float of any width it is large and finite, so it is neither a likely result nor lost in a sum. It is no boolean.
GARBAGE = 0x7B
_VECTOR_BYTES = 16
_libc = ctypes.CDLL(None, use_errno=True)


class GuardedBuffer:
    """Garbage between two pages that cannot be touched. The memory lives as long as any view of `data`."""

    def __init__(self, size: int, gap: int = 0) -> None:
        """The data ends `gap` bytes before the second page."""
        page = mmap.PAGESIZE
        usable = -(-(size + gap) // page) * page
        mapping = mmap.mmap(-1, usable + 2 * page, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # not every kernel has huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)  # page faults would cost more than the rest of a trial
        whole = np.frombuffer(mapping, np.uint8)
        for guard in (0, page + usable):
            if _libc.mprotect(ctypes.c_void_p(whole.ctypes.data + guard), ctypes.c_size_t(page), 0):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        end = page + usable - gap
        whole[page : page + usable] = GARBAGE
        self.address: int = whole.ctypes.data + end - size
        self.data: Array = whole[end - size : end]
        self._margins = {"before": whole[page : end - size], "past the end of": whole[end : end + gap]}

    def damage(self) -> str | None:
        """On which side of the data something was written, if any."""
        return next((side for side, margin in self._margins.items() if (margin != GARBAGE).any()), None)


def misaligning_gap(size: int, alignment: int) -> int:
    """The least gap that keeps a buffer's start off a vector's boundary."""
    return 0 if size % _VECTOR_BYTES else alignment
