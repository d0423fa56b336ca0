"""Pooling and its gradients."""

from collections.abc import Sequence

from kbuild.description.builder import Builder
from kbuild.description.dtypes import INT32, DType
from kbuild.description.errors import UnsupportedOpError
from kbuild.description.graph import Shape, Tensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.formula import lowest
from kbuild.description.rules.windows import (
    Slide,
    as_written,
    height_and_width,
    image,
    slides_of,
    spread_back,
    windows,
)

_SAME, _VALID = ("same", "SAME", 1), ("valid", "VALID", 2)
_WINDOW = (3, 4)  # the axes of its taps


def _slides(call: Call, shape: Shape, first: int) -> list[Slide]:
    """`first` is the position of the first parameter, where they are operands."""
    size, strides = height_and_width(call, "kernel_size", first), height_and_width(call, "strides", first + 1)
    slides, mode = slides_of(shape, size, strides, (1, 1)), call.parameter("pad_mode", first + 2, "valid")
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


def _greatest(b: Builder, x: Tensor, slides: Sequence[Slide]) -> tuple[Tensor, Tensor]:
    """The windows, and the greatest of each. MindSpore starts from the lowest finite value, and passes over NaN."""
    seen = windows(b, x, slides, float("-inf"))
    return seen, _over_window(b, "ReduceMax", b.apply("Maximum", seen, lowest(x.dtype)))


@rule("MaxPool")
def _max_pool(call: Call) -> Tensor:
    x = _floats(call, 0)
    return as_written(call, _greatest(call.b, x, _slides(call, x.shape, 1))[1])


@rule("MaxPoolGrad")
def _max_pool_gradient(call: Call) -> Tensor:
    """The first of a window's greatest elements takes all of its gradient."""
    b, x, dy = call.b, _floats(call, 0), _floats(call, 2)
    slides = _slides(call, x.shape, 3)
    (seen, greatest), (tall, wide) = _greatest(b, x, slides), (slide.size for slide in slides)
    numbers = b.reshape(b.iota((tall * wide,), 0, INT32), (tall, wide, 1))
    is_greatest = b.apply("Equal", seen, b.reshape(greatest, (*seen.shape[:3], 1, 1, seen.shape[5])))
    winners = _over_window(b, "ReduceMin", b.select(is_greatest, numbers, tall * wide))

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


@rule("AvgPool")
def _average_pool(call: Call) -> Tensor:
    b, x = call.b, _floats(call, 0)
    slides = _slides(call, x.shape, 1)
    sums = _over_window(b, "ReduceSum", windows(b, x, slides))
    return as_written(call, b.apply("Div", sums, _pixel_counts(b, slides, x.dtype)))


@rule("AvgPoolGrad")
def _average_pool_gradient(call: Call) -> Tensor:
    b, shape, dy = call.b, image(call, 0).shape, _floats(call, 2)
    slides = _slides(call, shape, 3)
    shares = b.apply("Div", dy, _pixel_counts(b, slides, dy.dtype))
    if all(slide.size == slide.extent and slide.positions == 1 and not slide.head for slide in slides):
        return as_written(call, b.broadcast(shares, shape))
    return as_written(
        call, spread_back(b, [shares], slides, shape[3], lambda seen, *_: _over_window(b, "ReduceSum", seen[0]))
    )
