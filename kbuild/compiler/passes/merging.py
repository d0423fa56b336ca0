"""Merges stages of neighbouring levels, so that what one writes is still in registers or the cache for the next."""

import itertools
import math
from collections import Counter

from kbuild.compiler.ir import nodes
from kbuild.compiler.ir.layout import Access, dense_strides
from kbuild.compiler.ir.nest import Chain, Nest, Routine, Stage, nests_of
from kbuild.compiler.ir.nodes import Buffer, Contraction

_CACHED_ELEMENTS = 1 << 15  # a smaller nest's data stays in the cache anyway
_LONGEST_CHAIN = 8


def merge_stages(levels: list[list[Stage]]) -> list[list[Stage]]:
    """No stage that writes into an input is merged, and no read moves past one, so a safe plan stays safe."""
    return _chained(_with_epilogues(levels)) if len(levels) > 1 else levels


def _with_epilogues(levels: list[list[Stage]]) -> list[list[Stage]]:
    readers: Counter[Buffer | None] = Counter()
    for stage in (stage for stages in levels for stage in stages):
        readers.update(term.buffer for nest in nests_of(stage) for term in nest.loads)
        readers.update(stage.operands if isinstance(stage, Routine) else ())
    for stages, following in itertools.pairwise(levels):
        if any(isinstance(stage, Nest) and stage.in_place for stage in (*stages, *following)):
            continue
        for product in [stage for stage in stages if isinstance(stage, Routine) and not stage.epilogue]:
            for position, nest in enumerate(following):
                if isinstance(nest, Nest) and readers[product.result] == 1 and _is_epilogue(nest, product):
                    following[position] = product._replace(epilogue=nest)
                    stages.remove(product)
    return [stages for stages in levels if stages]


def _is_epilogue(nest: Nest, product: Routine) -> bool:
    if not isinstance(product.detail, Contraction) or not product.result.is_scratch or nest.reduced:
        return False
    in_order = Access(0, tuple(dense_strides(nest.extents)))
    reads = any(t.buffer is product.result and t.kind == nodes.MEMORY and t.access == in_order for t in nest.loads)
    return reads and nest.size == product.result.size and nest.extents[-1] % product.detail.columns == 0


def _chained(levels: list[list[Stage]]) -> list[list[Stage]]:
    merged: list[list[Stage]] = []
    start = 0
    while start < len(levels):
        chain, stop = None, start + 1
        for end in range(start + 2, min(len(levels), start + _LONGEST_CHAIN) + 1):
            longer = _as_chain([stage for stages in levels[start:end] for stage in stages])
            if not longer:
                break
            if sum(nest.size > _CACHED_ELEMENTS for nest in longer.nests) > 1:
                chain, stop = longer, end
        merged.append([chain] if chain else levels[start])
        start = stop
    return merged


def _as_chain(stages: list[Stage]) -> Chain | None:
    nests = [stage for stage in stages if isinstance(stage, Nest) and not stage.in_place and 0 in stage.kept]
    if len(nests) != len(stages) or len(nests) > _LONGEST_CHAIN:
        return None
    rows = math.gcd(*(nest.extents[0] for nest in nests))
    written = {store.buffer for nest in nests for store in nest.stores}
    for nest in nests:
        if len(nest.extents) == 1 and nest.size != rows:
            return None
        if any(term.buffer in written and term.kind != nodes.MEMORY for term in nest.loads):
            return None
        touched = [(term.buffer, term.access) for term in nest.loads if term.buffer in written]
        touched += [(store.buffer, store.access) for store in nest.stores]
        if not all(buffer and _stays_in_its_row(nest, buffer, access) for buffer, access in touched):
            return None
    return Chain(nests, rows) if rows >= 8 else None


def _stays_in_its_row(nest: Nest, buffer: Buffer, access: Access) -> bool:
    row, *inner = access.strides
    reaches = [stride * (extent - 1) for stride, extent in zip(inner, nest.extents[1:])]
    first, last = (access.offset + sum(pick(0, reach) for reach in reaches) for pick in (min, max))
    return row * nest.extents[0] == buffer.size and first >= 0 and last < row
