"""Finds the inputs that a plan would overwrite while they may still be read."""

from collections import defaultdict

from kbuild.compiler.ir.layout import Access
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.stages import Stage, reads_of, writes_in_place
from kbuild.description.sizes import is_known


def overwritten_too_soon(levels: list[list[Stage]]) -> set[Buffer]:
    """A write is safe if every read is in an earlier level, or is of the same element in the same stage.

    Two inputs can be one pointer, so a read of any input that may be of the same size counts.
    """
    reads: dict[int, set[tuple[Stage, Access | None]]] = defaultdict(set)  # from this level on, by the input's bytes
    unknown: set[int] = set()
    unsafe = set()
    for stages in reversed([stages for stages in levels if writes_in_place(stages[0])]):
        for stage in stages:
            for buffer, access in reads_of(stage):
                if buffer.is_input:
                    reads[buffer.nbytes].add((stage, access))
                    unknown.update([] if is_known(buffer.size) else [buffer.nbytes])
        for stage in stages:
            for store in (x for x in stage.stores if x.buffer.is_input) if isinstance(stage, Nest) else ():
                own = store.buffer.nbytes
                for size in {own, *unknown} if is_known(own) else list(reads):
                    # If a scalar is the written input, then the stage has one point, whatever its accesses.
                    is_scalar = size == store.buffer.dtype.size
                    if not all(x is stage and (is_scalar or access == store.access) for x, access in reads[size]):
                        unsafe.add(store.buffer)
    return unsafe
