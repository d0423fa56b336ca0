"""What the schedules of nests share: the vector width, the cost model, and reductions in two steps."""

import math

from kbuild.backends.native import nodes
from kbuild.backends.native.frame import Task
from kbuild.backends.native.layout import Access
from kbuild.backends.native.nest import Nest, Store, Term
from kbuild.backends.native.nodes import Buffer
from kbuild.backends.native.target import Target
from kbuild.backends.native.tiling import TiledLoops, Tiling

BLOCK = 8192  # elements: enough to hide the cost of finding a block, and few enough to share out evenly
ENOUGH_BLOCKS = 64
_CACHED_BYTES = 1 << 17
_BYTES_PER_CYCLE = 16


def vector_width(nest: Nest, dim: int, target: Target, most_registers: int = 2) -> int:
    """Light bodies take several registers at a time, to hide the loop and the latency of a running total."""
    width = target.vector_bytes // nest.element_size
    weight, registers = nest.weight(dim), 1
    while (
        registers < most_registers
        and weight * registers <= 8
        and nest.extents[dim] >= 4 * width * registers
        and nest.size >= 1024
        and width * registers < 64
    ):
        registers *= 2
    return width * registers


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def accesses(nest: Nest) -> list[tuple[Buffer, Access]]:
    """Those made at every point, so not the results of reductions."""
    loads = [(term.buffer, term.access) for term in nest.loads if term.buffer]
    return loads + [(store.buffer, store.access) for store in nest.stores if not store.reduction]


def estimate(nest: Nest, tiling: Tiling, target: Target) -> float:
    """Cycles on one thread."""
    dim, extent = tiling.vector, nest.extents[tiling.vector]
    width = min(tiling.width, extent)
    registers = max(1, width * nest.element_size / target.vector_bytes)
    each = 1 + nest.weight(dim) * registers / 2
    cycles = 0.0
    for buffer, access in accesses(nest):
        stride = abs(access.strides[dim])
        if stride > 1:
            each += min(width, 2 * stride * registers)
        touched = math.prod(n for n, step in zip(nest.extents, access.strides) if step)
        cycles += touched * buffer.dtype.size / _BYTES_PER_CYCLE
        lines_reused = any(abs(access.strides[loop]) * buffer.dtype.size < 64 for loop in tiling.loops[-2:])
        if buffer.nbytes > _CACHED_BYTES and not lines_reused:
            cycles += touched * 4
    rows = nest.size // extent
    return cycles + rows * (-(-extent // width) * each + (8 if dim in nest.reduced else 2))


def tasks_for(nest: Nest, tiling: Tiling, target: Target) -> list[Task]:
    """One task, or where a reduced dimension is tiled, one for partial results and those that combine them."""
    cycles = estimate(nest, tiling, target)
    loops = TiledLoops(nest, tiling)
    parts = math.prod(tiles for (dim, _), tiles in zip(tiling.grid, loops.tile_counts) if dim in nest.reduced)
    if parts == 1:
        return [loops.task(cycles)]
    stores = [store for store in nest.stores if not store.reduction]
    size = nest.reductions[0].buffer.size
    extents, along, into = ([parts, size], (size, 1), (0, 1)) if size > 1 else ([parts], (1,), (0,))
    combined = []
    for store in nest.reductions:
        partials = Buffer(store.buffer.dtype, parts * size)
        stores.append(store._replace(buffer=partials, access=Access(0, (*store.access.strides, size))))
        term = Term(nodes.MEMORY, partials.dtype, access=Access(0, along), buffer=partials)
        combined.append(Store(term, store.buffer, Access(0, into), store.reduction))
    first = Nest(nest.extents, nest.terms, stores, nest.in_place)
    second = Nest(extents, [store.term for store in combined], combined)
    return [TiledLoops(first, tiling).task(cycles), *_combine(second, target)]


def _combine(nest: Nest, target: Target) -> list[Task]:
    dim = len(nest.extents) - 1
    width = vector_width(nest, dim, target, 4)
    grid = [(1, round_up(BLOCK // nest.extents[0] + 1, width))] if dim else []
    return tasks_for(nest, Tiling(grid, [1, 0] if dim else [0], dim, width), target)


def cover(nest: Nest, dims: list[int], elements: int) -> tuple[list[tuple[int, int]], list[int]]:
    """A grid and loops over `dims`, outside `elements` that are already in the block."""
    if not dims:
        return [], []
    *outer, inner = dims
    grid = [(dim, 1) for dim in outer]
    if elements >= 256 and outer:
        return [*grid, (inner, 1)], []
    return [*grid, (inner, max(1, BLOCK // elements))], [inner]
