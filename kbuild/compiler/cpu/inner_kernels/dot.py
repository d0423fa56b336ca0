"""Multiplies vectors along the depth. Fits a few rows by a right operand whose depth is contiguous.

A dense layer's weights lie so. To turn them over for `broadcast` would take longer than the product.
"""

from collections.abc import Iterator

from kbuild.compiler.cpu.products.dots import dot_tiles, sum_dots
from kbuild.compiler.cpu.products.tile import Factors, Sums, Tile, Types
from kbuild.compiler.ir.nodes import Contraction
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.target import Target
from kbuild.description.sizes import hint

TAKES_COPIES = False
_MOST_ROWS = 32


def tiles(shape: Contraction, types: Types, target: Target) -> Iterator[Tile]:
    if types.sums.kind == "f" and hint(shape.a_rows.size) <= _MOST_ROWS:
        lanes = target.vector_bytes // types.sums.size
        yield from dot_tiles("dot", shape, lanes, lanes, target)


def multiply(code: Code, tile: Tile, factors: Factors) -> Sums:
    return sum_dots(code, tile, factors, tile.lanes, conversions.widen, Value.multiply_add)
