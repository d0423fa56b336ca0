"""Matrix products and convolutions."""

import math

from kbuild.description.builder import Builder
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import Shape, Tensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.fractal import FRACTAL_NZ, from_fractal, to_fractal

# With `pack_b`, the right matrix arrives in panels of this many columns, by `target_info.feature`.
_PANEL_WIDTHS = {"neon": 12, "sse": 12, "avx": 24, "avx2": 24, "avx512": 48}


@rule("MatMul", "BatchMatMul")
def _matmul(call: Call) -> Tensor:
    b, written = call.b, call.op.inputs
    has_bias = len(written) in (3, 5)
    matrices = []
    for position, name in enumerate(("transpose_a", "transpose_b")):
        x = call.tensor(position)
        x = from_fractal(b, x) if written[position].format == FRACTAL_NZ else x
        matrices.append(b.swap_last_axes(x) if call.flag(name, 2 + has_bias + position) else x)
    left, right = matrices
    if call.flag("pack_b"):
        width = _PANEL_WIDTHS.get(str(call.translation.target_info.get("feature")), 24)
        right = _unpack(b, call.tensor(1), right.shape, width)
    product = b.matmul(left, right)
    if has_bias:
        bias = call.tensor(2)
        tail = [0] * (len(bias.shape) - 1) + [max(0, product.shape[-1] - bias.shape[-1])]
        padded = written[1].format == FRACTAL_NZ
        product = b.apply("Add", product, b.pad(bias, [0] * len(tail), tail) if padded else bias)
    return to_fractal(b, product, call.shape) if call.op.outputs[0].format == FRACTAL_NZ else product


def _unpack(b: Builder, packed: Tensor, shape: Shape, width: int) -> Tensor:
    rows, (panels, rest) = math.prod(shape[:-1]), divmod(shape[-1], width)
    flat, boundary = b.reshape(packed, (packed.size,)), panels * rows * width
    whole = b.transpose(b.reshape(b.take(flat, 0, range(boundary)), (panels, rows, width)), (1, 0, 2))
    last = b.reshape(b.take(flat, 0, range(boundary, flat.size)), (rows, rest))
    return b.reshape(b.concat([b.reshape(whole, (rows, panels * width)), last], 1), shape)


def _height_and_width(call: Call, name: str) -> Shape:
    values = call.integers(name, default=1)
    if len(values) not in (1, 2, 4):
        raise InvalidOpError(f"{name!r} must hold 1, 2 or 4 integers")
    return tuple((values * 2)[-2:])


@rule("Conv2D")
def _conv2d(call: Call) -> Tensor:
    b, x, weights = call.b, call.tensor(0), call.tensor(1)
    if len(x.shape) != 4 or len(weights.shape) != 4:
        raise UnsupportedOpError("is defined only on tensors of rank 4")
    channels_last = call.op.inputs[0].format == "NHWC"
    x = x if channels_last else b.transpose(x, (0, 2, 3, 1))
    weights = b.transpose(weights, (1, 2, 3, 0) if channels_last else (2, 3, 1, 0))
    strides, dilations = _height_and_width(call, "stride"), _height_and_width(call, "dilation")
    top, bottom, left, right = _padding(call, x.shape[1:3], weights.shape[:2], strides, dilations)
    x = b.pad(x, (0, top, left, 0), (0, bottom, right, 0))

    groups = call.integer("group", default=call.integer("groups", default=1))
    if groups < 1 or groups > max(1, x.shape[3]) or x.shape[3] % groups or weights.shape[3] % groups:
        raise InvalidOpError(f"{x.shape[3]} and {weights.shape[3]} channels do not make {groups} groups")
    if groups == 1:
        result = b.conv2d(x, weights, strides, dilations)
    else:
        result = _grouped(b, x, weights, groups, strides, dilations)
    result = result if channels_last else b.transpose(result, (0, 3, 1, 2))
    if len(call.op.inputs) > 2:
        bias = call.tensor(2)
        result = b.apply("Add", result, b.reshape(bias, (bias.size,) if channels_last else (bias.size, 1, 1)))
    return result


def _padding(call: Call, image: Shape, window: Shape, strides: Shape, dilations: Shape) -> list[int]:
    if "pad_list" not in call.op.attrs and call.op.attrs.get("pad_mode") in ("same", "SAME") and min(strides) > 0:
        sizes = zip(image, window, strides, dilations)
        totals = [max(0, (n - 1) // stride * stride + (k - 1) * gap + 1 - n) for n, k, stride, gap in sizes]
        return [side for total in totals for side in (total // 2, total - total // 2)]
    sides = call.integers("pad_list" if "pad_list" in call.op.attrs else "pad", default=0)
    if len(sides) not in (1, 4):
        raise InvalidOpError("the padding must hold 1 or 4 integers")
    return (sides * 4)[:4]


def _grouped(b: Builder, x: Tensor, weights: Tensor, groups: int, strides: Shape, dilations: Shape) -> Tensor:
    """A sum over the window's positions, so that the graph does not grow with the number of groups."""
    window, (inputs, outputs) = weights.shape[:2], (weights.shape[2], weights.shape[3] // groups)
    if min(*strides, *dilations, *window) < 1:
        raise InvalidOpError("strides, dilations and the window must be at least 1")
    if math.prod(window) > 1024:
        raise UnsupportedOpError("is not defined in groups for a window of over 1,024 positions")
    x, weights = b.widen(x), b.widen(weights)
    sizes = zip(x.shape[1:3], window, dilations)
    spans = [n - (k - 1) * gap for n, k, gap in sizes]
    total = b.constant([0], x.dtype)
    for row in range(window[0]):
        for column in range(window[1]):
            starts = (row * dilations[0], column * dilations[1])
            picks = [range(start, start + span, step) for start, span, step in zip(starts, spans, strides)]
            seen = b.slice(x, [range(x.shape[0]), *picks, range(x.shape[3])])
            tap = b.take(b.take(weights, 0, range(row, row + 1)), 1, range(column, column + 1))
            tap = b.transpose(b.reshape(tap, (inputs, groups, outputs)), (1, 0, 2))
            total = b.apply("Add", total, b.apply("Mul", b.reshape(seen, (*seen.shape[:3], groups, inputs, 1)), tap))
    return b.reshape(b.reduce("ReduceSum", total, [4]), (*total.shape[:3], groups * outputs))
