"""Chooses how a matrix product is cut up: a tile for the registers, and blocks for the cache."""

import functools
from typing import NamedTuple

from kbuild.compiler.cpu.inner_kernels import INNER_KERNELS, broadcast
from kbuild.compiler.cpu.products.tile import Tile, Types
from kbuild.compiler.ir.nodes import Contraction
from kbuild.compiler.llvm.target import Target
from kbuild.description.sizes import divides, hint, is_known, smaller, surely_at_least

_TINY_PRODUCT = 4096  # multiplications; a tile of one row is then quicker to compile, and as fast
_FIRST_CACHE_BYTES = 1 << 15
_MOST_KEPT_BYTES = 1 << 20
_LONGEST_CHAIN = 4096  # a longer sum is made in chunks, to keep it accurate
_STRIP_BYTES_IF_LEFT_IS_PACKED = 1 << 19  # each strip copies the left operand again, so few strips are best
_STRIP_BYTES_IN_PANELS = 1 << 16
_TURNING_CYCLES = 0.75  # to copy one element of a right operand whose depth is contiguous
_THIN_ROWS, _THIN_CHUNK, _THIN_STRIP_BYTES = 16, 8, 8192
_FEW_BLOCKS, _AIMED_BLOCKS, _LEAST_SPLIT_DEPTH = 64, 256, 512


