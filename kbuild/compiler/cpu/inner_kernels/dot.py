"""Multiplies vectors along the depth, and adds their lanes up at the end.

Fits a few rows by a right operand whose depth is contiguous, as a dense layer's weights are. To turn those over for
`broadcast` would take longer than the product.
"""

import functools
from collections.abc import Iterator

from kbuild.compiler.cpu.products.tile import Factors, Sums, Tile, tiles_of
from kbuild.compiler.ir.nodes import Contraction
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, count
from kbuild.compiler.llvm.target import Target
from kbuild.description.dtypes import DType
from kbuild.description.sizes import hint, is_known, surely_at_least

TAKES_COPIES = False
_MOST_ROWS = 32
_LEAST_VECTORS, _MOST_VECTORS = 8, 4096  # along the depth; a longer sum would be less accurate than the others


def tiles(shape: Contraction, dtype: DType, target: Target) -> Iterator[Tile]:
    lanes, depth = target.vector_bytes // dtype.size, shape.a_depth.size
    if dtype.kind != "f" or shape.b_panel or shape.b_depth != 1 or shape.a_depth.axes != ((depth, 1),):
        return
    if not is_known(depth) or not _LEAST_VECTORS <= depth // lanes <= _MOST_VECTORS:
        return
    if hint(shape.a_rows.size) > _MOST_ROWS or not surely_at_least(shape.columns, lanes):
        return
    for height in range(1, target.vector_registers // 5 + 1):
        together = _columns_together(height, lanes, target)
        each = max(height * together + 1, height + together + 2, 9) / 2  # with two multipliers and two loads a cycle
        yield from tiles_of("dot", each / together + 2 * height * lanes / depth, shape, height, 1, lanes)


def _columns_together(height: int, lanes: int, target: Target) -> int:
    return min(lanes, 1 << ((target.vector_registers - 1) // height - 1).bit_length() - 1)


def multiply(code: Code, tile: Tile, factors: Factors) -> Sums:
    element, right_element = map(conversions.stored_element, (factors.dtype, factors.right_dtype))
    lanes, depth, run, stride = tile.lanes, factors.steps, factors.run(0), factors.column_stride
    assert isinstance(depth, int) and stride is not None
    together = _columns_together(tile.height, lanes, code.target)
    rows = run.rows + [
        code.offset(run.rows[0], n * factors.row_stride, element) for n in range(len(run.rows), tile.height)
    ]

    def add_products(first: int, step: Index, sums: Sums, mask: Value | None = None) -> Sums:
        def masked(x: Value) -> Value:
            return mask.select(x, 0) if mask else x

        lefts = [masked(code.load(code.offset(row, step, element), element, lanes)) for row in rows]
        start, following = code.offset(run.right, step, right_element), list[Value]()
        for column in range(first, first + together):
            stored = code.load(code.offset(start, column * stride, right_element), right_element, lanes)
            right = masked(conversions.widen(stored, factors.right_dtype))
            following += [x.multiply_add(right, total) for x, total in zip(lefts, sums[len(following) :])]
        return following

    def some_columns(first: int) -> list[Value]:
        """For each row, a vector in which each of the columns has an equal part."""

        zeros = [code.constant(0, element, lanes)] * (together * tile.height)
        sums = count(code, 0, depth - depth % lanes, lanes, functools.partial(add_products, first), zeros)
        if rest := depth % lanes:
            sums = add_products(
                first, depth - lanes, sums, code.vector([n >= lanes - rest for n in range(lanes)], "i1")
            )
        return [_side_by_side(sums[row :: tile.height]) for row in range(tile.height)]

    parts = [some_columns(first) for first in range(0, lanes, together)]
    return [_side_by_side(list(row)) for row in zip(*parts)]


def _side_by_side(vectors: list[Value]) -> Value:
    """Adds neighbouring lanes until all of the vectors fit into one."""
    while len(vectors) > 1:
        even, odd = (range(start, 2 * vectors[0].lanes, 2) for start in (0, 1))
        vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]
