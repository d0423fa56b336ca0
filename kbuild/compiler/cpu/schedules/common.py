"""What the schedules of nests share: the vector width, the cost model, and reductions in two steps."""

import math
from collections.abc import Mapping, Sequence

from kbuild.compiler.cpu.nest_loops import NestLoops, Tiling
from kbuild.compiler.cpu.program import Task
from kbuild.compiler.cpu.traffic import accesses, moved_bytes, outgrows_cache, touched_bytes
from kbuild.compiler.ir import terms
from kbuild.compiler.ir.layout import Access, dense_strides
from kbuild.compiler.ir.nest import Nest, Store
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.tiles import combining_nest
from kbuild.compiler.llvm.target import Target
from kbuild.description.graph import TRANSCENDENTAL
from kbuild.description.sizes import common_divisor, divides, hint, is_known, smaller

NOT_A_NEST = "it is not a single nest"
BLOCK = 8192  # elements: enough to hide the cost of finding a block, and few enough to share out evenly
_CACHED_BYTES = 1 << 17
_BYTES_PER_CYCLE = 16
_LINE_BYTES = 64


def vector_width(nest: Nest, dim: int, target: Target) -> int:
    """Several registers at a time hide the loop and the latency of long chains, but LLVM takes longer over them."""
    width, extent, weight = target.vector_bytes // nest.element_size, nest.extents[dim], nest.weight(dim)
    if nest.may_be_empty:
        return width
    has_polynomial = any(isinstance(term, terms.Apply) and term.op in TRANSCENDENTAL for term in nest.terms)
    budget = 24 if hint(nest.size) < 4096 else 32 if weight <= 8 else 560 if has_polynomial else 200
    for registers in (4, 2) if weight <= 8 or has_polynomial else (2,):
        wide = width * registers
        little_waste = divides(wide, extent) or hint(extent) >= (2 if nest.reduced else 8) * wide
        if wide <= 64 and weight * registers <= budget and little_waste:
            return wide
    return width


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def memory_cycles(nest: Nest) -> float:
    """For loops that touch everything in order."""
    return moved_bytes(nest.likely) / _BYTES_PER_CYCLE


def streamed_stores(nest: Nest, width: int, target: Target) -> list[Store]:
    """For loops in memory order: the results that are best written past the cache, so that they are not read first."""
    if target.arch != "x86_64" or hint(nest.size) < 1 << 19 or hint(nest.extents[-1]) < width:
        return []
    if nest.may_be_empty or outgrows_cache(nest, target) == 0:
        return []
    dense, read = tuple(dense_strides(nest.extents)), {term.buffer for term in nest.loads}
    row = common_divisor(width, nest.extents[-1]) if len(nest.extents) > 1 else width
    stores = [
        store
        for store in nest.stores
        if store.access.strides == dense and store.buffer not in read and row * store.buffer.dtype.size % 16 == 0
    ]
    return stores[:4]  # a core combines only a few lines at a time


def _slowness(nest: Nest, tiling: Tiling, access: Access, size: int) -> float:
    """How much slower than in order these loops get their data from beyond the cache."""
    jumps = {dim: abs(access.strides[dim]) * size for dim in tiling.loops}
    if min(jumps[dim] for dim in (tiling.vector, *tiling.loops[-2:])) >= _LINE_BYTES:
        return _LINE_BYTES / size  # each element brings a line of its own
    last, run = tiling.loops[-1], tiling.width * size
    if last == tiling.vector:
        last, run = tiling.loops[-2:][0], nest.extents[last] * size
    return 3 if last in nest.reduced and run < 1024 and jumps[last] > max(run, 256) else 1  # too short to prefetch


def estimate(nest: Nest, tiling: Tiling, target: Target) -> float:
    """Cycles on one thread."""
    nest = nest.likely
    dim, extent = tiling.vector, nest.extents[tiling.vector]
    width = min(tiling.width, extent)
    registers = max(1, width * nest.element_size / target.vector_bytes)
    each = 1 + nest.weight(dim) * registers / 2
    cycles = 0.0
    for buffer, access in accesses(nest):
        stride, touched = abs(access.strides[dim]), touched_bytes(nest, buffer, access)
        if stride > 1:
            each += min(width, 2 * stride * registers)
        slowness = _slowness(nest, tiling, access, buffer.dtype.size) if touched > _CACHED_BYTES else 1
        cycles += slowness * touched / _BYTES_PER_CYCLE
    rows = nest.size // extent
    return cycles + rows * (-(-extent // width) * each + (8 if dim in nest.reduced else 2))


def tasks_for(nest: Nest, tiling: Tiling, target: Target, extra_cycles: float = 0) -> list[Task]:
    """One task, or where a reduced dimension is tiled, one for partial results and those that combine them."""
    cycles = estimate(nest, tiling, target) + extra_cycles
    loops = NestLoops(nest, tiling)
    parts = math.prod(tiles for (dim, _), tiles in zip(tiling.grid, loops.tile_counts) if dim in nest.reduced)
    if parts == 1:
        return [loops.task(cycles)]
    size = nest.reductions[0].buffer.size
    partial = [
        store._replace(buffer=Buffer(store.buffer.dtype, parts * size), access=Access(0, (*store.access.strides, size)))
        for store in nest.reductions
    ]
    first = Nest(nest.extents, nest.terms, [*(x for x in nest.stores if not x.reduction), *partial], nest.in_place)
    results = [(store.buffer, store.reduction) for store in nest.reductions]
    return [NestLoops(first, tiling).task(cycles), combining_task([store.buffer for store in partial], results, target)]


def if_long_enough(task: Task, nest: Nest, least: Mapping[int, int], target: Target) -> list[Task]:
    """For a task that needs some dimensions to be so long. In a call where one is not, plain loops do its work."""
    suits = math.prod(smaller(1, nest.extents[dim] // length) for dim, length in least.items())
    if suits == 1:
        return [task]
    (plain,) = tasks_for(nest, Tiling([(0, 1)], nest.kept, nest.kept[-1], 1), target)
    return [task.only_if(suits), plain._replace(cycles=0).only_if(1 - suits)]


def combining_task(partials: Sequence[Buffer], results: Sequence[tuple[Buffer, str]], target: Target) -> Task:
    """See `combining_nest`."""
    nest = combining_nest(partials, results)
    dim = len(nest.extents) - 1
    width = vector_width(nest, dim, target)
    grid = [(1, round_up(BLOCK // hint(nest.extents[0]) + 1, width))] if dim else []
    return NestLoops(nest, Tiling(grid, [1, 0] if dim else [0], dim, width)).task(
        hint(nest.size) * len(nest.stores) / 4
    )


def cover(nest: Nest, dims: list[int], elements: int) -> tuple[list[tuple[int, int]], list[int]]:
    """A grid and loops over `dims`, outside `elements` that are already in the block."""
    if not dims:
        return [], []
    *outer, inner = dims
    grid = [(dim, 1) for dim in outer]
    if (
        elements >= 256 and outer and is_known(*(nest.extents[dim] for dim in dims[1:]))
    ):  # else a block costs a division
        return [*grid, (inner, 1)], []
    return [*grid, (inner, max(1, BLOCK // elements))], [inner]
