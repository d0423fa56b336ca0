"""What the code of a stage sees of the function that it is in, and what the kernel sees of a stage."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from kbuild.compiler.cpu.plan import MOST_PIECES
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, as_value
from kbuild.compiler.llvm.sized_code import SizedCode


class Frame(NamedTuple):
    code: Code
    pointer: Callable[[Buffer], Value]
    functions: dict[Hashable, str]  # those of the module's tasks, by their keys


class Task(NamedTuple):
    """Loops, in `blocks` parts that can run in any order on any threads with the same result."""

    emit: Callable[[Frame, Index, Index], None]  # the code for a range of blocks that is not empty
    blocks: int
    cycles: float  # an estimate for all of them, on one thread
    buffers: Sequence[Buffer]
    most_pieces: int = MOST_PIECES  # of one thread's share; fewer if each range of blocks has a cost of its own
    kept: Sequence[Buffer] = ()  # in a tile: private buffers that outlast it, whose first words start as 0

    def only_if(self, size: int) -> "Task":
        """Does nothing in a call in which this size is 0."""

        def emit(frame: Frame, first: Index, stop: Index) -> None:
            frame.code.only_if(as_value(frame.code, size) > 0, lambda: self.emit(frame, first, stop))

        return self._replace(emit=emit)

    def serial(self, cycles: float) -> "Task":
        """As one block."""
        return self._replace(emit=lambda frame, *_: self.emit(frame, 0, self.blocks), blocks=1, cycles=cycles)

    def call(self, key: Hashable, frame: Frame, first: Index, stop: Index) -> None:
        """Runs in a function of its own. Tasks with one key differ only in their buffers, and share the function."""
        code, buffers = frame.code, list(dict.fromkeys(self.buffers))
        sizes = [Value(code, "%arguments", "ptr")] * isinstance(code, SizedCode)
        key = key, isinstance(first, int) and (first, stop)
        if key not in frame.functions:
            name = frame.functions[key] = code.fresh("@task")
            pointers = {buffer: Value(code, f"%buffer{position}", "ptr") for position, buffer in enumerate(buffers)}
            names = [Value(code, "%first", "i64"), Value(code, "%stop", "i64")]
            bounds: list[Index] = [first, stop] if isinstance(first, int) and isinstance(stop, int) else [*names]
            inner = frame._replace(pointer=pointers.__getitem__)
            parameters = ", ".join(map(str, [*names, *sizes, *pointers.values()]))
            code.function(f"void {name}({parameters})", lambda: self.emit(inner, *bounds))
        code.invoke(
            frame.functions[key], [as_value(code, first), as_value(code, stop), *sizes, *map(frame.pointer, buffers)]
        )
