"""Pooling and its gradients."""

import functools
import itertools
import math
from collections.abc import Sequence

from kbuild.description.builder import Builder
from kbuild.description.dtypes import FLOAT32, INT32, DType
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import CHANNELS_FIRST, CHANNELS_LAST, UNKNOWN, Shape, Tensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.formula import lowest
from kbuild.description.rules.windows import (
    NHWC,
    Slide,
    as_written,
    height_and_width,
    image,
    is_channels_last,
    slides_of,
    spread_back,
    windows,
)
from kbuild.description.sizes import UnknownSizeError, is_known

_SAME, _VALID = ("same", "SAME", 1), ("valid", "VALID", 2)
_WINDOW = (3, 4)  # the axes of its taps
_MOST_UNEVEN_WINDOWS = 64
_LONGEST_ADAPTIVE_AXIS = 1 << 14
_MOST_UNROLLED_TAPS = 25
_pooling = functools.partial(rule, reads="kernel_size strides pad_mode format data_format")


def _slides(call: Call, shape: Shape, first: int) -> list[Slide]:
    """`first` is the position of the first parameter, where they are operands."""
    size, strides = height_and_width(call, "kernel_size", first), height_and_width(call, "strides", first + 1)
    slides, mode = slides_of(shape, size, strides, (1, 1)), call.parameter("pad_mode", first + 2, "valid")
    if (
        len(call.op.inputs) > first + 3
        and call.integer("data_format", first + 3) in NHWC
        and not is_channels_last(call)
    ):
        raise UnsupportedOpError("has the format NHWC, but its operands do not")
    if mode not in (*_SAME, *_VALID):
        raise UnsupportedOpError("is defined only with the pad modes 'same' and 'valid'")
    return [slide.padded_to_keep_size() for slide in slides] if mode in _SAME else slides


def _floats(call: Call, position: int) -> Tensor:
    x = image(call, position)
    if x.dtype.kind != "f":
        raise UnsupportedOpError(f"is not defined on {x.dtype}")
    return call.b.widen(x)


def _over_window(b: Builder, name: str, seen: Tensor) -> Tensor:
    return b.reshape(b.reduce(name, seen, _WINDOW), (*seen.shape[:3], seen.shape[5]))


def _tap_numbers(b: Builder, slides: Sequence[Slide]) -> Tensor:
    """[KH, KW, 1]."""
    tall, wide = (slide.size for slide in slides)
    return b.reshape(b.iota((tall * wide,), 0, INT32), (tall, wide, 1))


def _in_image(b: Builder, slides: Sequence[Slide]) -> Tensor | None:
    """Which taps of each window are no padding. None if there is no padding."""
    if not any(slide.head or slide.tail for slide in slides):
        return None
    return b.apply("Greater", windows(b, b.full((1, *(slide.extent for slide in slides), 1), 1, FLOAT32), slides), 0)


@_pooling("MaxPool")
def _max_pool(call: Call) -> Tensor:
    """MindSpore starts from the lowest finite value, and takes each tap in turn unless what it has is greater.

    So a NaN wins as the last tap, and anywhere else makes the search start again.
    """
    b, x = call.b, _floats(call, 0)
    slides = _slides(call, x.shape, 1)
    seen, in_image = windows(b, x, slides), _in_image(b, slides)
    if slides[0].size * slides[1].size > _MOST_UNROLLED_TAPS:
        return as_written(call, _greatest_since_nan(b, seen, in_image, _tap_numbers(b, slides)))
    greatest = b.constant([lowest(x.dtype)], x.dtype)
    for row, column in itertools.product(range(slides[0].size), range(slides[1].size)):
        tap = [None, None, None, range(row, row + 1), range(column, column + 1), None]
        greater = b.apply("Maximum", greatest, b.slice(seen, tap))
        greatest = b.select(b.slice(in_image, tap), greater, greatest) if in_image else greater
    return as_written(call, b.reshape(greatest, (*seen.shape[:3], seen.shape[5])))


def _greatest_since_nan(b: Builder, seen: Tensor, in_image: Tensor | None, numbers: Tensor) -> Tensor:
    """What `_max_pool` gives, by reductions."""
    last_nan = b.reduce("ReduceMax", b.select(b.apply("IsNan", seen), numbers, -1), _WINDOW)
    counts = b.apply("Greater", numbers, last_nan)
    counts = b.apply("And", counts, in_image) if in_image else counts
    greatest = b.reduce("ReduceMax", b.select(counts, seen, -math.inf), _WINDOW)
    # Of equals the last is taken, which shows in the sign of a zero.
    is_greatest, twice = b.apply("And", counts, b.apply("Equal", seen, greatest)), b.apply("Add", numbers, numbers)
    signed = b.apply("Add", twice, b.cast(b.apply("IsMinusZero", seen), INT32))
    last = b.reduce("ReduceMax", b.select(is_greatest, signed, -2), _WINDOW)
    zero = b.select(b.apply("Equal", b.apply("And", last, 1), 1), b.constant([-0.0], seen.dtype), 0)
    greatest = b.select(b.apply("Equal", greatest, 0), zero, greatest)
    since_nan = b.select(b.apply("Less", last, 0), math.nan, greatest)
    result = b.select(b.apply("Less", last_nan, 0), b.apply("Maximum", greatest, lowest(seen.dtype)), since_nan)
    return b.reshape(result, (*seen.shape[:3], seen.shape[5]))


