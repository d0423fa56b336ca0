"""Ops that combine the elements along some axes."""

import math

from kbuild.description.builder import Builder, normal_axis, with_extent
from kbuild.description.dtypes import BOOL, INT32, INT64, promote
from kbuild.description.errors import InvalidOpError
from kbuild.description.graph import REDUCTIONS, Tensor
from kbuild.description.rules.call import Call, rule


def _axes(call: Call, x: Tensor) -> list[int]:
    return call.integers("axis", 1, []) or list(range(len(x.shape)))


def mean(b: Builder, x: Tensor, axes: list[int]) -> Tensor:
    count = math.prod(x.shape[axis] for axis in {normal_axis(axis, len(x.shape)) for axis in axes})
    return b.apply("Div", b.reduce("ReduceSum", x, axes), count)


@rule(*REDUCTIONS)
def _reduce(call: Call) -> Tensor:
    x = call.tensor(0)
    if call.flag("enable_atomic_add"):
        call.translation.atomic_sums.add(call.op.outputs[0].name)
    if call.flag("skip_mode", 3) and math.prod(call.shape) == x.size:
        return x
    return call.b.reduce(call.op.name, call.b.cast(x, promote([x.dtype, call.dtype])), _axes(call, x))


@rule("ReduceMean")
def _mean(call: Call) -> Tensor:
    x = call.tensor(0)
    return mean(call.b, call.b.cast(x, promote([x.dtype, call.dtype])), _axes(call, x))


@rule("ReduceAll", "ReduceAny", "ElemAll", "ElemAny")
def _all_or_any(call: Call) -> Tensor:
    x = call.b.cast(call.tensor(0), BOOL)
    return call.b.reduce("ReduceMin" if call.op.name.endswith("All") else "ReduceMax", x, _axes(call, x))


def _position_of_extreme(call: Call, axis: int) -> tuple[Tensor, Tensor]:
    """The first position of the greatest or least element, where NaN wins, and that element."""
    b, x = call.b, call.b.widen(call.tensor(0))
    axis = normal_axis(axis, len(x.shape))
    if not x.shape[axis]:
        raise InvalidOpError("an empty axis has no extreme")
    extreme = b.reduce("ReduceMax" if "max" in call.op.name.lower() else "ReduceMin", x, [axis])
    found = b.apply("Equal", x, extreme)
    if x.dtype.kind == "f":
        found = b.apply("Or", found, b.apply("IsNan", x))
    positions = b.iota(x.shape, axis, INT32 if x.shape[axis] < 2**31 else INT64)
    first = b.reduce("ReduceMin", b.select(found, positions, x.shape[axis]), [axis])
    return b.reshape(first, with_extent(x.shape, axis)), extreme


@rule("Argmax", "Argmin", "ArgMax", "ArgMin")
def _arg_extreme(call: Call) -> Tensor:
    return _position_of_extreme(call, call.integer("axis", 1, -1))[0]


@rule("ArgMaxWithValue", "ArgMinWithValue")
def _arg_extreme_with_value(call: Call) -> tuple[Tensor, Tensor]:
    return _position_of_extreme(call, call.integer("axis", 1, 0))


@rule("CumSum", "CumProd")
def _scan(call: Call) -> Tensor:
    axis, exclusive, reverse = call.integer("axis", 1, 0), call.flag("exclusive", 2), call.flag("reverse", 3)
    return call.b.scan(call.op.name, call.tensor(0), axis, exclusive, reverse)
