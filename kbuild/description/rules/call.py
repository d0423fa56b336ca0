"""What a rule is given, and the table of rules."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.description.dtypes import DType
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import Shape, Tensor
from kbuild.description.json_reader import WrittenOp, constant_elements, dtype_of
from kbuild.description.rules.attributes import Attributes
from kbuild.description.rules.progress import Progress
from kbuild.description.sizes import is_known


class Call:
    """One written op. Its parameters are attributes up to format version 1, and constant operands in version 2."""

    def __init__(self, op: WrittenOp, translation: Progress, declared: Attributes | None = None) -> None:
        """With `declared`, no other attribute may be read."""
        self._declared = declared
        self.op = op
        self.translation = translation
        self.b = translation.builder
        self.declared_shape = op.outputs[0].shape  # as written, so with -1 for an unknown extent

    @property
    def shape(self) -> Shape:
        """Of the first output, for an op whose operands do not tell it."""
        return self.translation.shape_by_symbols(self.op.outputs[0])

    @property
    def dtype(self) -> DType:
        return dtype_of(self.op.outputs[0], f"op_desc[{self.op.position}].output_desc[0]")

    @property
    def is_for_gpu(self) -> bool:
        """A few of MindSpore's ops have other edge values there."""
        return self.translation.process == "cuda"

    def tensor(self, position: int) -> Tensor:
        if position >= len(self.op.inputs):
            raise InvalidOpError(f"needs at least {position + 1} inputs, but has {len(self.op.inputs)}")
        written = self.op.inputs[position]
        return self.translation.operand(written, f"op_desc[{self.op.position}].input_desc[{written.group}]")

    def tensors(self, count: int) -> list[Tensor]:
        """All of the operands, which must be this many."""
        if len(self.op.inputs) != count:
            raise InvalidOpError(f"takes {count} input{'s' * (count != 1)}, but has {len(self.op.inputs)}")
        return [self.tensor(position) for position in range(count)]

    def attribute(self, name: str, default: Any = None) -> Any:
        assert not self._declared or name in self._declared.read, f"the rule for {self.op.name} must declare {name!r}"
        return self.op.attrs.get(name, default)

    def has(self, name: str) -> bool:
        return self.attribute(name) is not None

    def parameter(self, name: str, position: int | None = None, default: Any = None) -> Any:
        """The operand at `position` if there is one, else the attribute, else the default."""
        if position is None or position >= len(self.op.inputs):
            value = self.attribute(name, default)
            if value is None:
                raise InvalidOpError(f"lacks its {name!r}")
            return value
        written = self.op.inputs[position]
        if written.value is None:
            raise UnsupportedOpError(f"needs its {name!r} to be a constant")
        if type(written.value) is list and written.value and len(written.value) != math.prod(written.shape):
            raise InvalidOpError(f"{name!r} has {len(written.value)} values, but shape {list(written.shape)}")
        return written.value

    def integers(self, name: str, position: int | None = None, default: Any = None) -> list[int]:
        values = constant_elements(self.parameter(name, position, default))
        if values is None or any(type(x) is float or (is_known(x) and not -(2**63) <= x < 2**64) for x in values):
            raise InvalidOpError(f"{name!r} must hold 64-bit integers")
        return [int(value) if is_known(value) else value for value in values]

    def integer(self, name: str, position: int | None = None, default: int | None = None) -> int:
        values = self.integers(name, position, default)
        if len(values) != 1:
            raise InvalidOpError(f"{name!r} must be one integer, not {len(values)}")
        return values[0]

    def flag(self, name: str, position: int | None = None) -> bool:
        return bool(self.integer(name, position, False))

    def number(self, name: str, position: int | None = None, default: float | None = None) -> int | float:
        values = constant_elements(self.parameter(name, position, default))
        if values is None or len(values) != 1:
            raise InvalidOpError(f"{name!r} must be one number")
        number: int | float = values[0]
        return number


Expansion = Callable[[Call], Tensor | Sequence[Tensor]]


class Rule(NamedTuple):
    expand: Expansion
    attributes: Attributes
    signature: str  # what each operand in a graph is to it; see `kbuild/model/operands.py`


RULES: dict[str, Rule] = {}


def rule(
    *names: str, reads: str = "", ignores: str = "", fixed: Mapping[str, object] | None = None, signature: str = ""
) -> Callable[[Expansion], Expansion]:
    """Registers a rule. Its results are then checked against the declared shapes and cast to the declared types.

    `reads` and `ignores` hold names of attributes, with spaces between; see `Attributes`.
    With a `signature`, plans take the op.
    """

    def register(function: Expansion) -> Expansion:
        attributes = Attributes(frozenset(reads.split()), frozenset(ignores.split()), fixed or {})
        RULES.update(dict.fromkeys(names, Rule(function, attributes, signature)))
        return function

    return register