@_pooling("MaxPoolGrad")
def _max_pool_gradient(call: Call) -> Tensor:
    """The first of a window's greatest numbers takes all of its gradient. If it has none, its first tap does."""
    b, x, dy = call.b, _floats(call, 0), _floats(call, 2)
    slides = _slides(call, x.shape, 3)
    seen, numbers = b.apply("Maximum", windows(b, x, slides, -math.inf), lowest(x.dtype)), _tap_numbers(b, slides)
    is_greatest = b.apply("Equal", seen, b.reduce("ReduceMax", seen, _WINDOW))
    winners = _over_window(b, "ReduceMin", b.select(is_greatest, numbers, numbers.size))

    def total(reaching: Sequence[Tensor], rows: range, columns: range) -> Tensor:
        won = b.apply("Equal", reaching[1], b.take(b.take(numbers, 0, rows), 1, columns))
        return _over_window(b, "ReduceSum", b.select(won, reaching[0], 0))

    return as_written(call, spread_back(b, [dy, winners], slides, x.shape[3], total))


def _pixel_counts(b: Builder, slides: Sequence[Slide], dtype: DType) -> Tensor:
    """Of each position of the window. Padding does not count."""
    if not any(slide.head or slide.tail for slide in slides):
        return b.constant([slides[0].size * slides[1].size], dtype)
    ones = b.full((1, *(slide.extent for slide in slides), 1), 1, dtype)
    return _over_window(b, "ReduceSum", windows(b, ones, slides))


@_pooling("AvgPool")
def _average_pool(call: Call) -> Tensor:
    b, x = call.b, _floats(call, 0)
    slides = _slides(call, x.shape, 1)
    sums = _over_window(b, "ReduceSum", windows(b, x, slides))
    return as_written(call, b.apply("Div", sums, _pixel_counts(b, slides, x.dtype)))


@_pooling("AvgPoolGrad")
def _average_pool_gradient(call: Call) -> Tensor:
    b, shape, dy = call.b, image(call, 0).shape, _floats(call, 2)
    slides = _slides(call, shape, 3)
    shares = b.apply("Div", dy, _pixel_counts(b, slides, dy.dtype))
    if all(slide.size == slide.extent and slide.positions == 1 and not slide.head for slide in slides):
        return as_written(call, b.broadcast(shares, shape))
    return as_written(
        call, spread_back(b, [shares], slides, shape[3], lambda seen, *_: _over_window(b, "ReduceSum", seen[0]))
    )


