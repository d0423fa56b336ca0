"""Copies parts of a product's operands into a thread's own cache, in the order in which its inner kernel reads them."""

import functools

from kbuild.compiler.cpu.products.blocking import Blocking
from kbuild.compiler.cpu.products.places import Chunk, Places, stepped_back
from kbuild.compiler.ir.nodes import Contraction
from kbuild.compiler.llvm import conversions, vector_memory
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import (
    Index,
    as_value,
    count,
    count_if_any,
    digits,
    least,
    locate,
    plus,
    power_of_two_above,
    times,
)
from kbuild.description.dtypes import DType
from kbuild.description.sizes import is_known

_LINE_BYTES = 64


def panel_size(blocking: Blocking) -> int:
    """The elements of one panel in the copy of the right operand."""
    return blocking.chunk_depth * blocking.tile.vectors * blocking.tile.width


def tile_size(blocking: Blocking) -> int:
    """The elements of one tile's rows in the copy of the left operand."""
    return blocking.chunk_depth * blocking.tile.height


class Packer:
    def __init__(self, code: Code, shape: Contraction, blocking: Blocking, dtype: DType) -> None:
        """`dtype` is that of the copies."""
        self._code, self._shape, self._blocking, self._dtype = code, shape, blocking, dtype
        self._places, self._element = Places(code, shape, blocking), conversions.stored_element(dtype)

    def _at(self, pointer: Value, index: Index) -> Value:
        return self._code.offset(pointer, index, self._element)

    def pack_right(
        self, right: Value, dtype: DType, copy: Value, first_panel: Index, panels: Index, depth: Index
    ) -> None:
        """Reads in the order of memory: along the strip, or else down a few columns, which are turned over."""
        code, shape, tile = self._code, self._shape, self._blocking.tile
        element, side = conversions.stored_element(dtype), vector_memory.LANE_BYTES // dtype.size
        width, row = tile.width, tile.vectors * tile.width

        def places(panel: Index, step: Index) -> tuple[Value, Value]:
            column = self._places.first_column(plus(first_panel, panel))
            source = code.offset(right, plus(times(column, shape.b_columns), times(step, shape.b_depth)), element)
            return source, self._at(self._at(copy, times(panel, panel_size(self._blocking))), times(step, row))

        def used(panel: Index, start: Index) -> Index:
            """Of the vector that starts here. It may be 0 or less."""
            if not tile.overhangs_columns:
                return tile.used
            return self._places.columns_from(self._places.first_column(plus(first_panel, panel))) - start

        def copy_vector(source: Value, into: Value, number: Index, start: Index, count: Index) -> None:
            source = code.offset(source, times(start, shape.b_columns), element)
            x = vector_memory.load(source, element, shape.b_columns, count, width)
            code.store(self._at(into, times(number, width)), conversions.widen(x, dtype))

        def straight(step: Index, panel: Index, _: list[Value]) -> None:
            source, into = places(panel, step)
            for number, start in enumerate(tile.starts):
                copy_vector(source, into, number, start, used(panel, start))

        def turn(vector: Index, _: list[Value]) -> None:
            panel, number = digits(vector, (self._blocking.strip, tile.vectors))
            start = stepped_back(number, width, tile.columns)

            def square(step: Index, _: list[Value]) -> None:
                source, into = places(panel, least(step, depth - side))
                corner = code.offset(source, times(start, shape.b_columns), element)
                for down, x in enumerate(vector_memory.load_turned(corner, element, shape.b_columns, width)):
                    code.store(self._at(into, plus(times(number, width), down * row)), conversions.widen(x, dtype))

            def singly(step: Index, _: list[Value]) -> None:
                copy_vector(*places(panel, step), number, start, inside)

            if is_known(shape.a_depth.size) and not tile.overhangs_columns:
                count(code, 0, depth, side, square)
                return
            inside = used(panel, start)
            is_whole = (as_value(code, inside) >= width) & (as_value(code, depth) >= side)
            code.only_if(
                is_whole, lambda: count(code, 0, depth, side, square), lambda: count(code, 0, depth, 1, singly)
            )

        has_squares = not is_known(shape.a_depth.size) or self._least_chunk_depth() >= side
        if shape.b_depth == 1 and tile.used == width >= side > 1 and has_squares:
            count(code, 0, times(panels, tile.vectors), 1, turn)
        else:
            count(code, 0, depth, 1, lambda step, _: count(code, 0, panels, 1, functools.partial(straight, step)))

    def _least_chunk_depth(self) -> int:
        last = self._places.chunk(self._blocking.chunks - 1)
        assert isinstance(last.runs, int) and isinstance(last.steps, int)
        return last.runs * last.steps

    def widen_left(self, rows: list[Value], dtype: DType, copy: Value, steps: Index) -> None:
        """Of one tile, whose rows start here. Each is contiguous."""
        code, element = self._code, conversions.stored_element(dtype)
        lanes = code.target.vector_bytes // self._dtype.size

        def move(first: Index, stop: Index, width: int) -> None:
            def of_each_row(step: Index, _: list[Value]) -> None:
                for number, row in enumerate(rows):
                    x = conversions.widen(code.load(code.offset(row, step, element), element, width), dtype)
                    code.store(self._at(copy, plus(step, number * self._blocking.chunk_depth)), x)

            count_if_any(code, first, stop, width, of_each_row)

        move(0, steps & -lanes, lanes)
        move(steps & -lanes, steps, 1)

    def pack_left(self, left: Value, copy: Value, first: Index, tiles: Index, chunk: Chunk) -> None:
        """Its rows lie side by side, and each step of depth is far from the last."""
        code, shape, blocking, height = self._code, self._shape, self._blocking, self._blocking.tile.height
        # A last group that is short repeats its last tile.
        tops = [self._places.top_row(plus(first, least(tile, tiles - 1))) for tile in range(blocking.packed_tiles)]
        offsets = [locate(top, shape.a_rows) for top in tops]
        is_dense, lanes = blocking.tile.line == shape.a_rows.size, power_of_two_above(height)

        def one_run(run: Index, _: list[Value]) -> None:
            start = self._at(left, self._places.run_start(chunk, run))

            def one_step(step: Index, _: list[Value]) -> None:
                source = self._at(start, times(step, shape.a_depth.last_stride))
                into = self._at(copy, times(plus(times(run, chunk.steps), step), height))
                for tile, offset in enumerate(offsets):
                    x = vector_memory.load(self._at(source, offset), self._element, 1, height, lanes)
                    vector_memory.store(self._at(into, tile * tile_size(blocking)), x, 1, height)
                if is_dense:  # the next group's part of this line
                    group = len(offsets) * height
                    for ahead in range(group, 2 * group, _LINE_BYTES // self._dtype.size):
                        vector_memory.prefetch(self._at(self._at(source, offsets[0]), ahead))

            count(code, 0, chunk.steps, 1, one_step)

        count(code, 0, chunk.runs, 1, one_run)
