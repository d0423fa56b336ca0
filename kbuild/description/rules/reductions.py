"""Ops that combine the elements along some axes."""

import functools
import math

from kbuild.description.builder import Builder, normal_axis, with_extent
from kbuild.description.dtypes import BOOL, INT32, INT64, promote
from kbuild.description.errors import InvalidOpError
from kbuild.description.graph import REDUCTIONS, UNKNOWN, Tensor, as_written
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.formula import Term
from kbuild.description.sizes import hint, surely_at_least


def _axes(call: Call, x: Tensor) -> list[int]:
    return call.integers("axis", 1, []) or list(range(len(x.shape)))


def _compares_floats(name: str, x: Tensor) -> bool:
    return x.dtype.kind == "f" and name in ("ReduceMax", "ReduceMin")


def _without_nan(b: Builder, name: str, x: Tensor) -> Tensor:
    return b.apply("Maximum", x, -math.inf) if name == "ReduceMax" else b.apply("Minimum", x, math.inf)


def _nan_only_first(b: Builder, name: str, x: Tensor, axes: list[int]) -> Tensor:
    """MindSpore starts from the first element and takes any that beats it, so only there does a NaN win."""
    if not _compares_floats(name, x):
        return x
    x = b.widen(x)
    without_nan = _without_nan(b, name, x)
    positions = [_positions(b, x, normal_axis(axis, len(x.shape))) for axis in axes]
    return b.select(b.apply("Equal", functools.reduce(functools.partial(b.apply, "Or"), positions), 0), x, without_nan)


def _positions(b: Builder, x: Tensor, axis: int) -> Tensor:
    return b.iota(x.shape, axis, INT32 if surely_at_least(INT32.greatest, x.shape[axis]) else INT64)


@rule(*REDUCTIONS, reads="axis skip_mode enable_atomic_add", ignores="keep_dims")
def _reduce(call: Call) -> Tensor:
    x = call.tensor(0)
    if call.flag("enable_atomic_add"):
        call.translation.atomic_sums.add(call.op.outputs[0].name)
    written = call.op.inputs[0].shape
    as_large = written == call.declared_shape if UNKNOWN in written else math.prod(call.declared_shape) == x.size
    if call.flag("skip_mode", 3) and as_large:
        return x
    b, name, axes = call.b, call.op.name, _axes(call, x)
    x = b.cast(x, promote([x.dtype, call.dtype]))
    if call.is_for_gpu:  # where any NaN wins
        return _reduced(call, name, x, axes)
    reduced = {normal_axis(axis, len(x.shape)) for axis in axes}
    has_first = all(surely_at_least(x.shape[axis], 1) for axis in reduced)
    if not _compares_floats(name, x):
        return _reduced(call, name, x, axes)
    x = b.widen(x)
    if not has_first or hint(x.size) < 256:
        extreme = b.reduce(name, _nan_only_first(b, name, x, axes), axes)
    else:  # the same, with the first elements looked at apart, which keeps the long loop short
        first = b.slice(x, [range(1) if axis in reduced else None for axis in range(len(x.shape))])
        extreme = b.select(b.apply("IsNan", first), first, b.reduce(name, _without_nan(b, name, x), axes))
    if call.op.outputs[0].name in call.translation.signed_zeros:
        extreme = _with_first_zero(b, extreme, x, sorted(reduced))
    return _in_declared_rank(call, extreme, axes)


