"""Runs neighbouring stages tile by tile, so that what one writes is still in the cache when the next reads it.

A softmax, a norm, attention, a padded convolution and a product with a prologue all come from this.
"""

import functools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

from kbuild.compiler.ir import tiles
from kbuild.compiler.ir.layout import outer_extents
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer, Contraction
from kbuild.compiler.ir.stages import Overlap, Part, Routine, Stage, Tiled, buffers_of, points_of, reads_of, writes_of
from kbuild.compiler.passes.costs import CostModel
from kbuild.compiler.passes.merge_graph import Vertex
from kbuild.description.sizes import common_divisor, divides, divisors, hint, is_known, surely_at_least

_LARGE_BYTES = 1 << 17  # a smaller buffer stays in the cache anyway
_MOST_STAGES = 24
_LEAST_TILES, _LEAST_TILES_OF_PRODUCT = 8, 16  # threads share out whole tiles
_LEAST_ROWS = 48  # of a product in a tile, so that they fill its registers with little waste
_LEAST_ELEMENTS = 256  # of a large nest in a tile
_TILE_BYTES, _TILE_BYTES_OF_PRODUCT = 1 << 14, 1 << 16  # the aim, for the largest buffer's tile
_MOST_ROWS, _ROWS_IN_REGISTERS = 192, 6  # of a product in a tile; with no divisor up to the first, tiles overlap
_NEIGHBOURS = 3
_MOST_REREADS = 4  # bytes of matrices that all the tiles read, for each byte saved

Refusals = Callable[[], Iterable[tuple[Part, Part, str]]]  # each producer and consumer that share no tiles, and why


class _Candidate(Vertex):
    """Stages that may become one `Tiled`."""

    def __init__(self, producers: Iterable[Self], stage: Part) -> None:
        super().__init__(producers)
        self.body = [stage]
        self.reads, self.writes = {buffer for buffer, _ in reads_of(stage)}, set(writes_of(stage))
        self.cut_limits: dict[Buffer, int] = {}
        for buffer, limit in tiles.cut_limits(stage):
            self.cut_limits[buffer] = common_divisor(limit, self.cut_limits.get(buffer, 0))
        self.has_product = isinstance(stage, Routine)
        self.largest = max((hint(x.nbytes) for x, limit in self.cut_limits.items() if limit != 1), default=0)
        self.is_small = _is_cached(stage) and not self.has_product
        self.counts = _tile_counts(stage, self.is_small)  # the numbers of tiles that suit every stage
        self.matrix_bytes = _matrix_bytes(stage)
        self.overlap = _overlap_for(stage)
        self.counts += [self.overlap.all_rows] if self.overlap else []  # it stands for those tiles

    def absorb(self, other: Self) -> None:
        self.counts, self.overlap = _common_counts(self, other), self.overlap or other.overlap
        self.body += other.body
        self.reads |= other.reads
        self.writes |= other.writes
        self.cut_limits |= {
            x: common_divisor(limit, self.cut_limits.get(x, 0)) for x, limit in other.cut_limits.items()
        }
        self.has_product |= other.has_product
        self.is_small &= other.is_small
        self.largest, self.matrix_bytes = max(self.largest, other.largest), self.matrix_bytes + other.matrix_bytes


def _matrix_bytes(stage: Part) -> int:
    """Of a product's right operand, which every row of a tile meets."""
    if isinstance(stage, Routine) and isinstance(stage.operation, Contraction):
        return hint(stage.operation.a_depth.size * stage.operation.columns) * stage.result.dtype.size
    return 0


