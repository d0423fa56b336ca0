"""Ways to give a part of a kernel to blocks of threads."""

import abc

from kbuild.compiler.cuda.threads import Thread
from kbuild.compiler.llvm.builder import Value


class Launch(abc.ABC):
    """Blocks that can run in any order. Each kind is a frozen dataclass of what its schedule has decided."""

    schedule: str
    blocks: int

    @abc.abstractmethod
    def describe(self) -> str:
        """A line for `kbuild explain`."""

    @abc.abstractmethod
    def emit(self, thread: Thread, block: Value) -> None:
        """Writes the code of one thread, given its block's number among these."""
