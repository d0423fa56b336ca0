"""Replaces a region's ops with sweeps, by a named tiling."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.compiler.ir.layout import Layout
from kbuild.compiler.ir.sweeps import KEYS_GRANULE, Grid, Sweep, Window
from kbuild.compiler.passes.attention.block import Block, Scope
from kbuild.compiler.passes.attention.region import Phases, Region, matrix_of
from kbuild.compiler.passes.attention.running import linear_totals, run_softmax
from kbuild.compiler.passes.attention.visible import visible_columns
from kbuild.compiler.passes.links import Links
from kbuild.compiler.passes.pins import Pins, key_of
from kbuild.compiler.passes.rewrite import builder_after, without_unused_ops
from kbuild.description.builder import Builder
from kbuild.description.graph import Graph, Op, Tensor
from kbuild.description.sizes import block_extent


class Tiling(NamedTuple):
    height: int  # rows in a block
    width: int = 0  # keys in a block, where the softmax can run; 0 for all of them


WHOLE = "whole"  # no sweep: the scores are like any other tensor
TILINGS = {
    "rows": Tiling(96),
    "short_rows": Tiling(48),
    "tall_rows": Tiling(192),
    "keys": Tiling(96, 512),
    "short_keys": Tiling(96, 256),
    "tall_keys": Tiling(192, 256),
}
USUAL = "keys"
_MOST_SCORES = 1 << 20  # in a block of whole rows
_LEAST_HEIGHT = 16  # of a short last block, where another height allows it
_AIMED_SEGMENTS, _MOST_PARTIAL_BYTES = 64, 16 << 20


def with_sweeps(links: Links, region: Region, pins: Pins) -> Graph:
    phases, b = Phases(links, region), builder_after(links.graph)
    sinks = {op.output.id: op for op in region.sinks}
    wanted: set[int] = set()

    def want(tensors: Iterable[Tensor]) -> None:
        waiting = list(tensors)
        while waiting:
            if (x := waiting.pop()).id not in wanted:
                wanted.add(x.id)
                op = links.producers.get(x.id) or b.producers.get(x.id)
                waiting += op.inputs if op and x.id not in sinks else ()

    want(links.graph.results)
    by_phase: dict[int, list[Op]] = defaultdict(list)
    for op in links.graph.ops:
        if op.output.id not in region.members and op.output.id not in sinks:
            by_phase[phases.before[op.output.id]].append(op)
    for phase in sorted({phases.before[x] - 1 for x in sinks}, reverse=True):
        own, start = [op for op in region.sinks if phases.before[op.output.id] == phase + 1], len(b.ops)
        if results := [op for op in own if op.output.id in wanted]:
            scope = Scope(links, region, phases, phase)
            _sweep(b, scope, own, results, pins)
            want(scope.operands.values())
            by_phase[phase] += b.ops[start:]
    return without_unused_ops(links.graph._replace(ops=tuple(op for n in sorted(by_phase) for op in by_phase[n])))


def _sweep(b: Builder, scope: Scope, sinks: Sequence[Op], results: Sequence[Op], pins: Pins) -> None:
    """Adds ops that make the tensors of `results`, which are those of its sinks that are needed outside."""
    region = scope.region
    shape = (region[:3], scope.phase, len(region.members), *((op.name, op.output.size) for op in sinks))
    schedule, _, name = pins.for_stage(shape).partition(".")
    tiling = TILINGS.get(name if schedule == "attention" else USUAL, TILINGS[USUAL])
    totals = linear_totals(scope, sinks) if tiling.width else None
    by_key = [op for op in results if scope.sums_over_rows(op)]
    grid = _grid(
        region, tiling if totals is not None else Tiling(tiling.height), sum(op.output.nbytes for op in by_key)
    )
    visible = visible_columns(b, scope, sinks, grid)
    rows, columns = _extents(grid, visible is not None)
    body = last = Block(scope, grid, rows, columns)
    if totals is not None:
        finished = run_softmax(body, last := Block(scope, grid, rows, columns), sinks, totals)
    else:
        finished = {op.output.id: body.known.get(op.output.id) or body.sink(op) for op in results}
    cleared, starts = [], [0]
    for op in results:
        part, size = finished[op.output.id], op.output.size // region.batches
        if op in by_key:
            window = Window(None, Layout.of([grid.batches * grid.segments], [size], starts[-1]), 0, part.shape[1])
            earlier = body.input(part, part.shape, window)
            body.update(earlier, body.b.apply("Add", earlier, part))
            cleared.append((window, size))
        else:
            last.output(
                part, Window(None, Layout.of([grid.batches, grid.segments], [size, 0], starts[-1]), part.shape[1])
            )
        starts.append(starts[-1] + op.output.size * (grid.segments if op in by_key else 1))
    limits = visible and scope.window(visible, region.softmax.scores.shape[:-2], grid, 1)
    parts = (grid, body.done(), None if last is body else last.done(), tuple(cleared), limits)
    sweep = Sweep(key_of(parts), "attention", key_of(shape), *parts)
    flat = b.add("Sweep", scope.operands.values(), (starts[-1],), results[0].output.dtype, sweep=sweep)
    for op, start, stop in zip(results, starts, starts[1:]):
        _define(b, scope, op, b.take(flat, 0, range(start, stop)))


def _define(b: Builder, scope: Scope, sink: Op, part: Tensor) -> None:
    """The sink's own tensor, from its part of the sweep's result."""
    batches, result = scope.region.batches, sink.output
    if part.size != result.size:
        part = b.reduce("ReduceSum", b.reshape(part, (batches, part.size // result.size, result.size // batches)), [1])
    if sink.name == "MatMul" and scope.scores_and_other(sink)[2]:
        part = b.swap_last_axes(b.reshape(part, (batches, *matrix_of(result)[::-1])))
    b.append(Op("Reshape", (part,), result, {}, sink.origin))


def _grid(region: Region, tiling: Tiling, bytes_by_key: int) -> Grid:
    """With totals for each key, each segment has its own copy of them."""
    batches, rows, columns = region[:3]
    blocks = -(-columns // tiling.width) if tiling.width else 1
    width = columns if blocks == 1 else KEYS_GRANULE * -(-columns // (blocks * KEYS_GRANULE))
    most = min(tiling.height, max(TILINGS["short_rows"].height, _MOST_SCORES // width // 12 * 12))
    heights = (n for n in range(most, most // 2, -6) if not 0 < rows % n < _LEAST_HEIGHT)
    grid = Grid(batches, rows, columns, min(rows, next(heights, most)), width, 1)
    if not bytes_by_key:
        return grid._replace(segments=grid.row_blocks)
    segments = min(-(-_AIMED_SEGMENTS // batches), grid.row_blocks // 4, _MOST_PARTIAL_BYTES // bytes_by_key)
    segments = max(segments, 2 if batches == 1 and grid.row_blocks > 1 else 1)
    return grid._replace(segments=2 ** (segments.bit_length() - 1))


def _extents(grid: Grid, skips: bool) -> tuple[int, int]:
    """Of any one block."""
    last_rows, last_columns = (grid.rows - 1) % grid.height + 1, (grid.columns - 1) % grid.width + 1
    least_columns = min(last_columns, KEYS_GRANULE) if skips else last_columns
    return block_extent(0, last_rows, grid.height), block_extent(1, least_columns, grid.width)