class Preferences(NamedTuple):
    """How a named tiling departs from the usual choices."""

    vectors: int = 0  # of a tile; 0 for any number
    strip_scale: float = 1
    chunk_depth: int = 256
    kernel: str = ""  # an inner kernel's name
    splits_depth: bool | None = None  # None for where rows and columns are few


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
    packs_right: bool = False
    packed_tiles: int = 0  # of the left operand, copied at a time; 0 if it is read in place
    widens_left: bool = False  # that copy has whole rows, since it serves only to widen 16-bit floats
    splits: int = 1  # the chunks are dealt out to so many partial results, which a later task adds up in order

    @property
    def strips(self) -> int:
        return -(-self.panels // self.strip)

    @property
    def chunk_depth(self) -> int:
        return self.chunk_runs * self.chunk_steps

    @property
    def chunks_in_split(self) -> int:
        return -(-self.chunks // self.splits)


def choose_blocking(
    shape: Contraction, types: Types, target: Target, preferences: Preferences, right_repeats: bool = False
) -> Blocking:
    """A right operand that the next tile of a chain has too is worth copying whole, once."""
    blocking = _blocking(shape, types, target, preferences, right_repeats)
    if types.left != types.sums and INNER_KERNELS[blocking.tile.kernel].TAKES_COPIES:
        return blocking._replace(packed_tiles=1, widens_left=True)
    return blocking


def _blocking(
    shape: Contraction, types: Types, target: Target, preferences: Preferences, right_repeats: bool
) -> Blocking:
    tile = _choose_tile(shape, types, target, preferences.vectors, preferences.kernel)
    if shape.b_panel or not INNER_KERNELS[tile.kernel].TAKES_COPIES:
        return _for_panels(shape, tile, types.sums.size)
    is_thin = _is_thin(shape, tile, types.sums.size) and not right_repeats
    usual = _thin(shape, tile, types.sums.size, preferences) if is_thin else None
    usual = usual or _packed(shape, tile, types.sums.size, target, preferences, right_repeats)
    splits = _splits_for(shape, usual, preferences.splits_depth)
    if splits > 1 and not is_thin:
        usual = _packed(shape, tile, types.sums.size, target, preferences, False, shape.a_depth.size // splits)
    return usual._replace(splits=-(-usual.chunks // -(-usual.chunks // splits))) if splits > 1 else usual


def _packed(
    shape: Contraction,
    tile: Tile,
    size: int,
    target: Target,
    preferences: Preferences,
    right_repeats: bool,
    longest: int = _LONGEST_CHAIN,
) -> Blocking:
    """`size` is that of an element, and `longest` the most depth for one chunk."""
    likely, (tiles, panels) = shape.likely, _tile_counts(shape, tile)
    depth, room, panel_row = likely.a_depth.size, target.cache_bytes, tile.columns * size
    if right_repeats and (whole := depth * hint(panels) * panel_row) <= _MOST_KEPT_BYTES:
        room = max(room, whole)
    jump = abs(likely.a_depth.last_stride) * size
    packs_left = tile.is_even and shape.a_rows.last_stride == 1 and depth * jump > _FIRST_CACHE_BYTES
    packs_left = packs_left and jump * min(hint(panels), 4) >= 2048
    room = int(max(room, _STRIP_BYTES_IF_LEFT_IS_PACKED * packs_left) * preferences.strip_scale)
    # With narrow tiles, the copy of the left operand must stay in the first level of the cache.
    packed_rows, packed_depth = (
        (48, 2 * preferences.chunk_depth) if target.vector_bytes == 64 else (24, preferences.chunk_depth)
    )
    longest = min(longest, packed_depth if packs_left else _LONGEST_CHAIN)
    is_whole = is_known(shape.a_depth.size) and depth * panel_row * min(hint(panels), 2) <= room and depth <= longest
    most = depth if is_whole else preferences.chunk_depth * (2 if panels == 1 else 1)
    run, chunk_runs, chunk_steps, chunks = _chunks_of(shape, most)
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


def _chunks_of(shape: Contraction, most: int) -> tuple[int, int, int, int]:
    """The fields of a `Blocking` from `run` to `chunks`."""
    run = shape.a_depth.axes[-1][0] if shape.a_depth.axes else 1
    runs = shape.a_depth.size // run
    chunk_steps, chunk_runs = _even_part(run, most), _even_part(runs, max(1, most // run) if is_known(run) else 1)
    return run, chunk_runs, chunk_steps, -(-run // chunk_steps) * -(-runs // chunk_runs)


def _is_thin(shape: Contraction, tile: Tile, size: int) -> bool:
    """Whether so few rows meet a large right operand that a copy of it would not pay."""
    is_large = hint(shape.a_depth.size * shape.columns) * size > 4 * _FIRST_CACHE_BYTES
    is_wide = hint(shape.columns) * size >= _THIN_STRIP_BYTES // 16 and not tile.overhangs_columns
    is_short = hint(shape.a_depth.size) <= _THIN_CHUNK * _LONGEST_CHAIN
    return hint(shape.a_rows.size) <= _THIN_ROWS and shape.b_columns == 1 and is_large and is_wide and is_short


def _thin(shape: Contraction, tile: Tile, size: int, preferences: Preferences) -> Blocking:
    """A few of the right operand's rows at a time are read from end to end of a strip, as they lie in memory."""
    tiles, panels = _tile_counts(shape, tile)
    widest = max(1, int(_THIN_STRIP_BYTES * preferences.strip_scale) // (tile.columns * size))
    can_split = is_known(tiles, panels, shape.a_depth.size) and shape.a_depth.size >= 2 * _LEAST_SPLIT_DEPTH
    strip = _even_part(
        panels, widest if can_split else min(widest, -(-hint(panels) // 2))
    )  # threads need something to share
    chunks = _chunks_of(shape, _THIN_CHUNK * preferences.chunk_depth // Preferences().chunk_depth)
    return Blocking(tile, tiles, panels, strip, *chunks, tiles)


def _for_panels(shape: Contraction, tile: Tile, size: int) -> Blocking:
    """The weights lie as they are read. Narrow strips let the next one come from memory while this one is used."""
    tiles, panels = _tile_counts(shape, tile)
    depth = shape.a_depth
    run, most = depth.axes[-1][0], _STRIP_BYTES_IN_PANELS // (depth.size * tile.columns * size) if shape.b_panel else 1
    strip = _even_part(panels, max(1, most))
    return Blocking(tile, tiles, panels, strip, run, depth.size // run, run, 1, tiles)


def _splits_for(shape: Contraction, blocking: Blocking, is_wanted: bool | None) -> int:
    """It depends on the product alone, so the result is the same on any number of threads."""
    blocks, depth = shape.a_batches.size * blocking.strips * blocking.tiles, shape.a_depth.size
    if not is_known(blocks, depth, shape.a_rows.size, shape.columns):
        return 1
    if is_wanted is False or (blocks >= _FEW_BLOCKS and not is_wanted):
        return 1
    return max(1, min(max(2, -(-_AIMED_BLOCKS // blocks)), depth // _LEAST_SPLIT_DEPTH))


def _even_part(whole: int, most: int) -> int:
    """The least size that cuts `whole` into as few parts as `most` does."""
    return -(-whole // -(-whole // most)) if is_known(whole) else most


def _tile_counts(shape: Contraction, tile: Tile) -> tuple[int, int]:
    """Along the rows, and along the columns."""
    return shape.a_rows.size // tile.line * -(-tile.line // tile.height), -(-shape.columns // tile.columns)


@functools.lru_cache(256)
def _choose_tile(shape: Contraction, types: Types, target: Target, vectors: int, kernel: str) -> Tile:
    multiplications = shape.a_batches.size * shape.a_rows.size * shape.a_depth.size * shape.columns
    if not shape.b_panel and surely_at_least(_TINY_PRODUCT, multiplications):
        lanes, line = target.vector_bytes // types.sums.size, shape.a_rows.axes[-1][0] if shape.a_rows.axes else 1
        return Tile("broadcast", broadcast.cycles_of(1, 2), 1, min(shape.columns, 2 * lanes), lanes, line, True)
    candidates = [tile for x in INNER_KERNELS.values() for tile in x.tiles(shape, types, target)]
    preferred = [tile for tile in candidates if vectors in (0, tile.vectors) and kernel in ("", tile.kernel)]

    def cycles(tile: Tile) -> float:
        tiles, panels = map(hint, _tile_counts(shape, tile))
        # The right operand comes from the second level of the cache, and rows a page apart share a set in the first.
        crowded = tile.height > 8 and divides(4096, shape.a_rows.last_stride * types.sums.size)
        each = tile.cycles + tile.vectors / 8 + tile.height / 16 + (0 if tile.is_even else 0.5) + 4 * crowded
        is_turned = shape.b_columns != 1 and INNER_KERNELS[tile.kernel].TAKES_COPIES
        return tiles * panels * each + is_turned * hint(shape.columns) * _TURNING_CYCLES

    return min(preferred or candidates, key=cycles)
