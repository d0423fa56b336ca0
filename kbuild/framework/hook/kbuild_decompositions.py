"""Ops that MindSpore's pass cannot hand over, written with ops that it can.

They stand in only while a graph is compiled, so eager calls and exported models keep the real ops. MindSpore reads the
inner functions' source, and works out their conditions on shapes and types as it compiles.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

ms: Any = importlib.import_module("mindspore")
ops = ms.ops
_PARSERS = ("mindspore._extends.parse", "mindspore.graph._parse")
_UNCHANGED = "real_op"  # the name under which a decomposition calls the op that it stands for
_NO_TENSORS: tuple[Any, ...] = ()

Function = Callable[..., Any]


def _is_plain(x: Any) -> Any:
    """Whether it is a float32 tensor of known size, with elements."""
    return (
        isinstance(x, ms.Tensor)
        and x.dtype == ms.float32
        and not ops.is_sequence_value_unknown(x.shape)
        and 0 not in x.shape
    )


def _with(values: Any, axis: int, value: Any) -> Any:
    return values[:axis] + (value,) + values[axis + 1 :]  # noqa: RUF005 - graph mode folds this form


# MindSpore compiles a primitive several times as fast as an operator or a method, and a network has many batch norms.
_add, _subtract, _multiply, _divide, _root = ops.Add(), ops.Sub(), ops.Mul(), ops.RealDiv(), ops.Sqrt()
_transpose, _reshape, _mean, _sum, _store = (
    ops.Transpose(),
    ops.Reshape(),
    ops.ReduceMean(),
    ops.ReduceSum(),
    ops.Assign(),
)


@ops.constexpr  # type: ignore[untyped-decorator]
def _scalar(number: float) -> Any:
    return ms.Tensor(number, ms.float32)


class _TrainingNorm(ms.nn.Cell):  # type: ignore[misc]
    """Gives the result, the mean and the variance. Inside, the channels are last, as they are in convolutions."""

    def __init__(self, rank: int, count: int, epsilon: float) -> None:
        super().__init__()
        self.axes = tuple(range(rank - 1))
        self.inward, self.outward = (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))
        self.epsilon, self.share = _scalar(epsilon), _scalar(1 / count)

    def statistics(self, x: Any) -> Any:
        turned = _transpose(x, self.inward)
        mean = _mean(turned, self.axes)
        centred = _subtract(turned, mean)
        variance = _mean(_multiply(centred, centred), self.axes)
        return centred, mean, variance, _root(_add(variance, self.epsilon))

    def construct(self, x: Any, gamma: Any, beta: Any) -> Any:
        centred, mean, variance, deviation = self.statistics(x)
        return _transpose(_add(_multiply(centred, _divide(gamma, deviation)), beta), self.outward), mean, variance

    def bprop(self, x: Any, gamma: Any, beta: Any, results: Any, slopes: Any) -> Any:
        """From `x` and not from `results`, so that a gradient of this gradient is right."""
        statistics = self.statistics(x)  # a name that is never read would become a `Depend`, which ends a cluster
        centred, deviation = statistics[0], statistics[3]
        dy = _transpose(slopes[0], self.inward)
        dbeta, dgamma = _sum(dy, self.axes), _divide(_sum(_multiply(dy, centred), self.axes), deviation)
        along = _multiply(centred, _divide(_multiply(dgamma, self.share), deviation))
        dx = _multiply(_subtract(_subtract(dy, _multiply(dbeta, self.share)), along), _divide(gamma, deviation))
        return _transpose(dx, self.outward), dgamma, dbeta


@ops.constexpr  # type: ignore[untyped-decorator]
def _pixels(shape: Any, dtype: Any, channels: Any, weight_type: Any) -> int:
    """The elements of each channel, or 0 if the batch norm is to stay the real op."""
    is_plain = dtype == weight_type == ms.float32 and len(shape) in (2, 4) and shape[1:2] == channels
    return math.prod(shape) // shape[1] if is_plain and min(shape) > 0 else 0


def _batch_norm(real_op: Any) -> Function:
    """Of `nn.BatchNorm1d`, `2d` and `3d`, which read only the first output."""
    is_training, epsilon, momentum = real_op.is_training, real_op.epsilon, real_op.momentum
    one, small, kept, taken = map(_scalar, (1, epsilon, 1 - momentum, momentum))

    def batch_norm(x: Any, gamma: Any, beta: Any, moving_mean: Any, moving_variance: Any) -> Any:
        if ops.is_sequence_value_unknown(x.shape):
            return real_op(x, gamma, beta, moving_mean, moving_variance)
        count = _pixels(x.shape, x.dtype, gamma.shape, gamma.dtype)
        if count < 2:
            return real_op(x, gamma, beta, moving_mean, moving_variance)
        if is_training:
            # A parameter that `bprop` had to load would end a cluster, so it gets a product instead.
            y, mean, variance = _TrainingNorm(x.ndim, count, epsilon)(x, _multiply(gamma, one), beta)
            unbiased = _multiply(variance, _scalar(momentum * count / (count - 1)))
            new_mean = ops.stop_gradient(_add(_multiply(moving_mean, kept), _multiply(mean, taken)))
            new_variance = ops.stop_gradient(_add(_multiply(moving_variance, kept), unbiased))
            _store(moving_mean, new_mean)
            _store(moving_variance, new_variance)
            return (y,)
        shape = (-1, 1, 1) if x.ndim == 4 else (-1,)
        scale = _reshape(_divide(gamma, _root(_add(moving_variance, small))), shape)
        return (_add(_multiply(_subtract(x, _reshape(moving_mean, shape)), scale), _reshape(beta, shape)),)

    return batch_norm


_mean_in_place, _repeat = ops.ReduceMean(keep_dims=True), ops.Tile()


def _group_mean(x: Any, groups: int) -> Any:
    """For each channel. The mean over pixels comes first, so that the channels can stay last."""
    by_channel = _mean_in_place(x, (2, 3))
    by_group = _mean_in_place(_reshape(by_channel, (x.shape[0], groups, -1)), 2)
    return _reshape(_repeat(by_group, (1, 1, x.shape[1] // groups)), by_channel.shape)


def _group_norm(real_op: Any) -> Function:
    def group_norm(input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
        x, is_constant = input, ops.isconstant(num_groups) and ops.isconstant(eps) and isinstance(eps, float)
        if not (is_constant and _is_plain(x) and _is_plain(weight) and _is_plain(bias) and x.ndim == 4):
            return real_op(x, num_groups, weight, bias, eps)
        if not (weight.shape == bias.shape == x.shape[1:2] and num_groups > 0 and x.shape[1] % num_groups == 0):
            return real_op(x, num_groups, weight, bias, eps)
        centred = _subtract(x, _group_mean(x, num_groups))
        deviation = _root(_add(_group_mean(_multiply(centred, centred), num_groups), _scalar(eps)))
        return _add(_multiply(centred, _divide(_reshape(weight, (-1, 1, 1)), deviation)), _reshape(bias, (-1, 1, 1)))

    return group_norm


class _Split(ms.nn.Cell):  # type: ignore[misc]
    """`Split` and `Unstack`. `SliceGrad` cannot be fused, so this has a gradient of its own."""

    def __init__(self, real_op: Any) -> None:
        super().__init__()
        self.real_op, self.axis, self.drops_axis = real_op, real_op.axis, isinstance(real_op, ops.Unstack)
        self.output_num = 1 if self.drops_axis else real_op.output_num

    def construct(self, x: Any) -> Any:
        if not (_is_plain(x) and -x.ndim <= self.axis < x.ndim and x.shape[self.axis] % self.output_num == 0):
            return self.real_op(x)
        return _Slices(self.axis % x.ndim, x.shape[self.axis] if self.drops_axis else self.output_num, self.drops_axis)(
            x
        )


class _Slices(ms.nn.Cell):  # type: ignore[misc]
    def __init__(self, axis: int, count: int, drops_axis: bool) -> None:
        super().__init__()
        self.axis, self.count, self.drops_axis = axis, count, drops_axis

    def construct(self, x: Any) -> Any:
        axis, length, starts, pieces = self.axis, x.shape[self.axis] // self.count, (0,) * x.ndim, _NO_TENSORS
        for number in range(self.count):
            piece = ops.slice(x, _with(starts, axis, number * length), _with(x.shape, axis, length))
            pieces += (piece.squeeze(axis) if self.drops_axis else piece,)
        return pieces

    def bprop(self, x: Any, pieces: Any, slopes: Any) -> Any:
        return (ops.stack(slopes, self.axis).reshape(x.shape),)


def _can_join(tensors: Any, axis: Any) -> Any:
    if not (isinstance(tensors, (tuple, list)) and ops.isconstant(axis) and isinstance(axis, int)):
        return False
    if not (ops.isconstant(len(tensors)) and len(tensors) > 1):
        return False
    for x in tensors:
        if not (_is_plain(x) and x.ndim == tensors[0].ndim and -x.ndim <= axis < x.ndim):
            return False
        if _with(x.shape, axis % x.ndim, 1) != _with(tensors[0].shape, axis % x.ndim, 1):
            return False
    return True


def _joined(tensors: Any, axis: int) -> Any:
    """A sum of tensors that are padded with zeros, which kbuild's compiler turns back into a copy."""
    rank, length, start, padded = tensors[0].ndim, 0, 0, _NO_TENSORS
    for x in tensors:
        length += x.shape[axis]
    for x in tensors:
        padded += (ops.Pad(_with(((0, 0),) * rank, axis, (start, length - start - x.shape[axis])))(x),)
        start += x.shape[axis]
    return ops.addn(padded)


