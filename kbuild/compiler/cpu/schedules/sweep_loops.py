"""The loops of a sweep: over its segments, their blocks of rows, and those rows' blocks of columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kbuild.compiler.cpu.costs import cost_model
from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.program import Loops, Task
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.cpu.schedules.serial import Parts
from kbuild.compiler.ir.nodes import Buffer, Result
from kbuild.compiler.ir.stages import Routine, Stage
from kbuild.compiler.ir.sweeps import KEYS_GRANULE, BlockGraph, State, Sweep, Window
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, as_value, count, count_if_any, digits, least, locate, plus, times
from kbuild.compiler.passes import plan_memory
from kbuild.compiler.passes.lower import lower
from kbuild.compiler.passes.rewrite import rewrite
from kbuild.compiler.passes.staging import plan_stages
from kbuild.description.dtypes import UINT8, DType, Number
from kbuild.description.sizes import hint


class _Scheduled(NamedTuple):
    parts: Parts
    places: Sequence[Window | State]
    offsets: Mapping[Buffer, int]  # of its own buffers, in the thread's private one
    size: int


def sweep_tasks(stage: Stage, kind: str, context: Context) -> list[Task] | str:
    if not isinstance(stage, Routine) or not isinstance(sweep := stage.operation, Sweep) or sweep.kind != kind:
        return "it is not a sweep of that kind"
    states = {x: Buffer(x.dtype, x.size) for x in sweep.body.places if isinstance(x, State)}
    offsets, start = plan_memory.place([states.values()])
    body, finish = _scheduled(sweep.body, start, context), sweep.finish and _scheduled(sweep.finish, start, context)
    private = Buffer(UINT8, max(x.size for x in (body, finish) if x), is_private=True)
    loops = SweepLoops(
        sweep, stage.operands, stage.result, body, finish, {x: offsets[states[x]] for x in states}, private
    )
    grid, tasks = sweep.grid, body.parts.tasks
    cycles = grid.batches * grid.row_blocks * grid.column_blocks * sum(task.cycles for task in tasks)
    tables = [x for one in (body, finish) if one for task in one.parts.tasks for x in task.buffers if x.values]
    return [Task(loops, grid.batches * grid.segments, cycles, [*stage.operands, stage.result, private, *tables])]


def _scheduled(block: BlockGraph, start: int, context: Context) -> _Scheduled:
    """Its buffers lie from `start` on, with room for the largest block."""
    dataflow = lower(rewrite(block.graph, context.target.fast_math))
    results = [_in_window(x, block.places[x.buffer.argument or 0]) for x in dataflow.results]
    levels = plan_stages(dataflow._replace(results=results), cost_model(context.target)).levels
    parts = Parts.of((stage for level in levels for stage in level), context)
    rooms = {x: Buffer(x.dtype, hint(x.size)) for task in parts.tasks for x in task.buffers if x.is_scratch}
    offsets, size = plan_memory.place([[rooms[x] for x in task.buffers if x in rooms] for task in parts.tasks])
    return _Scheduled(parts, block.places, {x: start + offsets[room] for x, room in rooms.items()}, start + size)


def _in_window(result: Result, place: Window | State) -> Result:
    if not isinstance(place, Window) or place.layout in (None, result.layout):
        return result
    assert place.layout
    reach = 1 + sum((extent - 1) * stride for extent, stride in place.layout.axes)
    return result._replace(buffer=Buffer(result.buffer.dtype, reach, result.buffer.argument), layout=place.layout)


@dataclass(frozen=True)
class SweepLoops(Loops):
    sweep: Sweep
    operands: Sequence[Buffer]
    result: Buffer
    body: _Scheduled
    finish: _Scheduled | None
    states: Mapping[State, int]  # their offsets in `private`
    private: Buffer

    def describe(self) -> Iterator[str]:
        grid, skips = self.sweep.grid, ", but for keys that the mask hides" * bool(self.sweep.visible)
        running = ", with a running softmax" * bool(self.finish)
        yield f"for each {grid.height}x{grid.width} of {grid.rows}x{grid.columns}{running}{skips}:"
        yield from self.body.parts.describe()
        if self.finish:
            yield "then, for those rows:"
            yield from self.finish.parts.describe()

    def emit(self, frame: Frame, first: Index, stop: Index) -> None:
        count(frame.code, first, stop, 1, lambda segment, _: _Segment(self, frame, segment).emit())


class _Segment:
    def __init__(self, loops: SweepLoops, frame: Frame, segment: Index) -> None:
        self._loops, self._code, self._segment, self._grid = loops, frame.code, segment, loops.sweep.grid
        self._frame, self._extents = frame, frame.code.stack("[2 x i64]")  # the rows and columns of the current block

    def emit(self) -> None:
        grid = self._grid
        for window, size in self._loops.sweep.totals:
            self._fill(self._address(window, 0, 0), self._loops.result.dtype, size, 0)
        _, first = digits(self._segment, (grid.batches, grid.segments))
        count(self._code, first, grid.row_blocks, grid.segments, lambda number, _: self._rows(number))

    def _rows(self, number: Index) -> None:
        code, loops, grid, top = self._code, self._loops, self._grid, times(number, self._grid.height)
        code.store(self._extents, as_value(code, least(grid.rows - top, grid.height)))
        for state in loops.states:
            self._fill(self._address(state, 0, 0), state.dtype, state.size, state.start)
        columns: Index = grid.columns
        if window := loops.sweep.visible:
            visible = code.load(self._address(window, number, 0), "i32").convert("sext", "i64")
            columns = least(visible + KEYS_GRANULE - 1 & -KEYS_GRANULE, columns)

        def keys(first: Index, _: list[Value]) -> None:
            code.store(code.offset(self._extents, 1, "i64"), as_value(code, least(columns - first, grid.width)))
            self._run(loops.body, top, first)

        count(code, 0, columns, grid.width, keys)
        if loops.finish:
            self._run(loops.finish, top, 0)

    def _run(self, block: _Scheduled, row: Index, column: Index) -> None:
        def pointer(buffer: Buffer) -> Value:
            if buffer.argument is not None:
                return self._address(block.places[buffer.argument], row, column)
            if buffer.values is not None:
                return self._frame.pointer(buffer)
            return self._code.offset(self._frame.pointer(self._loops.private), block.offsets[buffer], "i8")

        block.parts.emit(self._frame._replace(sizes=self._extents), pointer)

    def _address(self, place: Window | State, row: Index, column: Index) -> Value:
        if isinstance(place, State):
            return self._code.offset(self._frame.pointer(self._loops.private), self._loops.states[place], "i8")
        buffer = self._loops.result if place.operand is None else self._loops.operands[place.operand]
        within = plus(times(row, place.row_stride), times(column, place.column_stride))
        position = plus(locate(self._segment, place.segments), within)
        return self._code.offset(self._frame.pointer(buffer), position, conversions.stored_element(buffer.dtype))

    def _fill(self, start: Value, dtype: DType, size: int, value: Number) -> None:
        code, lanes = self._code, self._code.target.vector_bytes // dtype.size

        def fill(first: int, stop: int, x: Value) -> None:
            count_if_any(code, first, stop, x.lanes, lambda n, _: code.store(code.offset(start, n, x.element), x))

        fill(0, size - size % lanes, conversions.constant(code, value, dtype, lanes))
        fill(size - size % lanes, size, conversions.constant(code, value, dtype))
