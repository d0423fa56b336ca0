"""What the code of a task sees of the function that it is in."""

from collections.abc import Callable
from typing import NamedTuple

from kbuild.compiler.cpu.functions import Functions
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.llvm.builder import Code, Value


class Frame(NamedTuple):
    code: Code
    pointer: Callable[[Buffer], Value]
    functions: Functions
    sizes: Value | None = None  # what a function that it calls gets as `%arguments`, if not its own
