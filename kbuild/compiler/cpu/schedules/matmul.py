"""Matrix products and convolutions, a tile of the result at a time in registers.

The right operand is first copied into panels as wide as a tile, unless it is small or is read only once. A large
one is copied a strip of panels at a time, just before its use.
"""

import functools
from collections.abc import Callable

from kbuild.compiler.cpu import vector_memory
from kbuild.compiler.cpu.emit_expressions import Evaluator, Lanes
from kbuild.compiler.cpu.frame import Frame, Task
from kbuild.compiler.cpu.target import Target
from kbuild.compiler.ir.layout import Layout, dense_strides
from kbuild.compiler.ir.nest import Nest, Routine, Stage
from kbuild.compiler.ir.nodes import Buffer, Contraction
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import Value, type_of
from kbuild.compiler.llvm.index_math import Index, count, digits, least, locate, plus, power_of_two_above, times

_LEFT_BLOCK_BYTES = 1 << 18  # of the left operand, reused for every panel
_PANELS_IN_STRIP = 8
_CACHED_BYTES = 1 << 21  # of the right operand, which is then packed whole
_LONGEST_CHAIN = 4096  # a longer sum is made in parts, to keep it accurate

Finish = Callable[[Index, list[Value]], None]  # takes a tile's rows, and the position of its corner in the result


def schedule(stage: Stage, target: Target) -> list[Task] | None:
    if not isinstance(stage, Routine) or not isinstance(stage.detail, Contraction):
        return None
    return _Product(stage, stage.detail, target).tasks()


def _without_repeats(batches: Layout) -> tuple[Layout, Layout]:
    """Where the distinct matrices of a broadcast operand lie, and which of them each batch has."""
    axes = tuple((extent, stride) for extent, stride in batches.axes if stride)
    steps = iter(dense_strides([extent for extent, _ in axes]))
    numbers = tuple((extent, next(steps) if stride else 0) for extent, stride in batches.axes)
    return Layout(axes, batches.offset), Layout(numbers)