def _with_first_zero(b: Builder, extreme: Tensor, x: Tensor, axes: list[int]) -> Tensor:
    """Of 0.0 and -0.0, which are equal, MindSpore keeps the one that comes first."""
    dtype = INT32 if surely_at_least(INT32.greatest // 2, math.prod(x.shape[axis] for axis in axes)) else INT64
    position = b.iota(x.shape, axes[0], dtype)
    for axis in axes[1:]:
        position = b.apply("Add", b.apply("Mul", position, x.shape[axis]), b.iota(x.shape, axis, dtype))
    even = b.apply("Add", position, position)
    rank = b.select(
        b.apply("IsMinusZero", x), even, b.select(b.apply("Equal", x, 0), b.apply("Or", even, 1), dtype.greatest)
    )
    is_minus = b.apply("Equal", b.apply("And", b.reduce("ReduceMin", rank, axes), 1), 0)
    return b.select(b.apply("Equal", extreme, 0), b.select(is_minus, b.constant([-0.0], x.dtype), 0), extreme)


def _reduced(call: Call, name: str, x: Tensor, axes: list[int]) -> Tensor:
    return _in_declared_rank(call, call.b.reduce(name, x, axes), axes)


def _in_declared_rank(call: Call, result: Tensor, axes: list[int]) -> Tensor:
    """Beside unknown extents, the declared shape does not tell which axes of 1 are dropped."""
    rank = len(result.shape)
    if UNKNOWN not in (*as_written(result.shape), *call.declared_shape) or len(call.declared_shape) == rank:
        return result
    dropped = {axis % rank for axis in axes}
    return call.b.reshape(result, tuple(n for axis, n in enumerate(result.shape) if axis not in dropped))


@rule("SumExt", reads="axis", ignores="keep_dims keepdim dtype")
def _sum(call: Call) -> Tensor:
    x = call.b.cast(call.tensor(0), call.dtype)
    return _reduced(call, "ReduceSum", x, _axes(call, x))


@rule("ReduceMean", "MeanExt", reads="axis", ignores="keep_dims keepdim dtype")
def _mean(call: Call) -> Tensor:
    x = call.tensor(0)
    if x.dtype == BOOL:
        raise InvalidOpError("booleans have no mean")
    mean = Term(call.b, call.b.cast(x, promote([x.dtype, call.dtype]))).mean(axes := _axes(call, x))
    return _in_declared_rank(call, mean.tensor, axes)


@rule("ReduceAll", "ReduceAny", "ElemAll", "ElemAny", reads="axis", ignores="keep_dims dst_type")
def _all_or_any(call: Call) -> Tensor:
    x = call.b.cast(call.tensor(0), BOOL)
    if call.op.name == "ElemAny":
        call.translation.sticky_flags.add(call.op.outputs[0].name)
    return _reduced(call, "ReduceMin" if call.op.name.endswith("All") else "ReduceMax", x, _axes(call, x))


def _position_of_extreme(call: Call, axis: int) -> tuple[Tensor, Tensor]:
    """The first position of the greatest or least element, and that element."""
    b, x = call.b, call.b.widen(call.tensor(0))
    axis = normal_axis(axis, len(x.shape))
    if not x.shape[axis]:
        raise InvalidOpError("an empty axis has no extreme")
    name = "ReduceMax" if "max" in call.op.name.lower() else "ReduceMin"
    x = _nan_only_first(b, name, x, [axis])
    extreme = b.reduce(name, x, [axis])
    found = b.apply("Equal", x, extreme)
    if x.dtype.kind == "f":
        found = b.apply("Or", found, b.apply("IsNan", x))
    first = b.reduce("ReduceMin", b.select(found, _positions(b, x, axis), x.shape[axis] - 1), [axis])
    return b.reshape(first, with_extent(x.shape, axis)), extreme


@rule("Argmax", "Argmin", "ArgMax", "ArgMin", reads="axis", ignores="output_type")
def _arg_extreme(call: Call) -> Tensor:
    return _position_of_extreme(call, call.integer("axis", 1, -1))[0]


@rule("ArgMaxWithValue", "ArgMinWithValue", reads="axis", ignores="keep_dims")
def _arg_extreme_with_value(call: Call) -> tuple[Tensor, Tensor]:
    b, x = call.b, call.b.widen(call.tensor(0))
    position, extreme = _position_of_extreme(call, axis := call.integer("axis", 1, 0))
    if x.dtype.kind == "f" and not call.is_for_gpu:
        extreme = _with_first_zero(b, extreme, x, [normal_axis(axis, len(x.shape))])
    return position, extreme


@rule("CumSum", "CumProd", reads="axis exclusive reverse")
def _scan(call: Call) -> Tensor:
    axis, exclusive, reverse = call.integer("axis", 1, 0), call.flag("exclusive", 2), call.flag("reverse", 3)
    return call.b.scan(call.op.name, call.tensor(0), axis, exclusive, reverse)
