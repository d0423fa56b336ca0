"""Works out the extents that MindIR leaves unknown, in terms of the model's inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from kbuild.description.builder import normal_axis, with_extent
from kbuild.description.errors import UnsupportedOpError
from kbuild.description.graph import UNKNOWN, Shape
from kbuild.description.sizes import as_extent, divides, is_known
from kbuild.model.describing import inlined
from kbuild.model.mindir import UNKNOWN_RANK
from kbuild.model.operands import SIGNATURES
from kbuild.model.values import Literal, Op, Tensor, Value


def numbers_in(value: Value) -> list[Any]:
    """Of an operand that is a constant, or is made of sizes."""
    found = value.value if isinstance(value, Literal) else inlined(value) if isinstance(value, Tensor) else None
    if found is None:
        raise UnsupportedOpError("takes a size from a tensor's values")
    return list(found) if isinstance(found, tuple | list) else [found]


def _shape(op: Op, position: int = 0) -> Shape:
    x = op.operands[position]
    return x.type.shape if isinstance(x, Tensor) else ()


def _reshaped(op: Op) -> Shape:
    wanted, size = list(map(as_extent, numbers_in(op.operands[1]))), math.prod(_shape(op))
    if UNKNOWN in wanted and not divides(-math.prod(wanted), size):
        raise UnsupportedOpError(f"cannot cut every {list(_shape(op))} into {wanted}")
    return tuple(size // -math.prod(wanted) if n == UNKNOWN else n for n in wanted)


def _expanded(op: Op) -> Shape:
    shape = _shape(op)
    axis = normal_axis(numbers_in(op.operands[1])[0], len(shape) + 1)
    return (*shape[:axis], 1, *shape[axis:])


def _squeezed(op: Op) -> Shape:
    shape = _shape(op)
    axes = [normal_axis(axis, len(shape)) for axis in numbers_in(op.operands[1])]
    if not axes and not is_known(*shape):
        raise UnsupportedOpError("names no axis, so the rank of its result depends on the call")
    return tuple(n for axis, n in enumerate(shape) if axis not in axes and (axes or n != 1))


def _flattened(op: Op) -> Shape:
    shape = _shape(op)
    first, last = (normal_axis(numbers_in(x)[0], len(shape)) for x in op.operands[1:3]) if op.operands[1:] else (1, -1)
    stop = last % len(shape) + 1
    return (*shape[:first], math.prod(shape[first:stop]), *shape[stop:])


def _broadcast(op: Op) -> Shape:
    wanted = numbers_in(op.operands[1])
    own = (1,) * (len(wanted) - len(_shape(op))) + _shape(op)
    return tuple(extent if n == UNKNOWN else n for n, extent in zip(wanted, own))


def _multiplied(op: Op) -> Shape:
    left, right = _shape(op), _shape(op, 1)
    rank = max(len(left), len(right)) - 2
    batches = (((1,) * rank + x[:-2])[len(x[:-2]) :] for x in (left, right))
    return (*(b if a == 1 else a for a, b in zip(*batches)), *left[-2:-1], *right[1:][-1:])


def _counted(op: Op) -> Shape:
    start, stop, step = (numbers_in(x)[0] for x in op.operands[:3])
    if step != 1 or any(isinstance(x, float) for x in (start, stop)):
        raise UnsupportedOpError("counts to an unknown size in other steps than 1")
    return (stop - start,)


def _summed(op: Op) -> Shape:
    shape, (keeps_axes, skips) = _shape(op), (numbers_in(x)[0] for x in op.operands[2:4])
    axes = [normal_axis(axis, len(shape)) for axis in numbers_in(op.operands[1])] or range(0 if skips else len(shape))
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape) if keeps_axes or axis not in axes)


def _listed(position: int) -> Callable[[Op], Shape]:
    return lambda op: tuple(numbers_in(op.operands[position]))


def _pooled(op: Op) -> Shape:
    """A side of -1 stays as it is."""
    shape, sides = _shape(op), op.attributes["output_size"]
    return (*shape[:-2], *(own if n == UNKNOWN else n for n, own in zip(sides, shape[-2:])))


def _resized(op: Op) -> Shape:
    return (*_shape(op)[:2], *numbers_in(op.operands[1]))


# For the ops whose rules go by their declared result.
_OF_RESULT: dict[str, Callable[[Op], Shape]] = {
    "AdaptiveAvgPool2D": _pooled,
    "BatchMatMulExt": _multiplied,
    "BroadcastTo": _broadcast,
    "Conv2DTranspose": _listed(2),
    "Dense": lambda op: (*_shape(op)[:-1], *_shape(op, 1)[:-1]),
    "ExpandDims": _expanded,
    "Flatten": _flattened,
    "FlattenExt": _flattened,
    "GatherDGradV2": _shape,
    "MatMulExt": _multiplied,
    "Range": _counted,
    "ReduceSum": _summed,
    "Reshape": _reshaped,
    "ResizeBilinearV2": _resized,
    "ResizeNearestNeighbor": _resized,
    "ResizeNearestNeighborV2": _resized,
    "ScatterNd": _listed(2),
    "Squeeze": _squeezed,
    "StridedSliceGrad": _listed(1),
    "UnsortedSegmentSum": lambda op: (*numbers_in(op.operands[2]), *_shape(op)[len(_shape(op, 1)) :]),
    **dict.fromkeys(("FillV2", "Ones", "Zeros"), _listed(0)),
}
_SIMPLE = (["."], [".", "."], [".", "#"], [".", "="])  # as signatures; such an op's result has its operands' rank
_KEEPING_RANK = """
    AddExt AddN AddScalar Addcmul AvgPool BatchMatMul BiasAdd Cast Chunk ClampScalar Concat CumSum DivMod GatherD
    LayerNorm MaskedFill MaskedFillScalar MatMul PadV3 Select Slice Split SplitWithSize SubExt SubScalar Triu
    ZerosLikeExt
