"""Finds the inputs that a plan would overwrite while they may still be read."""

from collections import defaultdict

from kbuild.compiler.ir.layout import Access
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.stages import Stage, reads_of, writes_in_place


def overwritten_too_soon(levels: list[list[Stage]]) -> set[Buffer]:
    """A write is safe if every read is in an earlier level, or is of the same element in the same stage.

    Two inputs can be one pointer, so a read of any input of the same size counts.
    """
    reads: dict[int, set[tuple[Stage, Access | None]]] = defaultdict(set)  # from this level on, by the input's bytes
    unsafe = set()
    for stages in reversed([stages for stages in levels if writes_in_place(stages[0])]):
        for stage in stages:
            for buffer, access in reads_of(stage):
                if buffer.is_input:
                    reads[buffer.nbytes].add((stage, access))
        for stage in stages:
            for store in stage.stores if isinstance(stage, Nest) else ():
                if store.buffer.is_input and not reads[store.buffer.nbytes] <= {(stage, store.access)}:
                    unsafe.add(store.buffer)
    return unsafe
