"""Takes a tile's finished sums to the product's result, or through its epilogue."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.compiler.cpu.emit_expressions import Evaluator, Lanes
from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.products.tile import Sums, Tile
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.llvm import conversions, vector_memory
from kbuild.compiler.llvm.builder import Value, type_of
from kbuild.compiler.llvm.index_math import Index, as_value, count, digits, least, plus, power_of_two_above, times

_LINE_BYTES = 64


class Place(NamedTuple):
    """Of a tile in the result."""

    corner: Index
    rows: Index  # those of the tile that lie inside the result
    columns: Index


Finish = Callable[[Place, Sums], None]


def into_result(frame: Frame, tile: Tile, result: Buffer, row_length: int) -> Finish:
    code, start = frame.code, frame.pointer(result)

    def finish(place: Place, sums: Sums) -> None:
        last = as_value(code, place.rows) - 1 if tile.overhangs_rows else tile.height
        rows = [times(least(row, last), row_length) for row in range(tile.height)]
        used = [place.columns - first if tile.overhangs_columns else tile.used for first in tile.starts]
        _store(tile, code.offset(start, place.corner, sums[0].element), rows, used, sums)

    return finish


def through_epilogue(frame: Frame, tile: Tile, result: Buffer, row_length: int, nest: Nest) -> Finish:
    """The tile waits on the stack, so that the epilogue is one loop and not a copy for each row."""
    code, element, width = frame.code, conversions.stored_element(result.dtype), power_of_two_above(tile.columns)
    (product,) = (term for term in nest.loads if term.buffer is result)
    row_type = type_of(element, width)
    evaluator, waiting = Evaluator(frame, nest), code.stack(f"[{tile.height} x {row_type}]", _LINE_BYTES)

    def point(row: Index) -> None:
        x = vector_memory.load(code.offset(waiting, row, row_type), element, 1, evaluator.lanes.used, width)
        evaluator.provide(product, x)
        for store, value in evaluator.values():
            evaluator.store(store.buffer, store.access, value)

    def finish(place: Place, sums: Sums) -> None:
        lanes = Lanes(len(nest.extents) - 1, width, place.columns)

        def one_row(row: Index, _: list[Value]) -> None:
            indices = digits(plus(place.corner, times(row, row_length)), nest.extents)
            evaluator.at(dict(enumerate(indices)), lambda: point(row), lanes)

        _store(tile, waiting, range(0, tile.height * width, width), [tile.used] * tile.vectors, sums)
        count(code, 0, place.rows, 1, one_row)

    return finish


def _store(tile: Tile, corner: Value, rows: Sequence[Index], used: Sequence[Index], sums: Sums) -> None:
    """`rows` has each row's offset, and `used` the elements in each of its vectors."""
    for position, x in enumerate(sums):
        row, vector = divmod(position, tile.vectors)
        vector_memory.store(x.code.offset(corner, plus(rows[row], tile.starts[vector]), x.element), x, 1, used[vector])