def _concat(real_op: Any) -> Function:
    axis = real_op.axis

    def concat(tensors: Any) -> Any:
        return _joined(tensors, axis % tensors[0].ndim) if _can_join(tensors, axis) else real_op(tensors)

    return concat


def _cat(real_op: Any) -> Function:
    def cat(tensors: Any, axis: Any = 0) -> Any:
        return _joined(tensors, axis % tensors[0].ndim) if _can_join(tensors, axis) else real_op(tensors, axis)

    return cat


def _pad(real_op: Any) -> Any:
    """The pass does not send a list of pairs, so the op gets a plain list too."""
    return real_op.add_prim_attr("head", tuple(before for before, _ in real_op.paddings))


def _assign(real_op: Any) -> Function:
    """Gives the variable, as the op does. The pass may shrink the op's own result to one element though it is read."""
    update = {ops.AssignAdd: ops.add, ops.AssignSub: ops.sub}.get(type(real_op))

    def assign(variable: Any, value: Any) -> Any:
        if update is not None and _is_plain(variable) and _is_plain(value) and variable.shape == value.shape:
            ops.assign(variable, update(variable, value))
        else:
            real_op(variable, value)
        return variable

    return assign


_BY_CLASS = {ops.Pad: _pad, ops.Split: _Split, ops.Unstack: _Split, ops.Concat: _concat}
_BY_CLASS |= dict.fromkeys((ops.Assign, ops.AssignAdd, ops.AssignSub), _assign)
_BY_IDENTITY = {id(ops.cat): _cat, id(ops.group_norm): _group_norm}
_made: dict[int, tuple[object, Function]] = {}  # MindSpore knows a function by its id, so each must stay alive