"""
_REDUCTIONS = "ArgMaxWithValue ArgMinWithValue MeanExt ReduceAll ReduceAny ReduceMax ReduceMean ReduceMin SumExt"
_KEEPING_AXES = ("Chunk", "GroupNorm", "LSTM", "Split", "SplitWithSize")


def _ranks(op: Op, results: int) -> list[int]:
    """For an op whose results' ranks MindSpore has lost, as it does after a padded `nn.MaxPool2d`."""
    ranks = [len(x.type.shape) for x in op.uses() if isinstance(x, Tensor)]
    if op.name in _REDUCTIONS.split():
        axes = op.operands[1].value if isinstance(op.operands[1], Literal) else numbers_in(op.operands[1])
        dropped = 1 if type(axes) is int else len(axes or ()) or ranks[0]
        return [ranks[0] - dropped * (not numbers_in(op.operands[2])[0])] * results
    if op.name == "StridedSlice":
        added, dropped = (numbers_in(x)[0].bit_count() for x in op.operands[7:9])
        return [ranks[0] + added - dropped]
    if op.name == "Gather":
        return [ranks[0] + len(_shape(op, 1)) - 1 - numbers_in(op.operands[3])[0]]
    if op.name == "Tile":
        return [max(ranks[0], len(numbers_in(op.operands[1])))]
    if op.name in ("Argmax", "Stack", "Unstack"):
        return [ranks[0] + (1 if op.name == "Stack" else -1)] * results
    if op.name in ("BatchNorm", "GroupNorm"):
        return [ranks[0], *[1 + (op.name == "GroupNorm")] * (results - 1)]
    if op.name in _KEEPING_RANK.split() or (SIGNATURES.get(op.name, ["."]) in _SIMPLE and op.name != "GatherNd"):
        return [max(ranks)] * results
    raise UnsupportedOpError("has a result of unknown rank")


def told_by_operands(op: Op, declared: Sequence[Shape]) -> list[Shape]:
    """The shapes of its results, with UNKNOWN left where its rule will tell. Raises `UnsupportedOpError`."""
    if op.name in _OF_RESULT and (UNKNOWN in declared[0] or declared[0] == UNKNOWN_RANK):
        return [_OF_RESULT[op.name](op)]
    if UNKNOWN_RANK in declared:
        ranks = _ranks(op, len(declared))
        declared = [(UNKNOWN,) * rank if x == UNKNOWN_RANK else x for x, rank in zip(declared, ranks)]
    if op.name not in _KEEPING_AXES:
        return list(declared)
    shape = _shape(op)
    if op.name == "GroupNorm":
        return [shape, *[(shape[0], *numbers_in(op.operands[1]))] * 2]
    if op.name == "Chunk":
        parts, axis = (numbers_in(x)[0] for x in op.operands[1:3])
        shape = with_extent(shape, axis := normal_axis(axis, len(shape)), shape[axis] // parts)
    if op.name == "Split":
        axis, parts = (numbers_in(x)[0] for x in op.operands[1:3])
        shape = with_extent(shape, axis := normal_axis(axis, len(shape)), shape[axis] // parts)
    if op.name == "SplitWithSize":
        axis = normal_axis(numbers_in(op.operands[2])[0], len(shape))
        return [with_extent(shape, axis, n) for n in numbers_in(op.operands[1])]
    return [tuple(own if n == UNKNOWN else n for n, own in zip(x, (*shape, *(1,) * len(x)))) for x in declared]
