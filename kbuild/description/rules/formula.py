"""Lets a rule be written as a formula.

This is for ops that MindSpore usually expands itself, and that arrive whole when a fusion flag clusters them.
"""

import math
import sys
from collections.abc import Callable, Iterable

from kbuild.description.builder import Builder, normal_axis
from kbuild.description.dtypes import FLOAT32, INT64, DType, Number
from kbuild.description.errors import UnsupportedOpError
from kbuild.description.graph import Tensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.fractal import operands


class Term:
    """A tensor whose operators add primitives to the graph."""

    def __init__(self, b: Builder, tensor: Tensor) -> None:
        self.b = b
        self.tensor = tensor

    def apply(self, name: str, *others: "Value") -> "Term":
        return Term(self.b, self.b.apply(name, self.tensor, *map(_bare, others)))

    def choose(self, if_true: "Value", if_false: "Value") -> "Term":
        return Term(self.b, self.b.select(self.tensor, _bare(if_true), _bare(if_false)))

    def reduce(self, name: str, axes: Iterable[int]) -> "Term":
        return Term(self.b, self.b.reduce(name, self.tensor, axes))

    def sum(self, axes: Iterable[int]) -> "Term":
        return self.reduce("ReduceSum", axes)

    def mean(self, axes: Iterable[int]) -> "Term":
        distinct = {normal_axis(axis, self.rank) for axis in axes}
        total = self.sum(distinct).tensor
        total = self.b.cast(total, INT64) if total.dtype.is_integer and total.dtype.size < 8 else total  # as the count
        return Term(self.b, total) / math.prod(self.tensor.shape[axis] for axis in distinct)

    def _after(self, name: str, number: Number) -> "Term":
        return Term(self.b, self.b.apply(name, number, self.tensor))

    @property
    def rank(self) -> int:
        return len(self.tensor.shape)

    def __add__(self, other: "Value") -> "Term":
        return self.apply("Add", other)

    def __sub__(self, other: "Value") -> "Term":
        return self.apply("Sub", other)

    def __mul__(self, other: "Value") -> "Term":
        return self.apply("Mul", other)

    def __truediv__(self, other: "Value") -> "Term":
        return self.apply("Div", other)

    def __gt__(self, other: "Value") -> "Term":
        return self.apply("Greater", other)

    def __lt__(self, other: "Value") -> "Term":
        return self.apply("Less", other)

    def __neg__(self) -> "Term":
        return self.apply("Neg")

    def __rsub__(self, number: Number) -> "Term":
        return self._after("Sub", number)

    def __rtruediv__(self, number: Number) -> "Term":
        return self._after("Div", number)

    __radd__ = __add__
    __rmul__ = __mul__


Value = Term | Number


def _bare(value: Value) -> Tensor | Number:
    return value.tensor if isinstance(value, Term) else value


def lowest(dtype: DType) -> float:
    """The least finite float32 or float64."""
    return -3.4028234663852886e38 if dtype.size == 4 else -sys.float_info.max


def term(call: Call, x: Tensor, integers: bool = False) -> Term:
    """A formula is worked out in float32 at least, unless it is as right for `integers`, and rounded once."""
    if x.dtype.kind in "bc":
        raise UnsupportedOpError(f"is not defined on {x.dtype}")
    return Term(call.b, call.b.cast(x, FLOAT32) if x.dtype.is_integer and not integers else call.b.widen(x))


def scalar(call: Call, name: str, position: int, default: float | None = None) -> Value:
    """A parameter that may also be known only when the kernel runs."""
    if position < len(call.op.inputs):
        return term(call, call.tensor(position), integers=True)
    return call.number(name, default=default)


Formula = Callable[..., Term | tuple[Term, ...]]


def formula(
    *names: str, integers: bool = False, parameters: int = 0, reads: str = "", ignores: str = "", signature: str = ""
) -> Callable[[Formula], Formula]:
    """Registers `function(call, *operands)`. Up to `parameters` more operands may follow, which it reads itself."""

    def register(function: Formula) -> Formula:
        count = function.__code__.co_argcount - 1

        @rule(*names, reads=reads, ignores=ignores, signature=signature)
        def expand(call: Call) -> list[Tensor]:
            has_parameters = count < len(call.op.inputs) <= count + parameters
            tensors = [call.tensor(position) for position in range(count)] if has_parameters else operands(call, count)
            results = function(call, *(term(call, x, integers) for x in tensors))
            return [result.tensor for result in (results if isinstance(results, tuple) else [results])]

        return function

    return register
