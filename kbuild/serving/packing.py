"""Stores each product's weights in the order in which the product reads them: as panels of a few columns.

The description undoes that with a transpose and a reshape, which the compiler reads through and never runs.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kbuild.description.dtypes import FLOAT32
from kbuild.model.values import Constant, Op
from kbuild.reference.arrays import Array
from kbuild.serving.folding import array_of, constant, made_up

_LEAST_PADDED_PANELS = 8  # a narrower matrix would grow by too much


def packed(ops: Sequence[Op], width: int) -> Iterator[Op]:
    """`width` is that of a panel."""
    stored: dict[Any, Constant] = {}  # since a layer may be called more than once
    for op in ops:
        weights = op.spelling.operands[1] if len(op.spelling.operands) > 1 else None
        if not isinstance(weights, Constant) or weights.type.dtype != FLOAT32 or not weights.raw:
            yield op
        elif op.spelling.name == "Conv2D":
            yield from _convolution(op, weights, width, stored)
        elif op.spelling.name in ("MatMul", "BatchMatMul", "MatMulExt", "Dense") and len(weights.type.shape) == 2:
            yield from _product(op, weights, width, stored)
        else:
            yield op


def _panels(matrix: Array, width: int) -> Array:
    """Of [depth, columns]. Columns that do not fill whole panels stay as one."""
    depth, columns = matrix.shape
    return matrix[None] if columns % width else matrix.reshape(depth, -1, width).transpose(1, 0, 2)


def _undone(op: Op, panels: Constant, shape: tuple[int, ...], perm: Sequence[int]) -> list[Op]:
    """The ops that make [depth, columns] of the panels, give it that shape, and then turn it."""
    count, depth, width = panels.type.shape
    matrix = made_up(op, "Transpose", [panels], panels.type._replace(shape=(depth, count, width)), perm=[1, 0, 2])
    shaped = made_up(op, "Reshape", [matrix.result], panels.type._replace(shape=shape))
    turned = panels.type._replace(shape=tuple(shape[axis] for axis in perm))
    return [matrix, shaped, made_up(op, "Transpose", [shaped.result], turned, perm=list(perm))]


def _convolution(op: Op, weights: Constant, width: int, stored: dict[Any, Constant]) -> Iterator[Op]:
    attributes, array = op.spelling.attributes, array_of(weights).transpose(2, 3, 1, 0)
    if attributes.get("format", "NCHW") in ("NCHW", 0):
        if weights not in stored:
            is_dense = attributes.get("group", 1) == 1
            matrix = array.reshape(-1, array.shape[-1])
            stored[weights] = constant(_panels(matrix, width) if is_dense else matrix[None], weights.type.parameter)
        yield from (undone := _undone(op, stored[weights], array.shape, (3, 2, 0, 1)))
        op.spelling.operands[1], attributes["has_packed_weights"] = undone[-1].result, True
    yield op


def _product(op: Op, weights: Constant, width: int, stored: dict[Any, Constant]) -> Iterator[Op]:
    operands, (result,) = op.spelling.operands, op.spelling.results
    is_turned = op.spelling.name == "Dense" or (len(operands) == 4 and bool(operands[3]["value"]))
    matrix = array_of(weights).T if is_turned else array_of(weights)
    depth, columns = matrix.shape
    has_bias = op.spelling.name == "Dense" and len(operands) == 3
    padding = -columns % width if columns > _LEAST_PADDED_PANELS * width and not has_bias else 0
    if (weights, is_turned, padding) not in stored:
        panels = _panels(np.pad(matrix, ((0, 0), (0, padding))) if padding else matrix, width)
        stored[weights, is_turned, padding] = constant(panels, weights.type.parameter)
    perm = (1, 0) if is_turned else (0, 1)
    yield from (undone := _undone(op, stored[weights, is_turned, padding], (depth, columns + padding), perm))
    operands[1] = undone[-1].result
    if not padding:
        yield op
        return
    wide = made_up(
        op, op.spelling.name, operands, result.type._replace(shape=(*result.type.shape[:-1], columns + padding))
    )
    wide.spelling.attributes.update(op.spelling.attributes)
    rank = len(result.type.shape)
    yield wide
    yield made_up(op, "Slice", [wide.result], result, begin=[0] * rank, size=[*[-1] * (rank - 1), columns])
