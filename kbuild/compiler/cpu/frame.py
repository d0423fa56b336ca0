"""What the code of a stage sees of the function that it is in, and what the kernel sees of a stage."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index


class Frame:
    def __init__(
        self, arguments: Value, workspace: Value, offsets: Mapping[Buffer, int], tables: Mapping[Buffer, Value]
    ) -> None:
        self.code = arguments.code
        self._arguments, self._workspace, self._offsets, self._tables = arguments, workspace, offsets, tables

    def pointer(self, buffer: Buffer) -> Value:
        code = self.code
        if buffer.argument is not None:
            return code.load(code.offset(self._arguments, 1 + buffer.argument, "ptr"), "ptr")  # after the callbacks
        return self._tables.get(buffer) or code.offset(self._workspace, self._offsets[buffer], "i8")


class Task(NamedTuple):
    """Loops, in `blocks` parts that can run in any order on any threads with the same result."""

    emit: Callable[[Frame, Index, Index], None]  # the code for a range of blocks that is not empty
    blocks: int
    cycles: float  # an estimate for all of them, on one thread
    buffers: Sequence[Buffer]
