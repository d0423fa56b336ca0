"""What the code of a stage sees of the function that it is in, and what the kernel sees of a stage."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.compiler.cpu.plan import MOST_PIECES
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index


class Frame(NamedTuple):
    code: Code
    pointer: Callable[[Buffer], Value]


class Task(NamedTuple):
    """Loops, in `blocks` parts that can run in any order on any threads with the same result."""

    emit: Callable[[Frame, Index, Index], None]  # the code for a range of blocks that is not empty
    blocks: int
    cycles: float  # an estimate for all of them, on one thread
    buffers: Sequence[Buffer]
    most_pieces: int = MOST_PIECES  # of one thread's share; fewer if each range of blocks has a cost of its own
