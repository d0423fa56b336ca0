"""Running sums and products, with a lane for each of the neighbouring sequences."""

from collections.abc import Iterator
from dataclasses import dataclass

from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.program import Loops, Task
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.ir.nodes import Buffer, Scan
from kbuild.compiler.ir.reductions import identity_of
from kbuild.compiler.ir.stages import Routine, Stage
from kbuild.compiler.llvm import conversions, elementwise, vector_memory
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, count, digits, least, plus, times
from kbuild.description.dtypes import FLOAT32
from kbuild.description.sizes import hint, least_of


def schedule(stage: Stage, context: Context) -> list[Task] | str:
    if not isinstance(stage, Routine) or not isinstance(scan := stage.operation, Scan):
        return "it is not a scan"
    before, length, after = scan.shape
    width = min(64 // stage.result.dtype.size, 1 << max(1, least_of(after)).bit_length() - 1)
    blocks, loops = before * -(-after // width), ScanLoops(scan, stage.operands[0], stage.result, width)
    return [Task(loops, blocks, 4.0 * hint(blocks * length), [*stage.operands, stage.result])]


@dataclass(frozen=True)
class ScanLoops(Loops):
    scan: Scan
    source: Buffer
    result: Buffer
    width: int

    def describe(self) -> Iterator[str]:
        yield f"{self.width} sequences of {self.scan.shape[1]} side by side"

    def emit(self, frame: Frame, first: Index, stop: Index) -> None:
        code, source, result = frame.code, frame.pointer(self.source), frame.pointer(self.result)
        scan, dtype, width, (before, length, after) = self.scan, self.result.dtype, self.width, self.scan.shape
        groups, element = -(-after // width), conversions.stored_element(dtype)
        running = "double" if dtype == FLOAT32 and scan.name == "CumSum" else element

        def sequences(block: Index, _: list[Value]) -> None:
            outer, group = digits(block, (before, groups))
            start = plus(times(outer, length * after), least(times(group, width), after - width))
            start = plus(start, (length - 1) * after * scan.reverse)

            def step(position: Index, carried: list[Value]) -> list[Value]:
                index = plus(start, times(position, -after if scan.reverse else after))
                x = code.load(code.offset(source, index, element), element, width).convert("fpext", running)
                total = elementwise.combine(scan.name, carried[0], x, dtype)
                shown = (carried[0] if scan.exclusive else total).convert("fptrunc", element)
                vector_memory.store(code.offset(result, index, element), shown, 1, width)
                return [total]

            count(code, 0, length, 1, step, [code.constant(identity_of(scan.name, dtype), running, width)])

        count(code, first, stop, 1, sequences)
