"""Scans and scatters. A thread takes one sequence or one column, so sums keep their order."""

from dataclasses import dataclass

from kbuild.compiler.cuda.schedules import Launch
from kbuild.compiler.cuda.threads import Thread
from kbuild.compiler.ir.nodes import Scan, Scatter
from kbuild.compiler.ir.reductions import identity_of
from kbuild.compiler.ir.stages import Routine
from kbuild.compiler.llvm import conversions, elementwise
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, count, digits, plus, times
from kbuild.description.dtypes import FLOAT32, INT64


def schedule(stage: Routine, threads: int) -> Launch:
    detail = stage.operation
    assert isinstance(detail, Scan | Scatter)
    shares = detail.shape[0] * detail.shape[2] if isinstance(detail, Scan) else detail.width
    return OneEach(stage, detail, shares, type(detail).__name__.lower(), -(-shares // threads))


@dataclass(frozen=True)
class OneEach(Launch):
    stage: Routine
    operation: Scan | Scatter
    shares: int
    schedule: str
    blocks: int

    def describe(self) -> str:
        return f"a thread for each of {self.shares} {'sequences' if self.schedule == 'scan' else 'columns'}"

    def emit(self, thread: Thread, block: Value) -> None:
        share, stage, operation = block * thread.threads + thread.number, self.stage, self.operation
        if isinstance(operation, Scan):
            thread.only_if(share < self.shares, lambda: _scan(thread, stage, operation, share))
        else:
            thread.only_if(share < self.shares, lambda: _scatter(thread, stage, operation, share))


def _scan(thread: Thread, stage: Routine, scan: Scan, sequence: Value) -> None:
    (before, length, after), dtype = scan.shape, stage.result.dtype
    element, (outer, inner) = conversions.stored_element(dtype), digits(sequence, (before, after))
    start = plus(plus(times(outer, length * after), inner), (length - 1) * after * scan.reverse)
    running = "double" if dtype == FLOAT32 and scan.name == "CumSum" else element

    def step(position: Index, carried: list[Value]) -> list[Value]:
        index = plus(start, times(position, -after if scan.reverse else after))
        x = thread.load(thread.address(stage.operands[0], index), element).convert("fpext", running)
        total = elementwise.combine(scan.name, carried[0], x, dtype)
        shown = carried[0] if scan.exclusive else total
        thread.store(thread.address(stage.result, index), shown.convert("fptrunc", element))
        return [total]

    empty = thread.code.constant(identity_of(scan.name, dtype), running)
    count(thread.code, thread.index(0), length, 1, step, [empty])


def _scatter(thread: Thread, stage: Routine, scatter: Scatter, column: Value) -> None:
    (base, indices, updates), element = stage.operands, conversions.stored_element(stage.result.dtype)

    def at(row: Index) -> Index:
        return plus(times(row, scatter.width), column)

    def copy(row: Index, _: list[Value]) -> None:
        thread.store(thread.address(stage.result, at(row)), thread.load(thread.address(base, at(row)), element))

    def update(position: Index, _: list[Value]) -> None:
        stored = thread.load(thread.address(indices, position), conversions.stored_element(indices.dtype))
        row = conversions.cast(stored, indices.dtype, INT64)

        def add() -> None:
            place = thread.address(stage.result, at(row.convert("trunc", thread.index_type)))
            thread.store(
                place, thread.load(place, element) + thread.load(thread.address(updates, at(position)), element)
            )

        thread.only_if(row.compare("ult", scatter.rows), add)

    count(thread.code, thread.index(0), scatter.rows, 1, copy)
    count(thread.code, thread.index(0), scatter.count_, 1, update)
