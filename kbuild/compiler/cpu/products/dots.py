"""What the inner kernels share that multiply vectors along the depth, and add their lanes up at the end."""

import functools
from collections.abc import Callable, Iterator

from kbuild.compiler.cpu.products.tile import Factors, Sums, Tile, tiles_of
from kbuild.compiler.ir.nodes import Contraction
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, count
from kbuild.compiler.llvm.target import Target
from kbuild.description.dtypes import DType
from kbuild.description.sizes import is_known, surely_at_least

_LEAST_VECTORS, _MOST_VECTORS = 8, 4096  # along the depth; a longer sum would be less accurate than the others


def dot_tiles(kernel: str, shape: Contraction, lanes: int, steps: int, target: Target) -> Iterator[Tile]:
    """For an instruction that takes so many steps of depth into a vector of so many sums."""
    depth = shape.a_depth.size
    if shape.b_panel or shape.b_depth != 1 or shape.a_depth.axes != ((depth, 1),) or not is_known(depth):
        return
    if not _LEAST_VECTORS <= depth // steps <= _MOST_VECTORS or not surely_at_least(shape.columns, lanes):
        return
    for height in range(1, target.vector_registers // 5 + 1):
        together = _columns_together(height, lanes, target)
        each = max(height * together + 1, height + together + 2, 9) / 2  # with two multipliers and two loads a cycle
        yield from tiles_of(
            kernel, each / together * lanes / steps + 2 * height * lanes / depth, shape, height, 1, lanes
        )


def _columns_together(height: int, lanes: int, target: Target) -> int:
    return min(lanes, 1 << ((target.vector_registers - 1) // height - 1).bit_length() - 1)


def sum_dots(
    code: Code,
    tile: Tile,
    factors: Factors,
    steps: int,
    as_operand: Callable[[Value, DType], Value],
    add_product: Callable[[Value, Value, Value], Value],
) -> Sums:
    """`as_operand` takes a vector of `steps` elements as they are stored, and `add_product` two operands and a sum."""
    left_element, depth, run = conversions.stored_element(factors.types.left), factors.steps, factors.run(0)
    stride, together = factors.column_stride, _columns_together(tile.height, tile.lanes, code.target)
    assert isinstance(depth, int) and stride is not None
    further = range(len(run.rows), tile.height)
    rows = run.rows + [code.offset(run.rows[0], n * factors.row_stride, left_element) for n in further]

    def add_products(first: int, step: Index, sums: Sums, mask: Value | None = None) -> Sums:
        def operand(start: Value, offset: int, dtype: DType) -> Value:
            element = conversions.stored_element(dtype)
            x = code.load(code.offset(code.offset(start, step, element), offset, element), element, steps)
            return as_operand(mask.select(x, 0) if mask else x, dtype)

        lefts, following = [operand(row, 0, factors.types.left) for row in rows], list[Value]()
        for column in range(first, first + together):
            right = operand(run.right, column * stride, factors.types.right)
            following += [add_product(x, right, total) for x, total in zip(lefts, sums[len(following) :])]
        return following

    def some_columns(first: int) -> list[Value]:
        """For each row, a vector in which each of the columns has an equal part."""
        zeros = [code.constant(0, conversions.stored_element(factors.types.sums), tile.lanes)] * (
            together * tile.height
        )
        sums = count(code, 0, depth - depth % steps, steps, functools.partial(add_products, first), zeros)
        if rest := depth % steps:  # the last vector steps back, and masks what the others have had
            sums = add_products(
                first, depth - steps, sums, code.vector([n >= steps - rest for n in range(steps)], "i1")
            )
        return [_side_by_side(sums[row :: tile.height]) for row in range(tile.height)]

    parts = [some_columns(first) for first in range(0, tile.lanes, together)]
    return [_side_by_side(list(row)) for row in zip(*parts)]


def _side_by_side(vectors: list[Value]) -> Value:
    """Adds neighbouring lanes until all of the vectors fit into one."""
    while len(vectors) > 1:
        even, odd = (range(start, 2 * vectors[0].lanes, 2) for start in (0, 1))
        vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]
