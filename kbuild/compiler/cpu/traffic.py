"""How much memory a nest touches."""

import math

from kbuild.compiler.ir.layout import Access
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.llvm.target import Target
from kbuild.description.sizes import smaller


def accesses(nest: Nest) -> list[tuple[Buffer, Access]]:
    """Those made at every point, so not the results of reductions."""
    loads = [(term.buffer, term.access) for term in nest.loads]
    return loads + [(store.buffer, store.access) for store in nest.stores if not store.reduction]


def touched_bytes(nest: Nest, buffer: Buffer, access: Access) -> int:
    return math.prod(n for n, step in zip(nest.extents, access.strides) if step) * buffer.dtype.size


def moved_bytes(nest: Nest) -> int:
    return sum(touched_bytes(nest, *access) for access in accesses(nest))


def outgrows_cache(nest: Nest, target: Target) -> int:
    """1 if a result would be out of the cache before the next kernel read it, and else 0."""
    return smaller(1, moved_bytes(nest) // target.last_cache_bytes)
