"""What the code of a task sees of the function that it is in."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.llvm.builder import Code, Value


class Frame(NamedTuple):
    code: Code
    pointer: Callable[[Buffer], Value]
    functions: dict[Hashable, str]  # those of the module's tasks, by their keys
    sizes: Value | None = None  # what a function that it calls gets as `%arguments`, if not its own
