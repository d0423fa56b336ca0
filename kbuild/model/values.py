"""What the names in a graph stand for. Values and ops are equal only to themselves."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kbuild.description.dtypes import FLOAT32
from kbuild.model.mindir import TOKEN, SequenceType, TensorType, Type

_WRITERS_OF_ANY_TYPE = ("Assign", "ScatterUpdate", "ScatterNdUpdate")


@dataclass(eq=False)
class Tensor:
    type: TensorType


@dataclass(eq=False)
class Storage(Tensor):
    """Memory that the function is given: an input, a parameter, or a generator's state."""


@dataclass(eq=False)
class Result(Tensor):
    op: "Op"


@dataclass(eq=False)
class Constant(Tensor):
    raw: bytes
    path: tuple[int, ...]  # to its message: the graph, the node, and then its place in any sequences


@dataclass(eq=False)
class Literal:
    """A constant that holds no tensor."""

    value: Any
    message: Any


@dataclass(eq=False)
class Pack:
    items: list["Value"]
    is_list: bool = False


@dataclass(eq=False)
class Closure:
    function: "int | Value"  # the number of a graph, or another closure
    arguments: list["Value"]


@dataclass(eq=False)
class Choice:
    """One of two closures."""

    condition: "Value"
    if_true: "Value"
    if_false: "Value"


@dataclass(eq=False)
class Opaque:
    """What a function is given or a call returns, and is only passed on or called."""

    op: "Op | None"


class Token:
    """It carries no data, and only orders effects."""


Value = Tensor | Literal | Pack | Closure | Choice | Opaque | Token


@dataclass(eq=False)
class Op:
    name: str  # empty for a call, whose first operand is what it calls
    attributes: dict[str, Any]
    operands: list[Value]
    message: Any
    identity: str  # its graph, and its number in a dump of that graph: `step_7:%12`
    result: Value = field(default_factory=Token)
    writes: list[Tensor] = field(default_factory=list)  # for an op of MindSpore's, all that it might write
    after: "dict[Op, None]" = field(default_factory=dict)  # the ops whose use of some storage must come first
    spelling: Any = None  # a `Spelling`, if it is kbuild's
    refusal: str = ""  # and otherwise why not

    @property
    def place(self) -> str:
        """Such as `Default/network-Net/MatMul-op3`."""
        return str(self.message.domain)

    @property
    def can_run_alone(self) -> bool:
        """Whether MindSpore can run it in a graph of its own.

        Loaded from MindIR, an op in place writes nothing. A recurrent op's workspace has a size that MindSpore sets as
        it runs. An op that kbuild made up has the message of the node that it stands for. And an op that has no kernel
        for its types runs on copies in others, which MindSpore writes back only into the program's own parameters.
        """
        if self.writes and self.name not in _WRITERS_OF_ANY_TYPE:
            floats = (x for x in self.uses() if isinstance(x, Tensor) and x.type.dtype.kind == "f")
            if any(x.type.dtype != FLOAT32 for x in (*self.writes, *floats)):
                return False
        is_made_up = not str(self.message.op_type).startswith(f"REF::{self.name}:")
        return not (is_made_up or self.name.startswith(("Inplace", "LSTM", "GRU", "DynamicRNN")))

    def uses(self) -> list[Value]:
        return [leaf for operand in self.operands for leaf in leaves(operand)]


@dataclass
class Function:
    inputs: list[Value]
    parameters: list[Storage]
    ops: list[Op]  # each after all that it waits for
    result: Value


def leaves(value: Value) -> Iterator[Value]:
    match value:
        case Pack(items):
            parts = items
        case Closure(function, arguments):
            parts = arguments if isinstance(function, int) else [function, *arguments]
        case Choice(condition, if_true, if_false):
            parts = [condition, if_true, if_false]
        case _:
            yield value
            return
    for part in parts:
        yield from leaves(part)


def new_value(kind: Type, op: Op | None) -> Value:
    """What an op gives, or with no op, what a function is given."""
    if isinstance(kind, TensorType):
        return Result(kind, op) if op else Storage(kind)
    if isinstance(kind, SequenceType):
        return Pack([new_value(item, op) for item in kind.items], kind.is_list)
    return Token() if kind == TOKEN else Opaque(op)
