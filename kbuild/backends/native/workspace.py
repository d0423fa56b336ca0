"""Places scratch buffers in one allocation, reusing the room of those that are no longer needed."""

import bisect
from collections.abc import Iterable, Sequence

from kbuild.backends.native.nodes import Buffer

ALIGNMENT = 64
STACK_BYTES = 4096  # a larger workspace is allocated


def place(steps: Sequence[Iterable[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """From the buffers that each step uses, each scratch buffer's offset and the bytes that all of them need."""
    used = [list(dict.fromkeys(buffer for buffer in step if buffer.is_scratch)) for step in steps]
    last_use = {buffer: position for position, buffers in enumerate(used) for buffer in buffers}
    blocks: dict[Buffer, tuple[int, int]] = {}  # size and offset
    free: list[tuple[int, int]] = []
    total = 0
    for position, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in blocks:
                size = buffer.nbytes + -buffer.nbytes % ALIGNMENT
                best = bisect.bisect_left(free, (size, 0))
                if best < len(free):
                    blocks[buffer] = free.pop(best)
                else:
                    blocks[buffer] = (size, total)
                    total += size
        for buffer in buffers:
            if last_use[buffer] == position:
                bisect.insort(free, blocks[buffer])
    return {buffer: offset for buffer, (_, offset) in blocks.items()}, total
