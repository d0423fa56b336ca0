"""Convolutions and their gradients, as products with the windows of an image."""

import functools
import itertools
import math
from collections.abc import Sequence

from kbuild.description.builder import Builder
from kbuild.description.errors import InvalidOpError
from kbuild.description.graph import UNKNOWN, Shape, Tensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.windows import (
    Slide,
    as_written,
    height_and_width,
    image,
    image_shape,
    is_channels_last,
    slides_of,
    spread_back,
    windows,
)
from kbuild.description.sizes import hint

_SAME = ("same", "SAME", 1)
_LARGE_WEIGHTS, _MOST_TAPS = 1 << 15, 25
_convolution = functools.partial(
    rule,
    reads="stride dilation pad_mode pad pad_list group groups format data_format has_packed_weights",
    ignores="kernel_size out_channel dst_type",
    fixed={"mode": 1},
)


def _slides(call: Call, shape: Shape, window: Shape) -> list[Slide]:
    slides = slides_of(shape, window, height_and_width(call, "stride"), height_and_width(call, "dilation"))
    # A layer that has met two image sizes keeps the last one's `pad_list`. Only the CPU's own op ignores it.
    trusts_list = call.has("pad_list") and call.translation.process != "cpu"
    if call.attribute("pad_mode") in _SAME and not trusts_list:
        return [slide.padded_to_keep_size() for slide in slides]
    sides = call.integers("pad_list" if call.has("pad_list") else "pad", default=0)
    if set(sides) == {UNKNOWN} and call.translation.names:  # MindSpore did not know the image's size
        sides = call.integers("pad", default=0)
    if len(sides) not in (1, 4):
        raise InvalidOpError("the padding must hold 1 or 4 integers")
    top, bottom, left, right = (sides * 4)[:4]
    if min(sides) < 0:
        raise InvalidOpError("the padding cannot be negative")
    return [slides[0]._replace(head=top, tail=bottom), slides[1]._replace(head=left, tail=right)]


def _groups(call: Call, inputs: int, weights: Shape) -> int:
    """`weights` is [O, KH, KW, C / groups]."""
    groups = call.integer("group", default=call.integer("groups", default=1))
    if groups < 1 or groups > max(1, inputs) or inputs % groups or weights[0] % groups:
        raise InvalidOpError(f"{inputs} and {weights[0]} channels do not make {groups} groups")
    if inputs != groups * weights[3]:
        raise InvalidOpError(f"the input has {inputs} channels, but the weights have {groups * weights[3]}")
    return groups


def _by_group(b: Builder, seen: Tensor, groups: int) -> Tensor:
    """Windows as matrices: [groups, N * OH * OW, KH * KW * C / groups]."""
    rows, taps, channels = math.prod(seen.shape[:3]), math.prod(seen.shape[3:5]), seen.shape[5] // groups
    split = b.transpose(b.reshape(seen, (rows, taps, groups, channels)), (2, 0, 1, 3))
    return b.reshape(split, (groups, rows, taps * channels))


def _convolve(b: Builder, seen: Tensor, weights: Tensor) -> Tensor:
    """Of windows, and weights [groups, KH, KW, C / groups, O / groups]."""
    groups, tall, wide, inputs, outputs = weights.shape
    if inputs == outputs == 1:  # depthwise: the channels lie side by side in a vector
        taps = b.transpose(b.reshape(weights, (groups, tall, wide)), (1, 2, 0))
        sums = b.reduce("ReduceSum", b.apply("Mul", b.widen(seen), b.widen(taps)), (3, 4))
    else:
        matrices = b.reshape(weights, (groups, tall * wide * inputs, outputs))
        sums = b.transpose(b.matmul(_by_group(b, seen, groups), matrices), (1, 0, 2))
    return b.reshape(sums, (*seen.shape[:3], groups * outputs))


