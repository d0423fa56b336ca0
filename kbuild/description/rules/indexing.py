"""Ops that pick or add elements by indices. An index out of range makes the call fail, as it does unfused."""

import math

from kbuild.description.builder import Builder, as_indices, normal_axis, with_extent
from kbuild.description.dtypes import INT64
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import UNKNOWN, Check, Shape, Tensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.state import assign, stands_for_operand
from kbuild.description.sizes import UnknownSizeError, hint, is_known, smaller, surely_at_least

_MOST_COMPARISONS = 1 << 16


def require_indices(call: Call, indices: Tensor, extent: int, least: int | None) -> None:
    """Each must be below `extent`, and not below `least` if there is one."""
    b = call.b
    indices = as_indices(indices)
    if not surely_at_least(indices.dtype.greatest, extent):
        indices = b.cast(indices, INT64)
    is_outside = b.apply("GreaterEqual", indices, extent)
    if least is not None and indices.dtype.kind == "i":
        is_outside = b.apply("Or", is_outside, b.apply("Less", indices, least))
    allowed = f"below {extent}" if least is None else f"from {least} to {extent - 1}"
    cause = f"takes indices {allowed}" if is_known(extent) else "was given one that its axis lacks"
    call.translation.checks.append(Check(is_outside, f"{call.op.name} (op_desc[{call.op.position}]) {cause}"))


@rule("Gather", reads="axis batch_dims")
def _gather(call: Call) -> Tensor:
    b, x, indices = call.b, call.tensor(0), call.tensor(1)
    axis = normal_axis(call.integer("axis", 2, 0), len(x.shape))
    shared, indices = call.integer("batch_dims", 3, 0), _from_the_end(call, indices, x.shape[axis])
    if not shared:
        return b.gather(x, indices, axis)
    shared += len(indices.shape) if shared < 0 else 0
    if not 0 <= shared <= axis or not b.can_match(x.shape[:shared], indices.shape[:shared]):
        raise InvalidOpError(f"{list(x.shape)} and {list(indices.shape)} do not start with {shared} equal axes")
    picked = indices.shape[shared:]
    spread = b.reshape(indices, (*x.shape[:shared], *(1,) * (axis - shared), math.prod(picked)))
    rows = _flat_positions(b, b.broadcast(spread, (*x.shape[:axis], math.prod(picked))), x.shape[: axis + 1], axis)
    matrix = b.reshape(x, (math.prod(x.shape[: axis + 1]), math.prod(x.shape[axis + 1 :])))
    return b.reshape(b.gather(matrix, rows, 0), with_extent(x.shape, axis, *picked))


def _from_the_end(call: Call, indices: Tensor, extent: int) -> Tensor:
    """Checked indices, of which a negative one counts from the end."""
    b = call.b
    require_indices(call, indices, extent, -extent)
    if indices.dtype.kind != "i":
        return indices
    indices = b.cast(indices, INT64) if not surely_at_least(indices.dtype.greatest, extent) else indices
    return b.select(b.apply("Less", indices, 0), b.apply("Add", indices, extent), indices)


def _flat_positions(b: Builder, indices: Tensor, shape: Shape, axis: int) -> Tensor:
    """Each index names the element of `shape` that has its own place but along `axis`; -1 if it is out of range."""
    others = [(n, extent) for other, (n, extent) in enumerate(zip(indices.shape, shape)) if other != axis]
    if len(indices.shape) != len(shape) or not all(b.can_equal(smaller(n, extent), n) for n, extent in others):
        raise InvalidOpError(f"indices of {list(indices.shape)} do not fit {list(shape)}")
    indices = b.cast(as_indices(indices), INT64)
    position = b.constant([0], INT64)
    for other, extent in enumerate(shape):
        coordinate = indices if other == axis else b.iota(indices.shape, other, INT64)
        position = b.apply("Add", b.apply("Mul", position, extent), coordinate)
    inside = b.apply("And", b.apply("GreaterEqual", indices, 0), b.apply("Less", indices, shape[axis]))
    return b.select(inside, position, -1)


def _named_elements(call: Call, shape: Shape) -> Tensor:
    axis = normal_axis(call.integer("dim", 1), len(shape))
    indices = _from_the_end(call, call.tensor(2), shape[axis])
    if call.translation.process == "cpu" and call.op.inputs[2].value is None:
        call.translation.wrapped_indices[call.op.inputs[2].name] = indices
    return _flat_positions(call.b, indices, shape, axis)


@rule("GatherD", reads="dim")
def _gather_elements(call: Call) -> Tensor:
    x = call.tensor(0)
    return call.b.gather(call.b.reshape(x, (x.size,)), _named_elements(call, x.shape), 0)


@rule("InplaceScatterSrc", reads="dim")
def _scatter_one_each(call: Call) -> Tensor:
    """As the gradient of a maximum along an axis has it."""
    b, x, indices, source = call.b, call.tensor(0), call.tensor(2), call.tensor(3)
    axis = normal_axis(call.integer("dim", 1), len(x.shape))
    if not indices.shape == source.shape == with_extent(x.shape, axis, 1):
        raise UnsupportedOpError("is defined only for one index along its axis")
    require_indices(call, indices, x.shape[axis], 0)
    return b.select(b.apply("Equal", b.iota(x.shape, axis, INT64), b.cast(indices, INT64)), source, x)


