"""Ops that move or pick elements."""

import itertools
import math

from kbuild.description.builder import Builder, as_indices, normal_axis, with_extent
from kbuild.description.dtypes import INT32, INT64
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import UNKNOWN, Shape, Tensor, same_layout
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.fractal import FRACTAL_NZ, from_fractal, to_fractal


@rule("Reshape", "ExpandDims", "Squeeze", "Flatten", "EquivFormat")
def _reshape(call: Call) -> Tensor:
    x, shape, written = call.tensor(0), call.shape, call.op.inputs[0].shape
    if UNKNOWN in shape and same_layout(written, shape):
        extents = iter([n for n, declared in zip(x.shape, written) if declared == UNKNOWN])
        shape = tuple(next(extents) if n == UNKNOWN else n for n in shape)
    elif shape.count(UNKNOWN) == 1 and UNKNOWN not in x.shape and 0 not in shape:
        shape = tuple(x.size // -math.prod(shape) if n == UNKNOWN else n for n in shape)
    result = call.b.reshape(x, shape)
    call.translation.share_storage(call.op.outputs[0].name, call.op.inputs[0].name)
    return result


@rule("BroadcastTo")
def _broadcast(call: Call) -> Tensor:
    x, shape = call.tensor(0), call.shape
    if UNKNOWN in shape:
        if len(call.integers("shape", 1)) != len(shape):
            raise InvalidOpError("'shape' is not that of the declared output")
        own = (UNKNOWN,) * (len(shape) - len(x.shape)) + x.shape
        shape = tuple(kept if n == UNKNOWN else n for n, kept in zip(shape, own))  # -1 keeps an axis as it is
        if UNKNOWN in shape[: len(shape) - len(x.shape)]:
            raise UnsupportedOpError("cannot tell the size of a new axis")
    return call.b.broadcast(x, shape)


@rule("FillV2")
def _fill_with(call: Call) -> Tensor:
    return call.b.broadcast(call.tensor(1), call.shape)


@rule("ZerosLike", "ZerosLikeExt", "OnesLike")
def _fill(call: Call) -> Tensor:
    return call.b.full(call.shape, call.op.name == "OnesLike", call.dtype)


@rule("Tile")
def _tile(call: Call) -> Tensor:
    b, x = call.b, call.tensor(0)
    multiples = call.integers("dims" if "dims" in call.op.attrs else "multiples", 1)
    if any(multiple < 0 for multiple in multiples):
        raise InvalidOpError("cannot repeat a negative number of times")
    pairs = list(itertools.zip_longest(reversed(multiples), reversed(x.shape), fillvalue=1))[::-1]
    spaced = b.reshape(x, tuple(n for _, extent in pairs for n in (1, extent)))
    repeated = b.broadcast(spaced, tuple(n for pair in pairs for n in pair))
    return b.reshape(repeated, tuple(multiple * extent for multiple, extent in pairs))


@rule("RepeatInterleaveInt")
def _repeat_each(call: Call) -> Tensor:
    b, x, repeats = call.b, call.tensor(0), call.integer("repeats", 1)
    if repeats < 0:
        raise InvalidOpError("cannot repeat a negative number of times")
    axis = normal_axis(call.integer("dim", 2, -1), len(x.shape))
    extent = x.shape[axis]
    spaced = b.reshape(x, with_extent(x.shape, axis, extent, 1))
    repeated = b.broadcast(spaced, with_extent(x.shape, axis, extent, repeats))
    return b.reshape(repeated, call.shape if len(call.shape) == 1 else with_extent(x.shape, axis, extent * repeats))


@rule("Transpose")
def _transpose(call: Call) -> Tensor:
    x = call.tensor(0)
    return call.b.transpose(x, call.integers("perm", 1) or range(len(x.shape))[::-1])


@rule("TransData")
def _change_format(call: Call) -> Tensor:
    b, x = call.b, call.tensor(0)
    source, target = call.op.inputs[0].format, call.op.outputs[0].format
    if source == target:
        return x
    if target == FRACTAL_NZ:
        return to_fractal(b, x, call.shape)
    if source == FRACTAL_NZ:
        padded = from_fractal(b, x)
        return b.slice(padded, [range(n) for n in (1,) * (len(padded.shape) - len(call.shape)) + call.shape])
    if {source, target} in ({"NHWC", "NCHW"}, {"NHWC", "DefaultFormat"}):
        return b.transpose(x, (0, 2, 3, 1) if target == "NHWC" else (0, 3, 1, 2))
    raise UnsupportedOpError(f"cannot turn {source} into {target}")


@rule("StridedSlice", "StridedSliceV2")
def _strided_slice(call: Call) -> Tensor:
    x = call.tensor(0)
    begins, ends, steps = call.integers("begin", 1), call.integers("end", 2), call.integers("strides", 3)
    if not len(begins) == len(ends) == len(steps) or 0 in steps:
        raise InvalidOpError("'begin', 'end' and 'strides' must be of one length, and no stride may be 0")
    names = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
    masks = [call.integer(name, position, 0) for position, name in enumerate(names, 4)]
    bits = [[mask >> entry & 1 for mask in masks] for entry in range(len(begins))]
    named_axes = sum(not (ellipsis or new_axis) for _, _, ellipsis, new_axis, _ in bits)
    if named_axes > len(x.shape) or sum(entry[2] for entry in bits) > 1:
        raise InvalidOpError(f"slices more axes than {list(x.shape)} has")
    picks = [range(extent) for extent in x.shape]
    axis = 0
    for begin, end, step, (open_begin, open_end, ellipsis, new_axis, shrink) in zip(begins, ends, steps, bits):
        if ellipsis:
            axis += len(x.shape) - named_axes
        elif not new_axis:
            if shrink:
                start = begin + x.shape[axis] if begin < 0 else begin
                picks[axis] = range(start, start + 1)
            else:
                picks[axis] = picks[axis][None if open_begin else begin : None if open_end else end : step]
            axis += 1
    return call.b.slice(x, picks)


@rule("Slice")
def _slice(call: Call) -> Tensor:
    x, begins, sizes = call.tensor(0), call.integers("begin", 1), call.integers("size", 2)
    bounds = zip(begins, sizes, x.shape)
    return call.b.slice(x, [range(begin, extent if size == -1 else begin + size) for begin, size, extent in bounds])


@rule("Split")
def _split(call: Call) -> list[Tensor]:
    x = call.tensor(0)
    axis = normal_axis(call.integer("axis", 1, 0), len(x.shape))
    if any(len(output.shape) != len(x.shape) for output in call.op.outputs):
        raise InvalidOpError("must keep the rank of its input")
    bounds = [0, *itertools.accumulate(output.shape[axis] for output in call.op.outputs)]
    if bounds[-1] != x.shape[axis]:
        raise InvalidOpError(f"its outputs add up to {bounds[-1]} along an axis of {x.shape[axis]}")
    return [call.b.take(x, axis, range(start, stop)) for start, stop in itertools.pairwise(bounds)]


@rule("Concat")
def _concat(call: Call) -> Tensor:
    count = len(call.op.inputs) - ("axis" not in call.op.attrs)
    pieces = [call.tensor(position) for position in range(max(1, count))]
    return call.b.concat(pieces, call.integer("axis", len(pieces)))


@rule("Stack")
def _stack(call: Call) -> Tensor:
    b, pieces = call.b, call.tensors(max(1, len(call.op.inputs)))
    axis = normal_axis(call.integer("axis", default=0), len(pieces[0].shape) + 1)
    return b.concat([b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in pieces], axis)


@rule("PadAkg")
def _pad(call: Call) -> Tensor:
    return call.b.pad(call.tensor(0), call.integers("head"), call.integers("tail"), call.number("pad_val", default=0))


@rule("UnPadAkg")
def _unpad(call: Call) -> Tensor:
    x = call.tensor(0)
    return call.b.slice(x, [range(extent - tail) for extent, tail in zip(x.shape, call.integers("tail"))])


@rule("Gather")
def _gather(call: Call) -> Tensor:
    b, x, indices = call.b, call.tensor(0), call.tensor(1)
    axis = normal_axis(call.integer("axis", 2, 0), len(x.shape))
    if call.integer("batch_dims", 3, 0):
        raise UnsupportedOpError("is not defined with 'batch_dims'")
    if indices.dtype.kind == "i":
        # A negative index counts from the end.
        indices = b.cast(indices, INT64) if x.shape[axis] > indices.dtype.greatest else indices
        indices = b.select(b.apply("Less", indices, 0), b.apply("Add", indices, x.shape[axis]), indices)
    return b.gather(x, indices, axis)


def _rows_named(b: Builder, indices: Tensor, shape: Shape) -> tuple[Tensor, Shape]:
    """Turns coordinates along the last axis into row numbers, -1 where one is out of range. Also the rows' shape."""
    depth, last = indices.shape[-1], len(indices.shape) - 1
    if not 1 <= depth <= len(shape):
        raise InvalidOpError(f"{depth} coordinates cannot index {list(shape)}")
    indices = b.cast(as_indices(indices), INT64)
    row, inside = b.constant([0], INT64), None
    for axis in range(depth):
        coordinate = b.take(indices, last, range(axis, axis + 1))
        fits = b.apply("And", b.apply("GreaterEqual", coordinate, 0), b.apply("Less", coordinate, shape[axis]))
        inside = fits if inside is None else b.apply("And", inside, fits)
        row = b.apply("Add", b.apply("Mul", row, shape[axis]), coordinate)
    assert inside is not None
    return b.reshape(b.select(inside, row, -1), (row.size,)), (math.prod(shape[:depth]), math.prod(shape[depth:]))


@rule("GatherNd")
def _gather_by_coordinates(call: Call) -> Tensor:
    b, (x, indices) = call.b, call.tensors(2)
    rows, matrix = _rows_named(b, indices, x.shape)
    return b.reshape(b.gather(b.reshape(x, matrix), rows, 0), indices.shape[:-1] + x.shape[indices.shape[-1] :])


@rule("TensorScatterAdd")
def _scatter_by_coordinates(call: Call) -> Tensor:
    b, (x, indices, updates) = call.b, call.tensors(3)
    rows, matrix = _rows_named(b, indices, x.shape)
    return b.reshape(b.scatter_add(b.reshape(x, matrix), rows, b.reshape(updates, (rows.size, matrix[1]))), x.shape)


@rule("UnsortedSegmentSum")
def _segment_sum(call: Call) -> Tensor:
    b, x, segments = call.b, call.tensor(0), call.tensor(1)
    if x.shape[: len(segments.shape)] != segments.shape:
        raise InvalidOpError(f"the segments' shape {list(segments.shape)} is not the start of {list(x.shape)}")
    count, row = call.shape[0], x.shape[len(segments.shape) :]
    if call.integer("num_segments", 2, count) != count:
        raise InvalidOpError(f"'num_segments' is not the {count} of the declared output")
    updates = b.reshape(x, (segments.size, math.prod(row)))
    sums = b.scatter_add(b.full((count, math.prod(row)), 0, x.dtype), b.reshape(segments, (segments.size,)), updates)
    return b.reshape(sums, (count, *row))


@rule("OneHot")
def _one_hot(call: Call) -> Tensor:
    b, indices = call.b, as_indices(call.tensor(0))
    depth_is_operand = len(call.op.inputs) > 3
    depth = call.integer("depth", 1 if depth_is_operand else None)
    if depth < 0:
        raise InvalidOpError("'depth' cannot be negative")
    axis = normal_axis(call.integer("axis", 4, -1), len(indices.shape) + 1)
    spaced = b.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    dtype = INT32 if depth < 2**31 else INT64
    hot = b.apply("Equal", spaced, b.iota(with_extent(spaced.shape, axis, depth), axis, dtype))
    return b.select(hot, call.tensor(1 + depth_is_operand), call.tensor(2 + depth_is_operand))