class _Product:
    def __init__(self, stage: Routine, shape: Contraction, target: Target) -> None:
        self.shape, (self.a, self.b), self.result = shape, stage.operands, stage.result
        self.epilogue = stage.epilogue
        size = self.result.dtype.size
        self.element = conversions.stored_element(self.result.dtype)
        self.batches, self.rows, self.depth = shape.a_batches.size, shape.a_rows.size, shape.a_depth.size
        self.lanes = target.vector_bytes // size
        self.used = min(shape.columns, self.lanes * (2 if target.vector_registers == 16 else 4))
        self.width = power_of_two_above(self.used)
        self.panels = -(-shape.columns // self.used)
        self.height = min(self.rows, 6 if self.rows * self.depth * shape.columns > 4096 else 1)
        self.tiles = -(-self.rows // self.height)
        self.tiles_in_block = min(self.tiles, max(16, _LEFT_BLOCK_BYTES // (self.height * self.depth * size)))
        self.row_blocks = -(-self.tiles // self.tiles_in_block)
        # Batches that share one right operand share its panels.
        self.distinct, self.distinct_number = _without_repeats(shape.b_batches)
        self.packed_batches = self.distinct.size
        scattered = shape.b_columns != 1 or (self.panels > 1 and self.depth * shape.columns * size > 1 << 14)
        self.slab = 16 if shape.b_columns == 1 else self.depth  # rows copied at a time, so as to read in order
        self.slabs = -(-self.depth // self.slab)
        self.packed: Buffer | None = None
        self.strip = min(self.panels, _PANELS_IN_STRIP)
        self.strips = -(-self.panels // self.strip)
        enough_strips = self.packed_batches == self.batches and self.batches * self.strips >= 8
        self.in_strips = scattered and enough_strips and self.b.nbytes > _CACHED_BYTES
        if self.in_strips or (scattered and self.tiles > 1 and self.height > 1):
            panels = self.strips * self.strip if self.in_strips else self.panels
            self.packed = Buffer(self.b.dtype, self.packed_batches * panels * self.depth * self.used)

    def tasks(self) -> list[Task]:
        blocks = self.batches * self.row_blocks * self.panels
        cycles = (
            self.batches * self.tiles * self.panels * self.depth * max(3, self.height * self.width / self.lanes / 2)
        )
        written = [x for x in self.epilogue.buffers if x is not self.result] if self.epilogue else [self.result]
        multiply = Task(self._multiply, blocks, cycles, [self.a, self.packed or self.b, *written])
        if not self.packed:
            return [multiply]
        if self.in_strips:
            buffers = [self.b, *multiply.buffers]
            return [Task(self._strip_by_strip, self.batches * self.strips, cycles + self.packed.size, buffers)]
        return [
            Task(self._pack, self.packed_batches * self.slabs * self.panels, self.packed.size, [self.b, self.packed]),
            multiply,
        ]

    def _first_column(self, panel: Index) -> Index:
        """The last panel and the last tile step back to end at the edge, and repeat some results exactly."""
        return least(times(panel, self.used), self.shape.columns - self.used)

    def _panel_in_place(self, frame: Frame, matrix: Index, panel: Index) -> Value:
        start = plus(matrix, times(self._first_column(panel), self.shape.b_columns))
        return frame.code.offset(frame.pointer(self.b), start, self.element)

    def _packed_panel(self, frame: Frame, number: Index) -> Value:
        assert self.packed
        return frame.code.offset(frame.pointer(self.packed), times(number, self.depth * self.used), self.element)

    def _copy_slab(self, frame: Frame, batch: Index, slab: Index, panel: Index, into: Value) -> None:
        code, element, shape = frame.code, self.element, self.shape
        start = self._panel_in_place(frame, locate(batch, self.distinct), panel)

        def one_row(k: Index, _: list[Value]) -> None:
            place = code.offset(start, times(k, shape.b_depth), element)
            row = vector_memory.load(place, element, shape.b_columns, self.used, self.width)
            vector_memory.store(code.offset(into, times(k, self.used), element), row, 1, self.used)

        top = times(slab, self.slab)
        count(code, top, least(plus(top, self.slab), self.depth), 1, one_row)

    def _pack(self, frame: Frame, first: Index, stop: Index) -> None:
        def one_slab(block: Index, _: list[Value]) -> None:
            batch, slab, panel = digits(block, (self.packed_batches, self.slabs, self.panels))
            self._copy_slab(
                frame, batch, slab, panel, self._packed_panel(frame, plus(times(batch, self.panels), panel))
            )

        count(frame.code, first, stop, 1, one_slab)

    def _multiply(self, frame: Frame, first: Index, stop: Index) -> None:
        finish = self._finish(frame)

        def one_block(block: Index, _: list[Value]) -> None:
            batch, row_block, panel = digits(block, (self.batches, self.row_blocks, self.panels))
            if self.packed:
                right = self._packed_panel(frame, plus(times(locate(batch, self.distinct_number), self.panels), panel))
            else:
                right = self._panel_in_place(frame, locate(batch, self.shape.b_batches), panel)
            self._multiply_rows(frame, batch, row_block, panel, right, finish)

        count(frame.code, first, stop, 1, one_block)

    def _strip_by_strip(self, frame: Frame, first: Index, stop: Index) -> None:
        """Every strip is packed into the room of this thread's first one, which stays in the cache."""
        code, finish = frame.code, self._finish(frame)

        def one_strip(block: Index, _: list[Value]) -> None:
            batch, strip = digits(block, (self.batches, self.strips))
            start = times(strip, self.strip)

            def over_panels(parts: int, work: Callable[[Index, Index, Value], None]) -> None:
                def one_panel(part: Index, n: Index) -> None:
                    work(part, plus(start, n), self._packed_panel(frame, plus(times(first, self.strip), n)))

                panels = least(self.panels - start, self.strip)
                count(code, 0, parts, 1, lambda part, _: count(code, 0, panels, 1, lambda n, _: one_panel(part, n)))

            over_panels(self.slabs, functools.partial(self._copy_slab, frame, batch))
            over_panels(self.row_blocks, functools.partial(self._multiply_rows, frame, batch, finish=finish))

        count(code, first, stop, 1, one_strip)

    def _multiply_rows(
        self, frame: Frame, batch: Index, row_block: Index, panel: Index, right: Value, finish: Finish
    ) -> None:
        code, shape = frame.code, self.shape
        left = code.offset(frame.pointer(self.a), locate(batch, shape.a_batches), self.element)
        corner = plus(times(batch, self.rows * shape.columns), self._first_column(panel))

        def one_tile(tile: Index, _: list[Value]) -> None:
            top = least(times(tile, self.height), self.rows - self.height)
            finish(plus(corner, times(top, shape.columns)), self._tile(self._row_pointers(left, top), right))

        start = times(row_block, self.tiles_in_block)
        count(code, start, least(plus(start, self.tiles_in_block), self.tiles), 1, one_tile)

    def _finish(self, frame: Frame) -> Finish:
        return self._through_epilogue(frame, self.epilogue) if self.epilogue else self._into_result(frame)

    def _into_result(self, frame: Frame) -> Finish:
        code, result = frame.code, frame.pointer(self.result)

        def finish(corner: Index, totals: list[Value]) -> None:
            place = code.offset(result, corner, self.element)
            for row, total in enumerate(totals):
                vector_memory.store(code.offset(place, row * self.shape.columns, self.element), total, 1, self.used)

        return finish

    def _through_epilogue(self, frame: Frame, nest: Nest) -> Finish:
        """The tile waits on the stack, so that the epilogue is one loop and not a copy for each row."""
        code, row_type = frame.code, type_of(self.element, self.width)
        (product,) = (term for term in nest.loads if term.buffer is self.result)
        evaluator, tile = Evaluator(frame, nest), code.stack(f"[{self.height} x {row_type}]")
        lanes = Lanes(len(nest.extents) - 1, self.width, self.used)

        def point(row: Index) -> None:
            evaluator.provide(product, code.load(code.offset(tile, row, row_type), self.element, self.width))
            for store, x in evaluator.values():
                evaluator.store(store.buffer, store.access, x)

        def finish(corner: Index, totals: list[Value]) -> None:
            def one_row(row: Index, _: list[Value]) -> None:
                indices = digits(plus(corner, times(row, self.shape.columns)), nest.extents)
                evaluator.at(dict(enumerate(indices)), lambda: point(row), lanes)

            for row, total in enumerate(totals):
                code.store(code.offset(tile, row, row_type), total)
            count(code, 0, self.height, 1, one_row)

        return finish

    def _row_pointers(self, left: Value, top: Index) -> list[Value]:
        code, rows = left.code, self.shape.a_rows
        if len(rows.axes) > 1:
            return [code.offset(left, locate(plus(top, row), rows), self.element) for row in range(self.height)]
        first = code.offset(left, locate(top, rows), self.element)
        return [code.offset(first, locate(row, rows), self.element) for row in range(self.height)]

    def _tile(self, rows: list[Value], right: Value) -> list[Value]:
        code, element = right.code, self.element
        b_depth, b_columns = (self.used, 1) if self.packed else (self.shape.b_depth, self.shape.b_columns)
        *outer, (length, stride) = self.shape.a_depth.axes or ((1, 0),)
        zeros = [code.constant(0, element, self.width)] * self.height

        def one_run(run: Index, carried: list[Value]) -> list[Value]:
            a_start, b_start = locate(run, Layout(tuple(outer))), times(run, length)

            def one_step(k: Index, totals: list[Value]) -> list[Value]:
                place = code.offset(right, times(plus(b_start, k), b_depth), element)
                factors = vector_memory.load(place, element, b_columns, self.used, self.width)
                along = plus(a_start, times(k, stride))
                scalars = (code.load(code.offset(row, along, element), element) for row in rows)
                return [x.splat(self.width).multiply_add(factors, total) for x, total in zip(scalars, totals)]

            def one_part(start: Index, totals: list[Value]) -> list[Value]:
                part = count(code, start, least(plus(start, _LONGEST_CHAIN), length), 1, one_step, zeros)
                return [total + more for total, more in zip(totals, part)]

            if self.depth > _LONGEST_CHAIN:
                return count(code, 0, length, _LONGEST_CHAIN, one_part, carried)
            return count(code, 0, length, 1, one_step, carried)

        return count(code, 0, self.depth // length, 1, one_run, zeros)
