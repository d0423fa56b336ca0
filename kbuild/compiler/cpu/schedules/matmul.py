"""Matrix products and convolutions, a tile of the result at a time in registers. `blocking` chooses the sizes.

Each thread copies the strip of the right operand that it is about to use into its own cache, panel after panel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.compiler.cpu.blocking import choose_blocking
from kbuild.compiler.cpu.emit_expressions import Evaluator, Lanes
from kbuild.compiler.cpu.frame import Frame, Task
from kbuild.compiler.ir.layout import Layout
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer, Contraction
from kbuild.compiler.ir.stages import Routine, Stage
from kbuild.compiler.llvm import conversions, vector_memory
from kbuild.compiler.llvm.builder import Value, type_of
from kbuild.compiler.llvm.index_math import (
    Index,
    as_value,
    count,
    digits,
    least,
    locate,
    plus,
    power_of_two_above,
    times,
)
from kbuild.compiler.llvm.target import Target
from kbuild.description.dtypes import INT64
from kbuild.description.sizes import hint, is_known

_LINE_BYTES, _FETCHING_TILES = 64, 4

Sums = list[Value]  # a tile's vectors, row after row


class _Place(NamedTuple):
    """Of a tile in the result."""

    corner: Index
    rows: Index  # those of the tile that lie inside the result
    columns: Index


Finish = Callable[[_Place, Sums], None]


def schedule(stage: Stage, target: Target) -> list[Task] | None:
    if not isinstance(stage, Routine) or not isinstance(stage.operation, Contraction):
        return None
    return [_Product(stage, stage.operation, target).task()]


class _Chunk(NamedTuple):
    """A part of the depth: these steps of each of these runs. Its steps are next to one another."""

    number: Index
    first_run: Index
    runs: Index
    first_step: Index
    steps: Index


class _Product:
    def __init__(self, stage: Routine, shape: Contraction, target: Target) -> None:
        self.shape, (self.a, self.b), self.result, self.epilogue = shape, stage.operands, stage.result, stage.epilogue
        dtype = self.result.dtype
        self.element = conversions.stored_element(dtype)
        self.plan = plan = choose_blocking(shape, dtype.size, target, stage.right_repeats)
        if self.b.dtype != dtype:  # it has 16-bit floats, which are widened as they are copied
            self.plan = plan = plan._replace(packs_right=True)
        self.tile = tile = plan.tile
        self.used = min(tile.columns, tile.lanes)  # elements in a vector
        self.width = power_of_two_above(self.used)
        self.starts = [min(n * tile.lanes, tile.columns - self.used) for n in range(tile.vectors)]  # of each vector
        self.blocks = shape.a_batches.size * plan.strips * plan.tiles
        self.cycles = hint(shape.a_batches.size * plan.tiles * plan.panels * shape.a_depth.size) * tile.cycles

        def private(size: int) -> Buffer | None:
            return Buffer(dtype, size, is_private=True) if size else None

        self.right = private(plan.packs_right * plan.strip * plan.chunk_depth * tile.vectors * self.width)
        self.left = private(plan.packed_tiles * plan.chunk_depth * tile.height)
        self.partial = private((plan.chunks != 1) * plan.band * plan.strip * tile.height * tile.vectors * self.width)
        # In a chain, the copy of the right operand serves the next tile too if it is whole. This says where it is from.
        is_whole = shape.a_batches.size * plan.strips * plan.chunks == 1
        self.source = Buffer(INT64, 1, is_private=True) if stage.right_repeats and self.right and is_whole else None

    def task(self) -> Task:
        written = [x for x in self.epilogue.buffers if x is not self.result] if self.epilogue else [self.result]
        buffers = [self.a, self.b, *written, *filter(None, (self.right, self.left, self.partial, self.source))]
        task = Task(self._emit, self.blocks, self.cycles, buffers)
        if not self.right:
            return task
        if self.source:
            return task._replace(kept=(self.source, self.right))
        # A piece that starts within a strip copies that strip again.
        rows, strips = hint(self.shape.a_rows.size), hint(self.blocks // self.plan.tiles)
        return task._replace(most_pieces=min(task.most_pieces, max(1, strips // 8, strips * rows // 2048)))

    # The loops around a tile

    def _emit(self, frame: Frame, first: Index, stop: Index) -> None:
        self.frame, self.code, plan = frame, frame.code, self.plan
        self.finish = self._through_epilogue(self.epilogue) if self.epilogue else self._into_result()

        def one_band(block: Index) -> Index:
            batch, strip, tile = digits(block, (self.shape.a_batches.size, plan.strips, plan.tiles))
            tiles = least(least(plan.tiles - tile, stop - block), plan.band)
            first_panel = times(strip, plan.strip)
            panels = least(plan.panels - first_panel, plan.strip) if plan.panels % plan.strip else plan.strip
            count(self.code, 0, plan.chunks, 1, lambda n, _: self._band(batch, tile, tiles, first_panel, panels, n))
            return plus(block, tiles)

        def iteration(block: list[Value]) -> tuple[list[Value], Value]:
            following = as_value(self.code, one_band(block[0]))
            return [following], following < stop

        if isinstance(first, int) and self.blocks == plan.band:
            one_band(first)
        else:
            self.code.repeat([as_value(self.code, first)], iteration)

    def _chunk(self, number: Index) -> _Chunk:
        plan, runs = self.plan, self.shape.a_depth.size // self.plan.run
        outer, inner = digits(number, (-(-runs // plan.chunk_runs), -(-plan.run // plan.chunk_steps)))
        outer = outer if -(-runs // plan.chunk_runs) != 1 else 0

        def part(position: Index, size: int, whole: int) -> tuple[Index, Index]:
            start = times(position, size)
            return start, least(whole - start, size) if whole % size else size

        return _Chunk(number, *part(outer, plan.chunk_runs, runs), *part(inner, plan.chunk_steps, plan.run))

    def _band(self, batch: Index, first: Index, tiles: Index, first_panel: Index, panels: Index, number: Index) -> None:
        """Some tiles of rows, by one strip, over one chunk of the depth."""
        code, plan, shape, chunk = self.code, self.plan, self.shape, self._chunk(number)
        left = self._at(self.frame.pointer(self.a), locate(batch, shape.a_batches))
        depth = plus(times(chunk.first_run, plan.run), chunk.first_step)
        start = plus(locate(batch, shape.b_batches), times(depth, shape.b_depth))
        right = self._in_right(self.frame.pointer(self.b), start)
        pack = functools.partial(self._pack_right, right, first_panel, panels, times(chunk.runs, chunk.steps))
        if self.source:
            source, address = self.frame.pointer(self.source), right.convert("ptrtoint", "i64")
            code.only_if(~code.load(source, "i64").equals(address), pack)
            code.store(source, address)
        elif self.right:
            pack()

        def one_tile(group: Index, tile: Index, _: list[Value]) -> None:
            top = self._top_row(plus(first, tile))
            rows = [self._packed_tile(tile - group)] if self.left else self._row_pointers(left, top)
            corner = times(plus(times(batch, shape.a_rows.size), top), shape.columns)
            height = least(shape.a_rows.size - top, self.tile.height) if self.tile.overhangs_rows else self.tile.height

            def one_panel(panel: Index, _: list[Value]) -> None:
                column = self._first_column(plus(first_panel, panel))
                factors = self._packed_panel(panel) if self.right else self._at(right, self._column_start(column))
                sums = self._multiply(rows, factors, chunk, self._ahead(right, first_panel, tile, panel))
                place = _Place(plus(corner, column), height, self._columns_from(column))
                if self.partial:
                    self._add_to_partial(plus(times(tile, plan.strip), panel), sums, chunk, place)
                else:
                    self.finish(place, sums)

            count(code, 0, panels, 1, one_panel)

        def one_group(group: Index, _: list[Value]) -> None:
            stop = least(plus(group, plan.packed_tiles), tiles)
            self._pack_left(left, plus(first, group), stop - group, chunk)
            count(code, group, stop, 1, functools.partial(one_tile, group))

        if self.left:
            count(code, 0, tiles, plan.packed_tiles, one_group)
        else:
            count(code, 0, tiles, 1, functools.partial(one_tile, 0))

    def _ahead(self, right: Value, first_panel: Index, tile: Index, panel: Index) -> Value | None:
        """A strip's first few tiles each fetch a part of the next strip of weights."""
        if not self.shape.b_panel:
            return None
        strip, size = self.plan.strip, self.shape.a_depth.size * self.tile.columns
        part = plus(times(least(as_value(self.code, tile), _FETCHING_TILES - 1), strip), panel)
        return self._at(right, plus(times(plus(first_panel, strip), size), times(part, size // _FETCHING_TILES)))

    def _column_start(self, column: Index) -> Index:
        """In the right operand."""
        shape = self.shape
        if not shape.b_panel:
            return times(column, shape.b_columns)
        panels = Layout(((shape.columns // shape.b_panel, shape.b_panel * shape.a_depth.size), (shape.b_panel, 1)))
        return locate(column, panels)

    def _at(self, pointer: Value, index: Index) -> Value:
        return self.code.offset(pointer, index, self.element)

    def _in_right(self, pointer: Value, index: Index) -> Value:
        return self.code.offset(pointer, index, conversions.stored_element(self.b.dtype))

    def _first_column(self, panel: Index) -> Index:
        """The last panel and the last tile of a line step back to end at the edge, and repeat some results exactly."""
        if self.tile.overhangs_columns:
            return times(panel, self.tile.columns)
        return _stepped_back(panel, self.tile.columns, self.shape.columns)

    def _columns_from(self, column: Index) -> Index:
        """Of the panel that starts here."""
        if not self.tile.overhangs_columns:
            return self.tile.columns
        return least(as_value(self.code, self.shape.columns - column), self.tile.columns)

    def _used_from(self, start: Index, columns: Index) -> Index:
        """Of the vector that starts here in a panel of so many columns. It may be 0 or less."""
        return columns - start if self.tile.overhangs_columns else self.used

    def _top_row(self, number: Index) -> Index:
        tile = self.tile
        if tile.overhangs_rows:
            return times(number, tile.height)
        if tile.line % tile.height == 0 or tile.line == self.shape.a_rows.size:
            return _stepped_back(number, tile.height, self.shape.a_rows.size)
        line, within = digits(number, (self.shape.a_rows.size // tile.line, -(-tile.line // tile.height)))
        return plus(times(line, tile.line), _stepped_back(within, tile.height, tile.line))

    def _row_pointers(self, left: Value, top: Index) -> list[Value]:
        """Only the first, if the rows are evenly spaced."""
        rows = [plus(top, row) for row in range(1 if self.tile.is_even else self.tile.height)]
        if self.tile.overhangs_rows:
            rows = [least(as_value(self.code, row), self.shape.a_rows.size - 1) for row in rows]
        return [self._at(left, locate(row, self.shape.a_rows)) for row in rows]

    def _run_start(self, chunk: _Chunk, run: Index) -> Index:
        """In a row of the left operand."""
        depth = self.shape.a_depth
        return plus(
            locate(plus(chunk.first_run, run), Layout(depth.axes[:-1])), times(chunk.first_step, depth.last_stride)
        )

    # Copying the operands

    def _packed_panel(self, panel: Index) -> Value:
        assert self.right
        return self._at(self.frame.pointer(self.right), times(panel, self.right.size // self.plan.strip))

    def _packed_tile(self, tile: Index) -> Value:
        assert self.left
        return self._at(self.frame.pointer(self.left), times(tile, self.plan.chunk_depth * self.tile.height))

    def _pack_right(self, right: Value, first_panel: Index, panels: Index, depth: Index) -> None:
        """Reads in the order of memory: along the strip, or else down a few columns, which are turned over."""
        code, shape, dtype, row = self.code, self.shape, self.b.dtype, len(self.starts) * self.width
        element, side = conversions.stored_element(dtype), vector_memory.LANE_BYTES // dtype.size

        def places(panel: Index, step: Index) -> tuple[Value, Value]:
            column = self._first_column(plus(first_panel, panel))
            source = self._in_right(right, plus(times(column, shape.b_columns), times(step, shape.b_depth)))
            return source, self._at(self._packed_panel(panel), times(step, row))

        def used(panel: Index, start: Index) -> Index:
            return (
                self._used_from(start, self._columns_from(self._first_column(plus(first_panel, panel))))
                if self.tile.overhangs_columns
                else self.used
            )

        def copy_vector(source: Value, into: Value, number: Index, start: Index, count: Index) -> None:
            source = self._in_right(source, times(start, shape.b_columns))
            x = vector_memory.load(source, element, shape.b_columns, count, self.width)
            code.store(self._at(into, times(number, self.width)), conversions.widen(x, dtype))

        def copy(step: Index, panel: Index, _: list[Value]) -> None:
            source, into = places(panel, step)
            for number, start in enumerate(self.starts):
                copy_vector(source, into, number, start, used(panel, start))

        def turn(vector: Index, _: list[Value]) -> None:
            panel, number = digits(vector, (self.plan.strip, len(self.starts)))
            start = _stepped_back(number, self.width, self.tile.columns)

            def square(step: Index, _: list[Value]) -> None:
                source, into = places(panel, least(step, depth - side))
                columns = vector_memory.load_turned(
                    self._in_right(source, times(start, shape.b_columns)), element, shape.b_columns, self.width
                )
                for down, x in enumerate(columns):
                    code.store(self._at(into, plus(times(number, self.width), down * row)), conversions.widen(x, dtype))

            def singly(step: Index, _: list[Value]) -> None:
                copy_vector(*places(panel, step), number, start, inside)

            if is_known(shape.a_depth.size) and not self.tile.overhangs_columns:
                count(code, 0, depth, side, square)
                return
            inside = used(panel, start)
            is_whole = (as_value(code, inside) >= self.width) & (as_value(code, depth) >= side)
            code.only_if(
                is_whole, lambda: count(code, 0, depth, side, square), lambda: count(code, 0, depth, 1, singly)
            )

        has_squares = not is_known(shape.a_depth.size) or self._least_chunk_depth() >= side
        if shape.b_depth == 1 and self.used == self.width >= side > 1 and has_squares:
            count(code, 0, times(panels, len(self.starts)), 1, turn)
        else:
            count(code, 0, depth, 1, lambda step, _: count(code, 0, panels, 1, functools.partial(copy, step)))

    def _least_chunk_depth(self) -> int:
        last = self._chunk(self.plan.chunks - 1)
        assert isinstance(last.runs, int) and isinstance(last.steps, int)
        return last.runs * last.steps

    def _pack_left(self, left: Value, first: Index, tiles: Index, chunk: _Chunk) -> None:
        """Its rows lie side by side, and each step of depth is far from the last."""
        code, height, jump = self.code, self.tile.height, self.shape.a_depth.last_stride
        # A last group that is short repeats its last tile.
        tops = [self._top_row(plus(first, least(tile, tiles - 1))) for tile in range(self.plan.packed_tiles)]
        offsets = [locate(top, self.shape.a_rows) for top in tops]
        is_dense = self.tile.line == self.shape.a_rows.size

        def one_run(run: Index, _: list[Value]) -> None:
            start = self._at(left, self._run_start(chunk, run))

            def one_step(step: Index, _: list[Value]) -> None:
                source, into = self._at(start, times(step, jump)), times(plus(times(run, chunk.steps), step), height)
                for tile, offset in enumerate(offsets):
                    x = vector_memory.load(
                        self._at(source, offset), self.element, 1, height, power_of_two_above(height)
                    )
                    vector_memory.store(self._at(self._packed_tile(tile), into), x, 1, height)
                if is_dense:  # the next group's part of this line
                    size, group = self.a.dtype.size, len(offsets) * height
                    for ahead in range(group, 2 * group, _LINE_BYTES // size):
                        vector_memory.prefetch(self._at(self._at(source, offsets[0]), ahead))

            count(code, 0, chunk.steps, 1, one_step)

        count(code, 0, chunk.runs, 1, one_run)

    # A tile

    def _multiply(self, rows: list[Value], right: Value, chunk: _Chunk, ahead: Value | None) -> Sums:
        """It fetches what lies from `ahead` on into the cache, as it goes."""
        code, element, shape, height = self.code, self.element, self.shape, self.tile.height
        row_step, left_step = (1, height) if self.left else (shape.a_rows.last_stride, shape.a_depth.last_stride)
        right_step = len(self.starts) * self.width if self.right else shape.b_depth

        def factors(place: Value) -> list[Value]:
            if self.right:
                return [
                    code.load(self._at(place, n * self.width), element, self.width) for n in range(len(self.starts))
                ]
            places = (self._at(place, start * shape.b_columns) for start in self.starts)
            return [vector_memory.load(x, element, shape.b_columns, self.used, self.width) for x in places]

        def one_run(run: Index, carried: Sums) -> Sums:
            done = times(run, chunk.steps)
            start = times(done, height) if self.left else self._run_start(chunk, run)
            lefts, rights = [self._at(row, start) for row in rows], self._at(right, times(done, right_step))

            def one_step(step: Index, sums: Sums) -> Sums:
                vectors, along = factors(self._at(rights, times(step, right_step))), times(step, left_step)
                if ahead:
                    vector_memory.prefetch(
                        self._at(ahead, times(plus(done, step), self.tile.columns // _FETCHING_TILES))
                    )
                places = [self._at(row, along) for row in lefts]
                places += [self._at(places[0], row * row_step) for row in range(len(places), height)]
                scalars = (code.load(place, element).splat(self.width) for place in places)
                pairs = ((x, vector) for x in scalars for vector in vectors)
                return [x.multiply_add(vector, total) for (x, vector), total in zip(pairs, sums)]

            return count(code, 0, chunk.steps, 1, one_step, carried)

        return count(
            code, 0, chunk.runs, 1, one_run, [code.constant(0, element, self.width)] * (height * len(self.starts))
        )

    def _add_to_partial(self, number: Index, sums: Sums, chunk: _Chunk, where: _Place) -> None:
        assert self.partial
        code, is_first = self.code, as_value(self.code, chunk.number).equals(0)
        start = self._at(self.frame.pointer(self.partial), times(number, len(sums) * self.width))
        places = [self._at(start, position * self.width) for position in range(len(sums))]
        sums = code.when(
            ~is_first, lambda: [x + code.load(at, self.element, self.width) for x, at in zip(sums, places)], sums
        )

        def keep() -> None:
            for x, place in zip(sums, places):
                code.store(place, x)

        code.only_if(as_value(code, chunk.number) < self.plan.chunks - 1, keep, lambda: self.finish(where, sums))

    def _store_tile(self, corner: Value, rows: Sequence[Index], used: Sequence[Index], sums: Sums) -> None:
        """`rows` has each row's offset, and `used` the elements in each of its vectors."""
        for position, x in enumerate(sums):
            row, vector = divmod(position, len(self.starts))
            vector_memory.store(self._at(corner, plus(rows[row], self.starts[vector])), x, 1, used[vector])

    def _into_result(self) -> Finish:
        result = self.frame.pointer(self.result)

        def finish(place: _Place, sums: Sums) -> None:
            last = as_value(self.code, place.rows) - 1 if self.tile.overhangs_rows else self.tile.height
            rows = [times(least(row, last), self.shape.columns) for row in range(self.tile.height)]
            used = [self._used_from(start, place.columns) for start in self.starts]
            self._store_tile(self._at(result, place.corner), rows, used, sums)

        return finish

    def _through_epilogue(self, nest: Nest) -> Finish:
        """The tile waits on the stack, so that the epilogue is one loop and not a copy for each row."""
        code, columns = self.code, self.tile.columns
        (product,) = (term for term in nest.loads if term.buffer is self.result)
        width = power_of_two_above(columns)
        row_type = type_of(self.element, width)
        evaluator, tile = Evaluator(self.frame, nest), code.stack(f"[{self.tile.height} x {row_type}]", _LINE_BYTES)

        def point(row: Index) -> None:
            x = vector_memory.load(code.offset(tile, row, row_type), self.element, 1, evaluator.lanes.used, width)
            evaluator.provide(product, x)
            for store, value in evaluator.values():
                evaluator.store(store.buffer, store.access, value)

        def finish(place: _Place, sums: Sums) -> None:
            lanes = Lanes(len(nest.extents) - 1, width, place.columns)

            def one_row(row: Index, _: list[Value]) -> None:
                indices = digits(plus(place.corner, times(row, self.shape.columns)), nest.extents)
                evaluator.at(dict(enumerate(indices)), lambda: point(row), lanes)

            self._store_tile(tile, range(0, self.tile.height * width, width), [self.used] * len(self.starts), sums)
            count(code, 0, place.rows, 1, one_row)

        return finish


def _stepped_back(number: Index, size: int, whole: int) -> Index:
    """Where a part starts, if the last one ends at the edge."""
    return least(times(number, size), whole - size) if whole % size else times(number, size)
