"""Places scratch buffers in one allocation, reusing the room of those that are no longer needed."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from kbuild.compiler.ir.nodes import Buffer
from kbuild.description.sizes import hint, larger

ALIGNMENT = 64
STACK_BYTES = 4096  # a larger workspace is allocated


def place(steps: Sequence[Iterable[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """From the buffers that each step uses, each scratch buffer's offset and the bytes that all of them need."""
    used = [list(dict.fromkeys(buffer for buffer in step if buffer.is_scratch)) for step in steps]
    last_use = {buffer: position for position, buffers in enumerate(used) for buffer in buffers}
    room_of: dict[Buffer, int] = {}
    sizes: list[int] = []  # of each room, which grows to hold its largest buffer
    free: list[tuple[int, int]] = []  # likely size and room, in order
    for position, buffers in enumerate(used):
        for buffer in buffers:
            if buffer in room_of:
                continue
            size = buffer.nbytes + -buffer.nbytes % ALIGNMENT
            if free:  # the smallest that fits, or else the largest
                _, room = free.pop(min(bisect.bisect_left(free, (hint(size), 0)), len(free) - 1))
                sizes[room] = larger(sizes[room], size)
            else:
                room = len(sizes)
                sizes.append(size)
            room_of[buffer] = room
        for room in (room_of[buffer] for buffer in buffers if last_use[buffer] == position):
            bisect.insort(free, (hint(sizes[room]), room))
    offsets = [0, *itertools.accumulate(sizes)]
    return {buffer: offsets[room] for buffer, room in room_of.items()}, offsets[-1]
