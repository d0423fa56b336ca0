"""Finds the inputs that a plan would overwrite while they may still be read."""

from collections import defaultdict
from collections.abc import Iterator

from kbuild.compiler.ir import nodes
from kbuild.compiler.ir.layout import Access
from kbuild.compiler.ir.nest import Nest, Routine, Stage
from kbuild.compiler.ir.nodes import Buffer, Result


def overwritten_too_soon(levels: list[list[Stage]], results: list[Result]) -> set[Buffer]:
    """A write is safe if every read is in an earlier level, or is of the same element in the same stage.

    Two inputs can be one pointer, so a read of any input of the same size counts.
    """
    written = {result.buffer for result in results if result.in_place}
    if not written:
        return set()
    outputs = {result.buffer for result in results} - written
    reads: dict[int, set[tuple[int, Access | None]]] = defaultdict(set)  # from this level on, by the input's bytes
    unsafe = set()
    for stages in reversed(levels):
        for stage in stages:
            for buffer, access in _reads(stage):
                if buffer.argument is not None and buffer not in outputs:
                    reads[buffer.nbytes].add((id(stage), access))
        for stage in stages:
            for store in stage.stores if isinstance(stage, Nest) else ():
                if store.buffer in written and not reads[store.buffer.nbytes] <= {(id(stage), store.access)}:
                    unsafe.add(store.buffer)
    return unsafe


def _reads(stage: Stage) -> Iterator[tuple[Buffer, Access | None]]:
    if isinstance(stage, Nest):
        yield from ((t.buffer, t.access if t.kind == nodes.MEMORY else None) for t in stage.terms if t.buffer)
    elif isinstance(stage, Routine):
        yield from ((buffer, None) for buffer in stage.operands)
