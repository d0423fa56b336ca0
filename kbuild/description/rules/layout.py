"""Ops that move elements."""

import itertools
import math

from kbuild.description.builder import as_indices, normal_axis, with_extent
from kbuild.description.dtypes import INT32, INT64
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import UNKNOWN, Tensor, same_layout
from kbuild.description.json_reader import WrittenTensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.fractal import FRACTAL_NZ, from_fractal, to_fractal
from kbuild.description.sizes import UnknownSizeError


def _unknown_symbols(x: WrittenTensor) -> list[str]:
    symbols = x.symbols if type(x.symbols) is list else []
    return [str(symbol) for symbol, extent in zip(symbols, x.shape) if extent == UNKNOWN]


@rule("Reshape", "ExpandDims", "Squeeze", "Flatten", "EquivFormat", ignores="shape axis format")
def _reshape(call: Call) -> Tensor:
    x, shape, written = call.tensor(0), call.declared_shape, call.op.inputs[0].shape
    before, after = (_unknown_symbols(x) for x in (call.op.inputs[0], call.op.outputs[0]))
    swaps_extents = before != after and sorted(before) == sorted(after)
    if UNKNOWN in shape and same_layout(written, shape) and not swaps_extents:
        extents = iter([n for n, declared in zip(x.shape, written) if declared == UNKNOWN])
        shape = tuple(next(extents) if n == UNKNOWN else n for n in shape)
    elif shape.count(UNKNOWN) == 1 and 0 not in shape:
        shape = tuple(x.size // -math.prod(shape) if n == UNKNOWN else n for n in shape)
    else:
        shape = call.shape
    result = call.b.reshape(x, shape)
    call.translation.share_storage(call.op.outputs[0].name, call.op.inputs[0].name)
    return result


@rule("BroadcastTo", reads="shape")
def _broadcast(call: Call) -> Tensor:
    x, shape = call.tensor(0), call.declared_shape
    if UNKNOWN in shape:
        wanted, written = call.integers("shape", 1), call.op.inputs[0].shape
        if len(wanted) != len(shape) or len(shape) < len(x.shape):
            raise InvalidOpError("'shape' is not that of the declared output")
        new = len(shape) - len(x.shape)

        def extent(axis: int) -> int:
            if axis >= new and (written[axis - new] != 1 or wanted[axis] < 0):  # -1 keeps an axis as it is
                return x.shape[axis - new]
            return wanted[axis] if wanted[axis] >= 0 else call.shape[axis]

        shape = tuple(extent(axis) if n == UNKNOWN else n for axis, n in enumerate(shape))
    return call.b.broadcast(x, shape)


@rule("FillV2")
def _fill_with(call: Call) -> Tensor:
    return call.b.broadcast(call.tensor(1), call.shape)


@rule("Zeros", "Ones")
def _zeros_or_ones(call: Call) -> Tensor:
    return call.b.full(call.shape, call.op.name == "Ones", call.dtype)


@rule("Range")
def _range(call: Call) -> Tensor:
    """The declared result says where it stops."""
    b, (start, step) = call.b, call.tensors(2)
    if not call.dtype.is_integer and (start.value, step.value) != ((0,), (1,)):
        raise UnsupportedOpError("is defined on floats only from 0, in steps of 1")
    return b.apply("Add", b.apply("Mul", b.iota(call.shape, 0, INT64), b.cast(step, INT64)), b.cast(start, INT64))


@rule("ZerosLike", "ZerosLikeExt", "OnesLike", ignores="dtype")
def _fill(call: Call) -> Tensor:
    shape = call.tensor(0).shape if UNKNOWN in call.declared_shape else call.shape
    return call.b.full(shape, call.op.name == "OnesLike", call.dtype)


@rule("Tile", reads="dims multiples")
def _tile(call: Call) -> Tensor:
    b, x = call.b, call.tensor(0)
    multiples = call.integers("dims" if call.has("dims") else "multiples", 1)
    if any(multiple < 0 for multiple in multiples):
        raise InvalidOpError("cannot repeat a negative number of times")
    pairs = list(itertools.zip_longest(reversed(multiples), reversed(x.shape), fillvalue=1))[::-1]
    if all(1 in pair for pair in pairs):
        return b.broadcast(x, tuple(multiple * extent for multiple, extent in pairs))
    spaced = b.reshape(x, tuple(n for _, extent in pairs for n in (1, extent)))
    repeated = b.broadcast(spaced, tuple(n for pair in pairs for n in pair))
    return b.reshape(repeated, tuple(multiple * extent for multiple, extent in pairs))


@rule("RepeatInterleaveInt", reads="repeats dim", ignores="output_size")
def _repeat_each(call: Call) -> Tensor:
    b, x, repeats = call.b, call.tensor(0), call.integer("repeats", 1)
    if repeats < 0:
        raise InvalidOpError("cannot repeat a negative number of times")
    axis = normal_axis(call.integer("dim", 2, -1), len(x.shape))
    extent = x.shape[axis]
    spaced = b.reshape(x, with_extent(x.shape, axis, extent, 1))
    repeated = b.broadcast(spaced, with_extent(x.shape, axis, extent, repeats))
    is_flat = len(call.declared_shape) == 1
    return b.reshape(repeated, (repeated.size,) if is_flat else with_extent(x.shape, axis, extent * repeats))


@rule("Transpose", reads="perm")
def _transpose(call: Call) -> Tensor:
    x = call.tensor(0)
    return call.b.transpose(x, call.integers("perm", 1) or range(len(x.shape))[::-1])


@rule("TransData", ignores="src_format dst_format")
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


@rule("Split", reads="axis", ignores="output_num num_split size_splits")
def _split(call: Call) -> list[Tensor]:
    x = call.tensor(0)
    axis = normal_axis(call.integer("axis", 1, 0), len(x.shape))
    if any(len(output.shape) != len(x.shape) for output in call.op.outputs):
        raise InvalidOpError("must keep the rank of its input")
    if any(output.shape[axis] == UNKNOWN for output in call.op.outputs):
        raise UnknownSizeError
    bounds = [0, *itertools.accumulate(output.shape[axis] for output in call.op.outputs)]
    if bounds[-1] != x.shape[axis]:
        raise InvalidOpError(f"its outputs add up to {bounds[-1]} along an axis of {x.shape[axis]}")
    return [call.b.take(x, axis, range(start, stop)) for start, stop in itertools.pairwise(bounds)]


@rule("Unstack", reads="axis", ignores="num")
def _unstack(call: Call) -> list[Tensor]:
    x = call.tensor(0)
    axis = normal_axis(call.integer("axis", default=0), len(x.shape))
    if x.shape[axis] != len(call.op.outputs):
        raise InvalidOpError(f"has {len(call.op.outputs)} outputs for an axis of {x.shape[axis]}")
    return [call.b.take(x, axis, range(position, position + 1)) for position in range(len(call.op.outputs))]


@rule("ReverseV2", reads="axis")
def _reverse(call: Call) -> Tensor:
    x = call.tensor(0)
    axes = {normal_axis(axis, len(x.shape)) for axis in call.integers("axis", 1)}
    return call.b.slice(x, [range(n)[::-1] if axis in axes else None for axis, n in enumerate(x.shape)])


@rule("Concat", reads="axis", ignores="N inputNums")
def _concat(call: Call) -> Tensor:
    count = len(call.op.inputs) - (not call.has("axis"))
    pieces = [call.tensor(position) for position in range(max(1, count))]
    return call.b.concat(pieces, call.integer("axis", len(pieces)))


@rule("MaskedFill")
def _masked_fill(call: Call) -> Tensor:
    x, mask, value = call.tensors(3)
    return call.b.select(mask, call.b.cast(value, x.dtype), x)


@rule("Stack", reads="axis", ignores="N num")
def _stack(call: Call) -> Tensor:
    b, pieces = call.b, call.tensors(max(1, len(call.op.inputs)))
    axis = normal_axis(call.integer("axis", default=0), len(pieces[0].shape) + 1)
    return b.concat([b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in pieces], axis)


@rule("PadAkg", reads="head tail pad_val")
def _pad(call: Call) -> Tensor:
    return call.b.pad(call.tensor(0), call.integers("head"), call.integers("tail"), call.number("pad_val", default=0))


@rule("Pad", reads="head paddings", signature=".")
def _pad_with_zeros(call: Call) -> Tensor:
    """The pass does not send its `paddings`. Given `head`, the declared shape tells the rest."""
    if not call.has("head"):
        pairs = call.attribute("paddings")
        if type(pairs) is not list or not all(type(x) is list and list(map(type, x)) == [int, int] for x in pairs):
            raise UnsupportedOpError("comes without its paddings")
        return call.b.pad(call.tensor(0), [x[0] for x in pairs], [x[1] for x in pairs])
    x, head = call.tensor(0), call.integers("head")
    return call.b.pad(x, head, [whole - extent - before for whole, extent, before in zip(call.shape, x.shape, head)])


@rule("PadV3", reads="paddings", fixed={"mode": "constant", "paddings_contiguous": True})
def _pad_or_crop(call: Call) -> Tensor:
    """The paddings are pairs, from the last axis back. A negative one crops."""
    b, (x, _, filler), paddings = call.b, call.tensors(3), call.integers("paddings", 1)
    if len(paddings) % 2 or len(paddings) > 2 * len(x.shape) or filler.value is None or filler.size != 1:
        raise UnsupportedOpError("needs a pair of paddings for some axes, and a constant to fill with")
    paddings += [0] * (2 * len(x.shape) - len(paddings))
    heads, tails = paddings[-2::-2], paddings[::-2]
    sides = zip(heads, x.shape, tails)
    x = b.slice(
        x, [range(max(0, -head), n - max(0, -tail)) if min(head, tail) < 0 else None for head, n, tail in sides]
    )
    return b.pad(x, [max(0, head) for head in heads], [max(0, tail) for tail in tails], filler.value[0])


@rule("Tril", "Triu", reads="diagonal")
def _triangle(call: Call) -> Tensor:
    b, x = call.b, call.tensor(0)
    if len(x.shape) < 2:
        raise InvalidOpError("needs a matrix")
    row, column = (b.iota(x.shape[-2:], axis, INT64) for axis in (0, 1))
    test = "LessEqual" if call.op.name == "Tril" else "GreaterEqual"
    return b.select(b.apply(test, b.apply("Sub", column, row), call.integer("diagonal", default=0)), x, 0)


@rule("UnPadAkg", reads="tail")
def _unpad(call: Call) -> Tensor:
    x = call.tensor(0)
    return call.b.slice(x, [range(extent - tail) for extent, tail in zip(x.shape, call.integers("tail"))])


@rule("OneHot", reads="depth axis")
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