def _spans(extent: int, count: int) -> list[range]:
    """The windows of adaptive pooling along one axis. Unless they are equal, neighbours overlap."""
    return [range(n * extent // count, -(-(n + 1) * extent // count)) for n in range(count)]


def _adaptive(call: Call, large: Shape, small: Shape) -> Tensor:
    """Checks the shapes, and gives the number of pixels in each window."""
    if UNKNOWN in call.declared_shape or not is_known(*large[-2:], *small[-2:]):
        raise UnknownSizeError
    if len(large) < 2 or large[:-2] != small[:-2] or len(large) != len(small) or 0 in (*large[-2:], *small[-2:]):
        raise InvalidOpError(f"{list(large)} cannot be pooled to {list(small)}")
    if call.dtype.kind != "f":
        raise UnsupportedOpError(f"is not defined on {call.dtype}")
    if max(large[-2:]) > _LONGEST_ADAPTIVE_AXIS:
        raise UnsupportedOpError(f"takes at most {_LONGEST_ADAPTIVE_AXIS} pixels along an axis")
    if large[-2] % small[-2] == large[-1] % small[-1] == 0:
        return call.b.constant([math.prod(large[-2:]) // math.prod(small[-2:])], INT32)
    if max(small[-2:]) > _MOST_UNEVEN_WINDOWS:
        raise UnsupportedOpError(f"takes at most {_MOST_UNEVEN_WINDOWS} windows along an axis, unless they divide it")
    tall, wide = map(_spans, large[-2:], small[-2:])
    counts = [len(rows) * len(columns) for rows in tall for columns in wide]
    return call.b.constant(counts, INT32, small[-2:])


@rule("AdaptiveAvgPool2D", ignores="output_size")
def _adaptive_pool(call: Call) -> Tensor:
    b, x, shape = call.b, call.b.widen(call.tensor(0)), call.declared_shape
    counts, (height, width) = _adaptive(call, x.shape, shape), shape[-2:]
    if x.shape[-2] % height == x.shape[-1] % width == 0:
        blocks = (*shape[:-2], height, x.shape[-2] // height, width, x.shape[-1] // width)
        axes = (-2, -1) if height == width == 1 else (-3, -1)  # without a reshape, the channels can stay last
        x = b.reshape(b.reduce("ReduceSum", x if height == width == 1 else b.reshape(x, blocks), axes), shape)
    else:
        for axis in (len(shape) - 2, len(shape) - 1):
            spans = _spans(x.shape[axis], shape[axis])
            x = b.concat([b.reduce("ReduceSum", b.take(x, axis, span), [axis]) for span in spans], axis)
    return b.apply("Div", x, b.cast(counts, x.dtype))


@rule("AdaptiveAvgPool2DGrad")
def _adaptive_pool_gradient(call: Call) -> Tensor:
    b, dy, shape = call.b, call.b.widen(call.tensor(0)), call.declared_shape
    dx = b.apply("Div", dy, b.cast(_adaptive(call, shape, dy.shape), dy.dtype))
    for axis in (axis for axis in (len(shape) - 2, len(shape) - 1) if dy.shape[axis] > 1):
        windows_at: list[list[int]] = [[] for _ in range(shape[axis])]
        for number, span in enumerate(_spans(shape[axis], dy.shape[axis])):
            for position in span:
                windows_at[position].append(number)
        lookups = (b.constant(x, INT32, (shape[axis],)) for x in itertools.zip_longest(*windows_at, fillvalue=-1))
        dx = functools.reduce(functools.partial(b.apply, "Add"), [b.gather(dx, x, axis) for x in lookups])
    return b.broadcast(dx, shape)


def _padded_slides(call: Call, x: Tensor, window: str, pads: Sequence[int]) -> list[Slide]:
    """`pads` are for both sides of the height and the width. With `ceil_mode`, a last window may hang over further."""
    sizes, strides = (tuple((call.integers(name) * 2)[-2:]) for name in (window, "strides"))
    slides = [x._replace(head=n, tail=n) for x, n in zip(slides_of(x.shape, sizes, strides, (1, 1)), pads)]
    if not call.flag("ceil_mode"):
        return slides
    longer = (x._replace(tail=x.tail + x.stride - 1) for x in slides)
    return [x if (x.positions - 1) * x.stride < x.extent + x.head else short for x, short in zip(longer, slides)]


def _flat_image(call: Call, window: str, depth_padding: Sequence[int]) -> Tensor:
    """MindSpore's 2-D pooling layers pad by a 3-D op, on a depth of 1."""
    x, sizes = call.tensor(0), call.integers(window)
    if len(x.shape) != 5 or x.shape[2] != 1 or sizes[-3:-2] != [1] or any(depth_padding) or x.dtype.kind != "f":
        raise UnsupportedOpError("is defined only for floats, on a depth of 1")
    return call.b.transpose(call.b.reshape(x, (*x.shape[:2], *x.shape[3:])), CHANNELS_LAST)


def _with_depth(b: Builder, x: Tensor) -> Tensor:
    return b.reshape(b.transpose(x, CHANNELS_FIRST), (x.shape[0], x.shape[3], 1, *x.shape[1:3]))


@rule(
    "MaxPool3DWithArgmax",
    reads="ksize strides pads ceil_mode",
    ignores="argmax_type",
    fixed={"dilation": [1, 1, 1], "format": "NCDHW"},
)
def _padded_max_pool(call: Call) -> Tensor:
    """It gives only the first result."""
    b, pads = call.b, (call.integers("pads") * 3)[-3:]
    x = _flat_image(call, "ksize", pads[:1])
    seen = windows(b, x, _padded_slides(call, x, "ksize", pads[1:]), lowest(x.dtype))
    return _with_depth(b, _over_window(b, "ReduceMax", seen))


@rule(
    "MaxPoolWithArgmaxV2",
    reads="kernel_size strides pads ceil_mode format data_format",
    ignores="argmax_type",
    fixed={"dilation": [1, 1, 1, 1]},
)
def _functional_max_pool(call: Call) -> Tensor:
    """It gives only the first result."""
    b, x = call.b, _floats(call, 0)
    seen = windows(b, x, _padded_slides(call, x, "kernel_size", (call.integers("pads") * 2)[-2:]), lowest(x.dtype))
    return as_written(call, _over_window(b, "ReduceMax", seen))


@rule(
    "AvgPool3D",
    reads="kernel_size strides pad_list count_include_pad ceil_mode",
    ignores="pad",
    fixed={"pad_mode": "PAD", "divisor_override": 0, "format": "NCDHW"},
    signature=".",
)
def _padded_average_pool(call: Call) -> Tensor:
    b, pads = call.b, call.integers("pad_list")
    if len(pads) != 6 or pads[::2] != pads[1::2] or call.flag("ceil_mode"):
        raise UnsupportedOpError("is defined only for equal padding on both sides, and without 'ceil_mode'")
    x = b.widen(_flat_image(call, "kernel_size", pads[:2]))
    slides = _padded_slides(call, x, "kernel_size", pads[2::2])
    counted = [slide._replace(head=0, tail=0) for slide in slides] if call.flag("count_include_pad") else slides
    sums = _over_window(b, "ReduceSum", windows(b, x, slides))
    return _with_depth(b, b.apply("Div", sums, _pixel_counts(b, counted, x.dtype)))
