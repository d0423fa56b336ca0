"""Chooses how a matrix product is cut up: a tile for the registers, and blocks for the cache."""

import functools
from typing import NamedTuple

from kbuild.compiler.ir.nodes import Contraction
from kbuild.compiler.llvm.target import Target
from kbuild.description.sizes import divides, hint, is_known, smaller, surely_at_least

_TINY_PRODUCT = 4096  # multiplications; a tile of one row is then quicker to compile, and as fast
_ACCUMULATORS_FOR_LATENCY = 8  # so many sums must be in flight to keep two multipliers busy
_SCATTERED_HEIGHT = 8  # rows that are not evenly spaced each take a register for their address
_FIRST_CACHE_BYTES = 1 << 15
_MOST_KEPT_BYTES = 1 << 20
_CHUNK_DEPTH = 256
_LONGEST_CHAIN = 4096  # a longer sum is made in chunks, to keep it accurate
_STRIP_BYTES_IF_LEFT_IS_PACKED = 1 << 19  # each strip copies the left operand again, so few strips are best
_STRIP_BYTES_IN_PANELS = 1 << 16


class Tile(NamedTuple):
    height: int
    columns: int
    lanes: int  # of a vector; the last one steps back to end at the tile's edge
    line: int  # rows come in lines of this many, and a tile stays within one
    is_even: bool  # its rows are evenly spaced
    # The last tile along an axis steps back to end at its edge. Where an unknown size may be too small for that, it
    # overhangs instead: it repeats the last row, or masks the columns past the edge.
    overhangs_rows: bool = False
    overhangs_columns: bool = False

    @property
    def vectors(self) -> int:
        return -(-self.columns // self.lanes)

    @property
    def cycles(self) -> float:
        """For one step of depth, with two multipliers and two loads a cycle."""
        products = self.height * self.vectors
        return max(products + 1, self.height + self.vectors + 3, _ACCUMULATORS_FOR_LATENCY + 1) / 2


class Blocking(NamedTuple):
    """The right operand is taken a strip of panels at a time, and each tile of rows meets the whole strip."""

    tile: Tile
    tiles: int  # along the rows
    panels: int  # along the columns, each as wide as a tile
    strip: int  # panels
    run: int  # the innermost part of the depth, which has one stride
    chunk_runs: int  # the depth is taken so many runs at a time,
    chunk_steps: int  # and so many steps of each
    chunks: int
    band: int  # the most tiles whose sums are kept between chunks
    packs_right: bool
    packed_tiles: int  # of the left operand, copied at a time; 0 if it is read in place

    @property
    def strips(self) -> int:
        return -(-self.panels // self.strip)

    @property
    def chunk_depth(self) -> int:
        return self.chunk_runs * self.chunk_steps


def choose_blocking(shape: Contraction, size: int, target: Target, right_repeats: bool = False) -> Blocking:
    """`size` is that of an element. A right operand that the next tile has too is worth copying whole, once."""
    tile, likely = _choose_tile(shape, size, target), shape.likely
    (tiles, panels), depth = _tile_counts(shape, tile), likely.a_depth.size
    room, panel_row = target.cache_bytes, tile.columns * size
    if right_repeats and (whole := depth * hint(panels) * panel_row) <= _MOST_KEPT_BYTES:
        room = max(room, whole)
    if shape.b_panel:
        return _for_panels(shape, tile, size)
    jump = abs(likely.a_depth.last_stride) * size
    packs_left = tile.is_even and shape.a_rows.last_stride == 1 and depth * jump > _FIRST_CACHE_BYTES
    packs_left = packs_left and jump * min(hint(panels), 4) >= 2048
    room = max(room, _STRIP_BYTES_IF_LEFT_IS_PACKED * packs_left)
    # With narrow tiles, the copy of the left operand must stay in the first level of the cache.
    packed_rows, packed_depth = (48, 2 * _CHUNK_DEPTH) if target.vector_bytes == 64 else (24, _CHUNK_DEPTH)
    longest = packed_depth if packs_left else _LONGEST_CHAIN
    is_whole = is_known(shape.a_depth.size) and depth * panel_row * min(hint(panels), 2) <= room and depth <= longest
    run = shape.a_depth.axes[-1][0] if shape.a_depth.axes else 1
    most = depth if is_whole else _CHUNK_DEPTH * (2 if panels == 1 else 1)
    runs = shape.a_depth.size // run
    chunk_steps, chunk_runs = _even_part(run, most), _even_part(runs, max(1, most // run) if is_known(run) else 1)
    chunks = -(-run // chunk_steps) * -(-runs // chunk_runs)
    room //= 1 if chunks == 1 else 2
    strip = _even_part(panels, max(1, room // (chunk_steps * chunk_runs * panel_row)))
    band = tiles if chunks == 1 else smaller(tiles, max(1, 2 * room // (strip * panel_row * tile.height)))
    is_near = depth * abs(likely.b_depth) * size <= _FIRST_CACHE_BYTES or (
        panels == 1 and shape.b_depth == shape.columns
    )
    packs_right = tile.height > 1 or depth * likely.columns > _TINY_PRODUCT
    packs_right = tile.overhangs_columns or (packs_right and (shape.b_columns != 1 or not is_near))
    packed_tiles = min(hint(tiles), packed_rows // tile.height) if packs_left else 0
    return Blocking(tile, tiles, panels, strip, run, chunk_runs, chunk_steps, chunks, band, packs_right, packed_tiles)


def _for_panels(shape: Contraction, tile: Tile, size: int) -> Blocking:
    """The weights lie as they are read. Narrow strips let the next one come from memory while this one is used."""
    tiles, panels = _tile_counts(shape, tile)
    depth = shape.a_depth
    run = depth.axes[-1][0]
    strip = _even_part(panels, max(1, _STRIP_BYTES_IN_PANELS // (depth.size * tile.columns * size)))
    return Blocking(tile, tiles, panels, strip, run, depth.size // run, run, 1, tiles, False, 0)


def _even_part(whole: int, most: int) -> int:
    """The least size that cuts `whole` into as few parts as `most` does."""
    return -(-whole // -(-whole // most)) if is_known(whole) else most


def _tile_counts(shape: Contraction, tile: Tile) -> tuple[int, int]:
    """Along the rows, and along the columns."""
    return shape.a_rows.size // tile.line * -(-tile.line // tile.height), -(-shape.columns // tile.columns)


@functools.lru_cache(256)
def _choose_tile(shape: Contraction, size: int, target: Target) -> Tile:
    rows, lanes = shape.a_rows.size, min(target.vector_bytes // size, shape.b_panel or target.vector_bytes)
    line = shape.a_rows.axes[-1][0] if shape.a_rows.axes else 1
    if not shape.b_panel and surely_at_least(
        _TINY_PRODUCT, shape.a_batches.size * rows * shape.a_depth.size * shape.columns
    ):
        return Tile(1, min(shape.columns, 2 * lanes), lanes, line, True)
    # Arm multiplies by a lane of a register, so each row's factor takes one.
    is_arm, candidates = target.arch == "aarch64", []
    most = min(-(-hint(shape.columns) // lanes), target.vector_registers // 8 + (lanes * size < 64))
    for vectors in (n for n in range(1, 1 + most) if shape.b_panel % (n * lanes) == 0):
        spare = target.vector_registers - vectors - (4 if is_arm else 1 if target.has_fma else 2)
        columns = min(shape.columns, vectors * lanes) if is_known(shape.columns) else vectors * lanes
        overhangs = not surely_at_least(shape.columns, columns)
        for height in range(1, 1 + min(14, spare // vectors)):
            is_short = height > 1 and not surely_at_least(rows, height)
            if height == 1 or surely_at_least(line, height):
                candidates.append(Tile(height, columns, lanes, line, True, False, overhangs))
            if (line != rows or is_short) and height <= min(hint(rows), _SCATTERED_HEIGHT):
                candidates.append(Tile(height, columns, lanes, rows, False, is_short, overhangs))

    def cycles(tile: Tile) -> float:
        tiles, panels = map(hint, _tile_counts(shape, tile))
        # The right operand comes from the second level of the cache, and rows a page apart share a set in the first.
        crowded = tile.height > 8 and divides(4096, shape.a_rows.last_stride * size)
        each = tile.cycles + tile.vectors / 8 + tile.height / 16 + (0 if tile.is_even else 0.5) + 4 * crowded
        return tiles * panels * each

    return min(candidates, key=cycles)