@rule("GatherDGradV2", reads="dim")
def _gather_elements_gradient(call: Call) -> Tensor:
    b, positions, dy = call.b, _named_elements(call, call.shape), call.tensor(3)
    zeros = b.full((math.prod(call.shape), 1), 0, dy.dtype)
    sums = b.scatter_add(zeros, b.reshape(positions, (positions.size,)), b.reshape(dy, (positions.size, 1)))
    return b.reshape(sums, call.shape)


def _rows_named(call: Call, indices: Tensor, shape: Shape) -> tuple[Tensor, Shape]:
    """Turns coordinates along the last axis into row numbers, -1 where one is out of range. Also the rows' shape."""
    b, depth, last = call.b, indices.shape[-1], len(indices.shape) - 1
    if not 1 <= depth <= len(shape):
        raise InvalidOpError(f"{depth} coordinates cannot index {list(shape)}")
    indices = b.cast(as_indices(indices), INT64)
    row, inside = b.constant([0], INT64), None
    for axis in range(depth):
        coordinate = b.take(indices, last, range(axis, axis + 1))
        require_indices(call, coordinate, shape[axis], 0)
        fits = b.apply("And", b.apply("GreaterEqual", coordinate, 0), b.apply("Less", coordinate, shape[axis]))
        inside = fits if inside is None else b.apply("And", inside, fits)
        row = b.apply("Add", b.apply("Mul", row, shape[axis]), coordinate)
    assert inside is not None
    return b.reshape(b.select(inside, row, -1), (row.size,)), (math.prod(shape[:depth]), math.prod(shape[depth:]))


@rule("GatherNd")
def _gather_by_coordinates(call: Call) -> Tensor:
    b, (x, indices) = call.b, call.tensors(2)
    rows, matrix = _rows_named(call, indices, x.shape)
    return b.reshape(b.gather(b.reshape(x, matrix), rows, 0), indices.shape[:-1] + x.shape[indices.shape[-1] :])


@rule("TensorScatterAdd")
def _scatter_by_coordinates(call: Call) -> Tensor:
    b, (x, indices, updates) = call.b, call.tensors(3)
    rows, matrix = _rows_named(call, indices, x.shape)
    return b.reshape(b.scatter_add(b.reshape(x, matrix), rows, b.reshape(updates, (rows.size, matrix[1]))), x.shape)


@rule("ScatterNd", signature=". . _")
def _scatter_into_zeros(call: Call) -> Tensor:
    b, (indices, updates) = call.b, call.tensors(2)
    rows, matrix = _rows_named(call, indices, call.shape)
    sums = b.scatter_add(b.full(matrix, 0, updates.dtype), rows, b.reshape(updates, (rows.size, matrix[1])))
    return b.reshape(sums, call.shape)


@rule("ScatterUpdate", "ScatterNdUpdate", "TensorScatterUpdate", ignores="use_locking")
def _replace_rows(call: Call) -> Tensor:
    """Each row looks for the last index that names it, which suits a few updates, as of a decoder's keys."""
    b, (x, indices, updates) = call.b, call.tensors(3)
    if call.op.name == "ScatterUpdate":
        indices = b.reshape(indices, (indices.size, 1))
    rows, matrix = _rows_named(call, indices, x.shape)
    if not is_known(matrix[0]) or matrix[0] * hint(rows.size) > max(_MOST_COMPARISONS, x.size):
        raise UnsupportedOpError("is defined only for a few updates of a table of known size")
    pairs = matrix[0], rows.size
    is_named = b.apply("Equal", b.iota(pairs, 0, INT64), b.reshape(rows, (1, rows.size)))
    last = b.reduce("ReduceMax", b.select(is_named, b.iota(pairs, 1, INT64), -1), [1])
    new = b.cast(b.reshape(updates, (rows.size, matrix[1])), x.dtype)
    new = new if rows.size == 1 else b.gather(new, b.reshape(last, matrix[:1]), 0)
    result = b.reshape(b.select(b.apply("Less", last, 0), b.reshape(x, matrix), new), x.shape)
    if call.op.name == "TensorScatterUpdate":
        return result
    stands_for_operand(call, 0, 0)
    return assign(call, 0, result)


@rule("UnsortedSegmentSum", reads="num_segments")
def _segment_sum(call: Call) -> Tensor:
    b, x, segments = call.b, call.tensor(0), call.tensor(1)
    if not b.can_match(x.shape[: len(segments.shape)], segments.shape):
        raise InvalidOpError(f"the segments' shape {list(segments.shape)} is not the start of {list(x.shape)}")
    count, row = call.declared_shape[0], x.shape[len(segments.shape) :]
    if count == UNKNOWN:
        raise UnknownSizeError
    if call.integer("num_segments", 2, count) != count:
        raise InvalidOpError(f"'num_segments' is not the {count} of the declared output")
    # A negative one drops its row, unless `GatherD` has rewritten it. A weighted cross entropy's gradient needs that.
    segments = call.translation.wrapped_indices.get(call.op.inputs[1].name, segments)
    require_indices(call, segments, count, None)
    updates = b.reshape(x, (segments.size, math.prod(row)))
    sums = b.scatter_add(b.full((count, math.prod(row)), 0, x.dtype), b.reshape(segments, (segments.size,)), updates)
    return b.reshape(sums, (count, *row))