def _overlap_for(stage: Part) -> Overlap | None:
    if not isinstance(stage, Routine) or not isinstance(shape := stage.operation, Contraction):
        return None
    batches, rows = shape.a_batches.size, shape.a_rows.size
    if (
        not is_known(batches, rows)
        or rows < 2 * _MOST_ROWS
        or any(_LEAST_ROWS <= n <= _MOST_ROWS for n in divisors(rows))
    ):
        return None
    choices = (Overlap(batches, rows, step) for step in range(_LEAST_ROWS, _LEAST_ROWS * 4 // 3))
    best = min(choices, key=lambda x: x.per_batch * -(-x.height // _ROWS_IN_REGISTERS))
    is_enough = batches * best.per_batch >= _LEAST_TILES_OF_PRODUCT
    return best if is_enough and tiles.can_cut(stage, best.all_rows) and tiles.can_overlap(stage, best) else None


def _tiles_of(count: int, overlap: Overlap | None) -> int:
    return overlap.batches * overlap.per_batch if overlap and count == overlap.all_rows else count


def _tile_counts(stage: Part, is_small: bool) -> list[int]:
    if isinstance(stage, Nest):
        outer = tuple(tiles.outer_loops(stage))
        counts = [] if stage.in_place else (_known_counts if is_known(*outer) else _regular_counts)(outer)
        return [n for n in counts if is_small or _is_still_fast(stage, n)]
    if not isinstance(shape := stage.operation, Contraction):
        return []
    batches, rows = hint(shape.a_batches.size), shape.a_batches.size * shape.a_rows.size
    counts = [n for n in divisors(rows) if hint(n) >= _LEAST_TILES_OF_PRODUCT]
    return [n for n in counts if hint(n) <= max(batches, hint(rows) // _LEAST_ROWS) and tiles.can_cut(stage, n)]


def _regular_counts(extents: tuple[int, ...]) -> list[int]:
    return [
        n for n in divisors(math.prod(extents)) if hint(n) >= _LEAST_TILES and outer_extents(extents, n) is not None
    ]


_known_counts = functools.lru_cache(1024)(_regular_counts)


def _is_still_fast(nest: Nest, count: int) -> bool:
    partial_results = count * nest.reductions[0].buffer.size if 0 in nest.reduced else 0
    if hint(nest.size) < max(hint(count) * _LEAST_ELEMENTS, 16 * hint(partial_results)):
        return False
    # A transpose needs whole cache lines on both sides.
    turned = [term.access.strides for term in nest.likely.loads if abs(term.access.strides[-1]) > 1]
    taken = (turned and outer_extents(nest.extents, count)) or []
    return not any(
        x[dim] == 1 and hint(nest.extents[dim]) < 16 * hint(part) for x in turned for dim, part in enumerate(taken)
    )


def _common_counts(a: _Candidate, b: _Candidate) -> list[int]:
    passed = (a.writes & b.reads) | (b.writes & a.reads)
    limit = common_divisor(*(one.cut_limits.get(buffer, 1) for buffer in passed for one in (a, b)))
    counts = [count for count in a.counts if count in b.counts and divides(count, limit)]
    if (overlap := a.overlap or b.overlap) and not all(tiles.can_overlap(x, overlap) for x in (*a.body, *b.body)):
        return [count for count in counts if count not in (x.overlap.all_rows for x in (a, b) if x.overlap)]
    return counts


def _judge(a: _Candidate, b: _Candidate, costs: CostModel) -> float | str:
    """The bytes that would stay in the cache, or why the two stay apart."""
    if not a.counts or not b.counts:
        return "one cannot be cut into enough tiles of a useful size"
    if len(a.body) + len(b.body) > _MOST_STAGES:
        return "the chain would be too long"
    shared = [
        x for x, limit in b.cut_limits.items() if hint(common_divisor(limit, a.cut_limits.get(x, 1))) >= _LEAST_TILES
    ]
    saved = sum(hint(buffer.nbytes) for buffer in shared if _is_large(buffer))
    # A small stage, such as the root of each row's variance, saves nothing itself but lies between two that do.
    if not saved and not (shared and b.is_small and not a.is_small and a in b.before):
        return "what they share stays in the cache anyway, or is not passed on tile by tile"
    if not (counts := _common_counts(a, b)):
        return "no number of tiles suits both"
    tiles = hint(_tiles_of(counts[-1], a.overlap or b.overlap))
    largest, matrices = max(a.largest, b.largest), a.matrix_bytes + b.matrix_bytes
    # What would go out to memory, such as attention's scores, is worth tiles that only the last cache holds.
    spills = saved >= costs.last_cache_bytes and tiles * matrices <= _MOST_REREADS * saved
    room = costs.last_cache_bytes if spills else costs.cache_bytes
    return saved if max(largest // tiles, matrices) <= room else "a tile or its matrices do not fit the cache"


def tile(stages: Sequence[Part], later: Sequence[Part], costs: CostModel) -> tuple[list[Stage], Refusals]:
    """`stages` and the result have each stage after those that it reads. `later` run after them all, and stay whole."""
    if len(stages) < 2 or not costs.cache_bytes or all(_is_cached(stage) for stage in stages):
        return list(stages), list
    if not all(surely_at_least(points_of(stage), 1) for stage in stages):  # an empty stage has a guard of its own
        return list(stages), list
    writers: dict[Buffer, list[_Candidate]] = defaultdict(list)
    readers: dict[Buffer, deque[_Candidate]] = defaultdict(lambda: deque(maxlen=_NEIGHBOURS))
    users = Counter(buffer for stage in later for buffer in buffers_of(stage))
    candidates = []
    for stage in stages:
        read = list(dict.fromkeys(buffer for buffer, _ in reads_of(stage)))
        candidate = _Candidate((writer for buffer in read for writer in writers[buffer]), stage)
        candidates.append(candidate)
        users.update(candidate.reads | candidate.writes)
        for buffer in (buffer for buffer in writes_of(stage) if not buffer.is_input):
            writers[buffer].append(candidate)
        neighbours = [other for buffer in read if _is_large(buffer) for other in reversed(readers[buffer])]
        for buffer in read:
            readers[buffer].append(candidate)
        candidate.merge_greedily(neighbours, functools.partial(_judge, costs=costs))
    position = {stage: number for number, stage in enumerate(stages)}
    tiled: list[Stage] = []
    candidates = sorted((x for x in candidates if not x.merged_into), key=lambda x: x.level)
    for candidate in candidates:
        candidate.body.sort(key=position.__getitem__)
        tiled += _as_tiled(candidate, users) if len(candidate.body) > 1 else candidate.body
    return tiled, functools.partial(_refusals, candidates, costs)


def _refusals(candidates: Sequence[_Candidate], costs: CostModel) -> Iterator[tuple[Part, Part, str]]:
    for consumer in candidates:
        for producer in (x for x in consumer.before if any(map(_is_large, x.writes & consumer.reads))):
            verdict = _judge(producer, consumer, costs)
            reason = verdict if isinstance(verdict, str) else "another stage has to run between them"
            yield producer.body[-1], consumer.body[0], reason


def _is_large(buffer: Buffer) -> bool:
    return hint(buffer.nbytes) >= _LARGE_BYTES


def _is_cached(stage: Part) -> bool:
    return not any(map(_is_large, buffers_of(stage)))


def _as_tiled(candidate: _Candidate, users: Counter[Buffer]) -> list[Stage]:
    """The tiled stage, and then the nests that combine its partial results."""
    aim = _TILE_BYTES_OF_PRODUCT if candidate.has_product else _TILE_BYTES
    count = next((n for n in candidate.counts if candidate.largest <= hint(n) * aim), candidate.counts[-1])
    inside = Counter(x for stage in candidate.body for x in buffers_of(stage))
    local = frozenset(x for x in candidate.writes if x.is_scratch and inside[x] == users[x])
    if (overlap := candidate.overlap) and count == overlap.all_rows:
        return [Tiled(candidate.body, _tiles_of(count, overlap), local, overlap)]
    body: list[Part] = []
    combining: list[Stage] = []
    for stage in candidate.body:
        if isinstance(stage, Nest) and 0 in stage.reduced:
            stage, last = tiles.with_partial_results(stage, count)
            combining.append(last)
        body.append(stage)
    return [Tiled(body, count, local), *combining]
