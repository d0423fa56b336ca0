"""The loops of a product around its inner kernel: over strips, bands of tiles, chunks of the depth, and panels."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.inner_kernels import INNER_KERNELS
from kbuild.compiler.cpu.products import results
from kbuild.compiler.cpu.products.blocking import Blocking
from kbuild.compiler.cpu.products.packing import Packer, panel_size, tile_size
from kbuild.compiler.cpu.products.places import Chunk, Places
from kbuild.compiler.cpu.products.tile import Factors, Run, Sums, Types
from kbuild.compiler.cpu.program import Loops
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer, Contraction
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, as_value, count, digits, least, locate, plus, times

_FETCHING_TILES = 4


@dataclass(frozen=True)
class ProductLoops(Loops):
    """A block is one tile of rows by one strip, in one batch and one split of the depth."""

    shape: Contraction
    blocking: Blocking
    left: Buffer
    right: Buffer
    result: Buffer  # holds each split's, one after another
    epilogue: Nest | None
    # A thread's own buffers, if it needs them.
    left_copy: Buffer | None
    right_copy: Buffer | None
    band_sums: Buffer | None  # between chunks
    copy_source: Buffer | None  # the address that `right_copy` is from, where the next tile of a chain may have it too

    @property
    def grid(self) -> tuple[int, int, int, int]:
        return self.blocking.splits, self.shape.a_batches.size, self.blocking.strips, self.blocking.tiles

    def describe(self) -> Iterator[str]:
        blocking, tile = self.blocking, self.blocking.tile
        copies = [side for side, copy in (("left", self.left_copy), ("right", self.right_copy)) if copy]
        yield (
            f"{tile.kernel} kernel on tiles of {tile.height}x{tile.columns}, strips of {blocking.strip * tile.columns} "
            f"columns, chunks of depth {blocking.chunk_depth}{f' in {blocking.splits} splits' * (blocking.splits > 1)}"
            f"; copies {' and '.join(copies) or 'neither'} operand"
        )

    def emit(self, frame: Frame, first: Index, stop: Index) -> None:
        _Emitter(self, frame).blocks(first, stop)


@dataclass(frozen=True)
class _Band:
    """Some tiles of rows by one strip."""

    split: Index
    batch: Index
    first_tile: Index
    tiles: Index
    first_panel: Index
    panels: Index
    chunks: tuple[Index, Index]  # the first, and the one after the last


class _Emitter:
    def __init__(self, loops: ProductLoops, frame: Frame) -> None:
        self._loops, self._frame, self._code = loops, frame, frame.code
        self._shape, self._blocking, self._tile = loops.shape, loops.blocking, loops.blocking.tile
        self._element = conversions.stored_element(loops.result.dtype)
        self._places = Places(frame.code, loops.shape, loops.blocking)
        self._packer = Packer(frame.code, loops.shape, loops.blocking, loops.result.dtype)
        about = frame, self._tile, loops.result, loops.shape.columns
        self._finish = (
            results.through_epilogue(*about, loops.epilogue) if loops.epilogue else results.into_result(*about)
        )

    def _at(self, pointer: Value, index: Index) -> Value:
        return self._code.offset(pointer, index, self._element)

    def _in_left(self, pointer: Value, index: Index) -> Value:
        return self._code.offset(pointer, index, conversions.stored_element(self._loops.left.dtype))

    def _in_right(self, pointer: Value, index: Index) -> Value:
        return self._code.offset(pointer, index, conversions.stored_element(self._loops.right.dtype))

    def blocks(self, first: Index, stop: Index) -> None:
        code, blocking, grid = self._code, self._blocking, self._loops.grid

        def one_band(block: Index) -> Index:
            split, batch, strip, tile = digits(block, grid) if blocking.splits > 1 else [0, *digits(block, grid[1:])]
            tiles, first_panel = (
                least(least(blocking.tiles - tile, stop - block), blocking.band),
                times(strip, blocking.strip),
            )
            panels = (
                least(blocking.panels - first_panel, blocking.strip)
                if blocking.panels % blocking.strip
                else blocking.strip
            )
            first_chunk = times(split, blocking.chunks_in_split)
            chunks = first_chunk, least(plus(first_chunk, blocking.chunks_in_split), blocking.chunks)
            band = _Band(split, batch, tile, tiles, first_panel, panels, chunks)
            count(code, *chunks, 1, lambda number, _: self._chunk_of_band(band, number))
            return plus(block, tiles)

        def iteration(block: list[Value]) -> tuple[list[Value], Value]:
            following = as_value(code, one_band(block[0]))
            return [following], following < stop

        if isinstance(first, int) and grid == (1, 1, 1, blocking.band):
            one_band(first)
        else:
            code.repeat([as_value(code, first)], iteration)

    def _chunk_of_band(self, band: _Band, number: Index) -> None:
        code, loops, shape, blocking = self._code, self._loops, self._shape, self._blocking
        chunk, left = (
            self._places.chunk(number),
            self._in_left(self._frame.pointer(loops.left), locate(band.batch, shape.a_batches)),
        )
        depth = plus(times(chunk.first_run, blocking.run), chunk.first_step)
        start = plus(locate(band.batch, shape.b_batches), times(depth, shape.b_depth))
        right = self._in_right(self._frame.pointer(loops.right), start)
        self._copy_right(right, band, chunk)

        def one_tile(group: Index, tile: Index, _: list[Value]) -> None:
            top = self._places.top_row(plus(band.first_tile, tile))
            if loops.left_copy:
                rows = [self._at(self._frame.pointer(loops.left_copy), times(tile - group, tile_size(blocking)))]
            else:
                rows = [self._in_left(left, offset) for offset in self._places.row_starts(top)]
            matrix = plus(times(band.split, shape.a_batches.size), band.batch)
            corner = times(plus(times(matrix, shape.a_rows.size), top), shape.columns)
            height = (
                least(shape.a_rows.size - top, self._tile.height) if self._tile.overhangs_rows else self._tile.height
            )

            def one_panel(panel: Index, _: list[Value]) -> None:
                column = self._places.first_column(plus(band.first_panel, panel))
                factors = self._factors(rows, right, band, tile, panel, column, chunk)
                sums = INNER_KERNELS[self._tile.kernel].multiply(code, self._tile, factors)
                place = results.Place(plus(corner, column), height, self._places.columns_from(column))
                if loops.band_sums:
                    self._add_to_band(
                        plus(times(tile, blocking.strip), panel), sums, band, as_value(code, number), place
                    )
                else:
                    self._finish(place, sums)

            count(code, 0, band.panels, 1, one_panel)

        def one_group(group: Index, _: list[Value]) -> None:
            assert loops.left_copy
            stop, copy = least(plus(group, blocking.packed_tiles), band.tiles), self._frame.pointer(loops.left_copy)
            if blocking.widens_left:
                starts = self._places.row_starts(self._places.top_row(plus(band.first_tile, group)))
                starts += [plus(starts[0], n * shape.a_rows.last_stride) for n in range(len(starts), self._tile.height)]
                rows = [self._in_left(left, plus(x, self._places.run_start(chunk, 0))) for x in starts]
                self._packer.widen_left(rows, loops.left.dtype, copy, chunk.steps)
            else:
                self._packer.pack_left(left, copy, plus(band.first_tile, group), stop - group, chunk)
            count(code, group, stop, 1, functools.partial(one_tile, group))

        if loops.left_copy:
            count(code, 0, band.tiles, blocking.packed_tiles, one_group)
        else:
            count(code, 0, band.tiles, 1, functools.partial(one_tile, 0))

    def _copy_right(self, right: Value, band: _Band, chunk: Chunk) -> None:
        code, loops = self._code, self._loops
        if not loops.right_copy:
            return
        copy, depth = self._frame.pointer(loops.right_copy), times(chunk.runs, chunk.steps)

        def pack() -> None:
            self._packer.pack_right(right, loops.right.dtype, copy, band.first_panel, band.panels, depth)

        if not loops.copy_source:
            pack()
            return
        source, address = self._frame.pointer(loops.copy_source), right.convert("ptrtoint", "i64")
        code.only_if(~code.load(source, "i64").equals(address), pack)
        code.store(source, address)

    def _factors(
        self, rows: list[Value], right: Value, band: _Band, tile: Index, panel: Index, column: Index, chunk: Chunk
    ) -> Factors:
        loops, shape, blocking, dtype = self._loops, self._shape, self._blocking, self._loops.result.dtype
        if loops.right_copy:
            first = self._at(self._frame.pointer(loops.right_copy), times(panel, panel_size(blocking)))
            right_stride, column_stride, right_dtype = self._tile.vectors * self._tile.width, None, dtype
        else:
            first = self._in_right(right, self._places.column_start(column))
            right_stride, column_stride, right_dtype = shape.b_depth, shape.b_columns, loops.right.dtype
        if loops.left_copy:
            left_dtype, left_strides = (
                dtype,
                (blocking.chunk_depth, 1) if blocking.widens_left else (1, self._tile.height),
            )
        else:
            left_dtype, left_strides = loops.left.dtype, (shape.a_rows.last_stride, shape.a_depth.last_stride)

        def run(number: Index) -> Run:
            done = times(number, chunk.steps)
            start = times(done, left_strides[1]) if loops.left_copy else self._places.run_start(chunk, number)
            left_element, element = map(conversions.stored_element, (left_dtype, right_dtype))
            lefts = [self._code.offset(row, start, left_element) for row in rows]
            return Run(lefts, self._code.offset(first, times(done, right_stride), element), done)

        ahead, ahead_stride = None, 0
        if shape.b_panel:  # a strip's first few tiles each fetch a part of the next strip of weights
            size = shape.a_depth.size * self._tile.columns
            part = plus(times(least(as_value(self._code, tile), _FETCHING_TILES - 1), blocking.strip), panel)
            start = plus(times(plus(band.first_panel, blocking.strip), size), times(part, size // _FETCHING_TILES))
            ahead, ahead_stride = self._in_right(right, start), self._tile.columns // _FETCHING_TILES
        strides = (*left_strides, right_stride, column_stride)
        return Factors(
            Types(left_dtype, right_dtype, dtype), chunk.runs, chunk.steps, run, *strides, ahead, ahead_stride
        )

    def _add_to_band(self, number: Index, sums: Sums, band: _Band, chunk: Value, where: results.Place) -> None:
        assert self._loops.band_sums
        code, width, (first, stop) = self._code, self._tile.width, band.chunks
        start = self._at(self._frame.pointer(self._loops.band_sums), times(number, len(sums) * width))
        places = [self._at(start, position * width) for position in range(len(sums))]
        totals = code.when(
            chunk > first, lambda: [x + code.load(at, self._element, width) for x, at in zip(sums, places)], sums
        )

        def keep() -> None:
            for x, place in zip(totals, places):
                code.store(place, x)

        code.only_if(chunk < stop - 1, keep, lambda: self._finish(where, totals))
