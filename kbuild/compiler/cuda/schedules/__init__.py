"""Ways to give a part of a kernel to blocks of threads."""

from collections.abc import Callable
from typing import NamedTuple

from kbuild.compiler.cuda.threads import Thread
from kbuild.compiler.llvm.builder import Value


class Launch(NamedTuple):
    """Blocks that can run in any order."""

    schedule: str
    blocks: int
    emit: Callable[[Thread, Value], None]  # the code of one thread, given its block's number among these