def _split_outputs(b: Builder, weights: Tensor, groups: int) -> Tensor:
    return b.reshape(weights, (groups, weights.shape[0] // groups, *weights.shape[1:]))


def _keeps_weights_in_place(call: Call, weights: Shape, pixels: int, groups: int) -> bool:
    """Deep in a network the weights outweigh the windows, so the windows are put in the weights' order instead."""
    is_large = math.prod(weights) >= _LARGE_WEIGHTS and hint(pixels) <= 2 * weights[0]
    is_large = is_large and not call.flag("has_packed_weights")  # those lie in the windows' order
    return is_large and groups == 1 and 1 < weights[1] * weights[2] <= _MOST_TAPS and not is_channels_last(call)


def _by_channel(b: Builder, x: Tensor, rows: int) -> Tensor:
    """[..., KH, KW, C] as [rows, C * KH * KW]."""
    taps, channels = math.prod(x.shape[-3:-1]), x.shape[-1]
    return b.reshape(b.transpose(b.reshape(x, (rows, taps, channels)), (0, 2, 1)), (rows, channels * taps))


@_convolution("Conv2D")
def _conv2d(call: Call) -> Tensor:
    b, x, weights = call.b, image(call, 0), image(call, 1)
    slides, groups = _slides(call, x.shape, weights.shape[1:3]), _groups(call, x.shape[3], weights.shape)
    seen, outputs = windows(b, b.widen(x), slides), weights.shape[0]
    if _keeps_weights_in_place(call, weights.shape, pixels := math.prod(seen.shape[:3]), groups):
        product = b.matmul(_by_channel(b, seen, pixels), b.swap_last_axes(_by_channel(b, weights, outputs)))
        result = b.reshape(product, (*seen.shape[:3], outputs))
    else:
        result = _convolve(b, seen, b.transpose(_split_outputs(b, weights, groups), (0, 2, 3, 4, 1)))
    if len(call.op.inputs) > 2:
        bias = call.tensor(2)
        result = b.apply("Add", result, b.reshape(bias, (bias.size,)))
    return as_written(call, result)


@_convolution("Conv2DBackpropInput", "Conv2DTranspose")
def _input_gradient(call: Call) -> Tensor:
    b, dy, weights = call.b, call.b.widen(image(call, 0)), image(call, 1)
    shape = image_shape(call, call.shape if UNKNOWN in call.declared_shape[1:] else call.declared_shape)
    slides, groups = _slides(call, shape, weights.shape[1:3]), _groups(call, shape[3], weights.shape)
    if dy.shape[3] != weights.shape[0]:
        raise InvalidOpError(f"the gradient has {dy.shape[3]} channels, but the weights make {weights.shape[0]}")
    if groups == 1 and all(slide.span == slide.size == slide.stride and _fills(slide) for slide in slides):
        return as_written(call, _from_patches(b, dy, weights))
    if _keeps_weights_in_place(call, weights.shape, math.prod(dy.shape[:3]), groups):
        return as_written(call, _from_each_tap(b, dy, weights, slides))
    taps = b.transpose(_split_outputs(b, weights, groups), (0, 2, 3, 1, 4))

    def total(seen: Sequence[Tensor], rows: range, columns: range) -> Tensor:
        return _convolve(b, seen[0], b.take(b.take(taps, 1, rows), 2, columns))

    return as_written(call, spread_back(b, [dy], slides, shape[3], total))


def _from_each_tap(b: Builder, dy: Tensor, weights: Tensor, slides: Sequence[Slide]) -> Tensor:
    """One product gives every window's gradient. Each pixel then sums those of the taps that saw it."""
    (outputs, tall, wide, channels), pixels = weights.shape, math.prod(dy.shape[:3])
    product = b.matmul(b.reshape(dy, (pixels, outputs)), _by_channel(b, weights, outputs))
    by_tap = b.transpose(b.reshape(product, (pixels, channels, tall * wide)), (0, 2, 1))

    def total(seen: Sequence[Tensor], rows: range, columns: range) -> Tensor:
        parts = (
            b.slice(seen[0], [None, None, None, range(i, i + 1), range(j, j + 1), range(start, start + channels)])
            for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns))
            for start in [(row * wide + column) * channels]
        )
        return b.reshape(functools.reduce(functools.partial(b.apply, "Add"), parts), (*seen[0].shape[:3], channels))

    return spread_back(b, [b.reshape(by_tap, (*dy.shape[:3], tall * wide * channels))], slides, channels, total)


def _fills(slide: Slide) -> bool:
    return slide.head == slide.tail == 0 and slide.extent % slide.stride == 0


def _from_patches(b: Builder, dy: Tensor, weights: Tensor) -> Tensor:
    """Windows that tile the image need one product, however large the stride."""
    (batch, down, across, outputs), (_, tall, wide, channels) = dy.shape, weights.shape
    patches = b.matmul(
        b.reshape(dy, (batch * down * across, outputs)), b.reshape(weights, (outputs, tall * wide * channels))
    )
    pixels = b.transpose(b.reshape(patches, (batch, down, across, tall, wide, channels)), (0, 1, 3, 2, 4, 5))
    return b.reshape(pixels, (batch, down * tall, across * wide, channels))


@_convolution("Conv2DBackpropFilter")
def _weight_gradient(call: Call) -> Tensor:
    b, dy, x, shape = call.b, call.b.widen(image(call, 0)), image(call, 1), image_shape(call, call.shape)
    (outputs, tall, wide, inputs), groups = shape, _groups(call, x.shape[3], shape)
    seen = windows(b, b.widen(x), _slides(call, x.shape, (tall, wide)))
    if not b.can_match(dy.shape, (*seen.shape[:3], outputs)):
        raise InvalidOpError(f"a gradient of {list(call.op.inputs[0].shape)} does not fit the window's positions")
    dy = b.reshape(dy, (*seen.shape[:3], outputs))
    if _keeps_weights_in_place(call, shape, pixels := math.prod(dy.shape[:3]), groups):
        product = b.matmul(b.swap_last_axes(b.reshape(dy, (pixels, outputs))), _by_channel(b, seen, pixels))
        return b.reshape(product, (outputs, inputs, tall, wide))
    if inputs == 1 and outputs == groups:
        products = b.apply("Mul", seen, b.reshape(dy, (*dy.shape[:3], 1, 1, outputs)))
        sums = b.transpose(b.reduce("ReduceSum", products, (0, 1, 2)), (0, 1, 2, 5, 3, 4))
    else:
        slopes = b.transpose(b.reshape(dy, (math.prod(dy.shape[:3]), groups, outputs // groups)), (1, 0, 2))
        sums = b.swap_last_axes(b.matmul(b.swap_last_axes(_by_group(b, seen, groups)), slopes))
    return as_written(call, b.reshape(sums, shape))
