"""Adds rows into the rows that indices name. Each block owns some rows of the result, so sums keep their order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.program import Loops, Task
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.ir.nodes import Buffer, Scatter
from kbuild.compiler.ir.stages import Routine, Stage
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, count, count_if_any, plus, times
from kbuild.description.dtypes import INT64
from kbuild.description.sizes import hint, is_known

_WIDE_ROW = 32  # every thread reads every index, which pays only when rows are this wide


def schedule(stage: Stage, context: Context) -> list[Task] | str:
    if not isinstance(stage, Routine) or not isinstance(stage.operation, Scatter):
        return "it is not a scatter"
    (rows, width, updates), buffers = stage.operation, [*stage.operands, stage.result]
    rows_in_block = 1 if hint(width) >= _WIDE_ROW else rows
    loops = ScatterLoops(
        stage.operation, buffers, rows_in_block, context.target.vector_bytes // stage.result.dtype.size
    )
    return [Task(loops, rows // rows_in_block, hint(rows + updates) * (2 + hint(width) / 2), buffers)]


@dataclass(frozen=True)
class ScatterLoops(Loops):
    scatter: Scatter
    buffers: Sequence[Buffer]  # the operands and the result
    rows_in_block: int
    lanes: int

    def describe(self) -> Iterator[str]:
        yield f"each reads all the indices, for {self.rows_in_block} of the result's rows"

    def emit(self, frame: Frame, first: Index, stop: Index) -> None:
        code, (_, width, updates), rows_in_block, lanes = frame.code, self.scatter, self.rows_in_block, self.lanes
        element, index_type = conversions.stored_element(self.buffers[0].dtype), self.buffers[1].dtype
        base, indices, added, result = map(frame.pointer, self.buffers)
        low, high = times(first, rows_in_block), times(stop, rows_in_block)

        def along_row(move: Callable[[Index, int], None]) -> None:
            done = width - width % lanes
            count_if_any(code, 0, done, lanes, lambda column, _: move(column, lanes))
            if not is_known(width - done):
                count_if_any(code, done, width, 1, lambda column, _: move(column, 1))
                return
            while done < width:  # in powers of two, since an update cannot be repeated
                piece = 1 << (width - done).bit_length() - 1
                move(done, piece)
                done += piece

        def at(pointer: Value, row: Index, column: Index) -> Value:
            return code.offset(pointer, plus(times(row, width), column), element)

        def copy(row: Index, _: list[Value]) -> None:
            along_row(lambda c, n: code.store(at(result, row, c), code.load(at(base, row, c), element, n)))

        def update(position: Index, _: list[Value]) -> None:
            stored = conversions.stored_element(index_type)
            row = conversions.cast(code.load(code.offset(indices, position, stored), stored), index_type, INT64)

            def add(column: Index, used: int) -> None:
                place = at(result, row, column)
                code.store(
                    place, code.load(place, element, used) + code.load(at(added, position, column), element, used)
                )

            code.only_if((row >= low) & (row < high), lambda: along_row(add))

        count(code, low, high, 1, copy)
        count_if_any(code, 0, updates, 1, update)