def _stand_in(found: Any, symbol: str = "") -> Any:
    if symbol == _UNCHANGED or found is _store:
        return found
    if type(found) is ops.BatchNorm and symbol in ("bn_train", "bn_infer"):
        make: Callable[[Any], Function] | None = _batch_norm
    else:
        make = _BY_IDENTITY.get(id(found)) or _BY_CLASS.get(type(found))
    if make is None:
        return found
    if id(found) not in _made:
        _made[id(found)] = found, make(found)
    return _made[id(found)][1]


@contextlib.contextmanager
def in_place_of_primitives() -> Iterator[None]:
    """MindSpore's compiler gets each object that a graph names or makes from one of two Python functions."""
    is_sharded = ms.get_auto_parallel_context("parallel_mode") in ("semi_auto_parallel", "auto_parallel")
    modules: list[Any] = [sys.modules[name] for name in _PARSERS if name in sys.modules and not is_sharded]
    saved = [(module, module.resolve_symbol, module.create_instance) for module in modules]
    for module, resolve, create in saved:
        module.resolve_symbol = functools.partial(_resolved, resolve)
        module.create_instance = functools.partial(_created, create)
    try:
        yield
    finally:
        for module, resolve, create in saved:
            module.resolve_symbol, module.create_instance = resolve, create


def _resolved(resolve: Function, namespace: Any, symbol: str) -> Any:
    return _stand_in(resolve(namespace, symbol), symbol)


def _created(create: Function, *arguments: Any) -> Any:
    return _stand_in(create(*arguments))
