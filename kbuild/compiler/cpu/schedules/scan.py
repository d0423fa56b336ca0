"""Running sums and products, with a lane for each of the neighbouring sequences."""

from kbuild.compiler.cpu.frame import Frame, Task
from kbuild.compiler.ir.nodes import Scan
from kbuild.compiler.ir.reductions import identity_of
from kbuild.compiler.ir.stages import Routine, Stage
from kbuild.compiler.llvm import conversions, elementwise, vector_memory
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, count, digits, least, plus, times
from kbuild.compiler.llvm.target import Target
from kbuild.description.dtypes import FLOAT32
from kbuild.description.sizes import hint, least_of


def schedule(stage: Stage, target: Target) -> list[Task] | None:
    if not isinstance(stage, Routine) or not isinstance(stage.operation, Scan):
        return None
    scan, dtype = stage.operation, stage.result.dtype
    before, length, after = scan.shape
    width = min(64 // dtype.size, 1 << max(1, least_of(after)).bit_length() - 1)
    groups = -(-after // width)
    element = conversions.stored_element(dtype)
    running = "double" if dtype == FLOAT32 and scan.name == "CumSum" else element

    def emit(frame: Frame, first: Index, stop: Index) -> None:
        code, source, result = frame.code, frame.pointer(stage.operands[0]), frame.pointer(stage.result)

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

    return [Task(emit, before * groups, 4.0 * hint(before * groups * length), [*stage.operands, stage.result])]
