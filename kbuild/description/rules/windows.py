"""What convolutions and pooling share: a window that slides over an image, with the channels last."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.description.builder import Builder
from kbuild.description.dtypes import Number
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import CHANNELS_FIRST, CHANNELS_LAST, Shape, Tensor
from kbuild.description.rules.call import Call
from kbuild.description.sizes import as_extent, is_known

_MOST_PHASES = 64
NHWC = ("NHWC", 1)  # as a name, and as MindSpore numbers its formats


class Slide(NamedTuple):
    """How a window moves along one axis of an image."""

    extent: int  # of the image
    size: int
    stride: int
    dilation: int = 1
    head: int = 0  # padding
    tail: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def positions(self) -> int:
        count = (self.head + self.extent + self.tail - self.span) // self.stride + 1
        return max(0, count) if is_known(count) or self.stride > 1 else as_extent(count)

    def padded_to_keep_size(self) -> "Slide":
        """MindSpore's `same`."""
        total = max(0, (self.extent - 1) // self.stride * self.stride + self.span - self.extent)
        return self._replace(head=total // 2, tail=total - total // 2)


def slides_of(image: Shape, window: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> list[Slide]:
    if min(*window, *strides, *dilations) < 1:
        raise InvalidOpError("strides, dilations and the window must be at least 1")
    return [Slide(*fields) for fields in zip(image[1:3], window, strides, dilations)]


def is_channels_last(call: Call) -> bool:
    """The operands' own format decides, since MindSpore turns them without changing an op's attribute."""
    is_last = call.op.inputs[0].format == "NHWC"
    if not is_last and (call.attribute("format") in NHWC or call.attribute("data_format") in NHWC):
        raise UnsupportedOpError("has the format NHWC, but its operands do not")
    return is_last


def image_shape(call: Call, shape: Shape) -> Shape:
    if len(shape) != 4:
        raise UnsupportedOpError("is defined only on tensors of rank 4")
    return shape if is_channels_last(call) else tuple(shape[axis] for axis in CHANNELS_LAST)


def image(call: Call, position: int) -> Tensor:
    """An operand as [N, H, W, C]."""
    x = call.tensor(position)
    image_shape(call, x.shape)
    return x if is_channels_last(call) else call.b.transpose(x, CHANNELS_LAST)


def as_written(call: Call, x: Tensor) -> Tensor:
    """A result of [N, H, W, C], in the layout of the op's operands."""
    return x if is_channels_last(call) else call.b.transpose(x, CHANNELS_FIRST)


def height_and_width(call: Call, name: str, position: int | None = None) -> Shape:
    values = call.integers(name, position, default=1)
    if len(values) not in (1, 2, 4):
        raise InvalidOpError(f"{name!r} must hold 1, 2 or 4 integers")
    return tuple((values * 2)[-2:])


def windows(b: Builder, x: Tensor, slides: Sequence[Slide], filler: Number = 0) -> Tensor:
    """[N, OH, OW, KH, KW, C]."""
    down, across = slides
    padded = b.pad(x, (0, down.head, across.head, 0), (0, down.tail, across.tail, 0), filler)
    counts, sizes = (down.positions, across.positions), (down.size, across.size)
    return b.windows(padded, counts, sizes, (down.stride, across.stride), (down.dilation, across.dilation))


class _Phase(NamedTuple):
    """Every `stride`-th pixel along an axis is reached by the same taps of the window."""

    taps: range  # in the order of the positions that they come from
    first: int  # the window's position from which the first tap reaches the first pixel; it may be outside
    gap: int  # between the positions of neighbouring taps


def _phases(slide: Slide) -> list[_Phase]:
    common, phases = math.gcd(slide.stride, slide.dilation), []
    for pixel in range(slide.head, slide.head + slide.stride):
        last_taps = range(slide.size - 1, max(-1, slide.size - 1 - slide.stride), -1)
        last = next((tap for tap in last_taps if (pixel - tap * slide.dilation) % slide.stride == 0), -1)
        first = (pixel - last * slide.dilation) // slide.stride if last >= 0 else 0
        phases.append(_Phase(range(last, -1, -slide.stride // common), first, slide.dilation // common))
    return phases


Gathering = Callable[[Sequence[Tensor], range, range], Tensor]


def spread_back(
    b: Builder, sources: Sequence[Tensor], slides: Sequence[Slide], channels: int, total: Gathering
) -> Tensor:
    """A gradient: each pixel gathers from the positions of the window that covered it.

    `sources` are [N, OH, OW, any], and are 0 outside. `total(seen, rows, columns)` gets for each source the values
    [N, Y, X, len(rows), len(columns), any] that reach some pixels through these taps, and gives [N, Y, X, channels].
    """
    if any(source.shape[1:3] != tuple(slide.positions for slide in slides) for source in sources):
        raise InvalidOpError(f"a gradient of {list(sources[0].shape)} does not fit the window's positions")
    if slides[0].stride * slides[1].stride > _MOST_PHASES:
        raise UnsupportedOpError(f"is not defined for strides whose product is over {_MOST_PHASES}")
    batch, counts = sources[0].shape[0], [-(-slide.extent // slide.stride) for slide in slides]
    phases = [_phases(slide) for slide in slides]
    heads = [max(0, *(-phase.first for phase in axis)) for axis in phases]
    ends = [max(x.first + max(0, len(x.taps) - 1) * x.gap + count for x in axis) for axis, count in zip(phases, counts)]
    tails = [max(0, end - slide.positions) for end, slide in zip(ends, slides)]
    padded = [b.pad(source, (0, *heads, 0), (0, *tails, 0)) for source in sources]

    def seen(x: Tensor, down: _Phase, across: _Phase) -> Tensor:
        rows, columns = range(heads[0] + down.first, x.shape[1]), range(heads[1] + across.first, x.shape[2])
        x = b.slice(x, [None, rows, columns, None])
        return b.windows(x, counts, (len(down.taps), len(across.taps)), (1, 1), (down.gap, across.gap))

    def pixels(down: _Phase, across: _Phase) -> Tensor:
        if not down.taps or not across.taps:
            return b.full((batch, *counts, channels), 0, sources[0].dtype)
        return total([seen(x, down, across) for x in padded], down.taps, across.taps)

    joined = b.concat([pixels(down, across) for down in phases[0] for across in phases[1]], 0)
    by_phase = b.reshape(joined, (len(phases[0]), len(phases[1]), batch, *counts, channels))
    sides = [count * slide.stride for count, slide in zip(counts, slides)]
    whole = b.reshape(b.transpose(by_phase, (2, 3, 0, 4, 1, 5)), (batch, *sides, channels))
    return b.slice(whole, [None, *(range(slide.extent) for slide in slides), None])
