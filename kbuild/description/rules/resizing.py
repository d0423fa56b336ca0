"""Resizing images, and its gradients. Each axis is resampled by itself, from a table of taps."""

import functools
import math

from kbuild.description.builder import Builder, with_extent
from kbuild.description.dtypes import FLOAT32, INT32, convert
from kbuild.description.errors import UnsupportedOpError
from kbuild.description.graph import Tensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.windows import as_written, image, image_shape
from kbuild.description.sizes import UnknownSizeError, is_known

_MOST_TAPS, _LONGEST_AXIS = 16, 1 << 14
_Taps = list[list[tuple[int, float]]]  # for each position of the result: where it reads, and with what weight


def _single(number: float) -> float:
    """MindSpore works positions out in float32, and near a whole number that decides the pixel."""
    return convert(number, FLOAT32)


def _taps(call: Call, source: int, target: int) -> _Taps:
    aligns, is_centred = call.flag("align_corners"), call.flag("half_pixel_centers")
    scale = _single((source - 1) / (target - 1) if aligns and target > 1 else source / target)
    places = [_single((position + is_centred / 2) * scale) for position in range(target)]
    if "Nearest" in call.op.name:
        return [[(min(math.floor(x + aligns / 2), source - 1), 1.0)] for x in places]
    places = [_single(x - is_centred / 2) for x in places]
    return [[(max(math.floor(x), 0), 1 - x % 1), (min(math.ceil(x), source - 1), x % 1)] for x in places]


def _turned(taps: _Taps, source: int) -> _Taps:
    turned: _Taps = [[] for _ in range(source)]
    for position, some in enumerate(taps):
        for read, weight in some:
            turned[read].append((position, weight))
    return turned


def _resampled(b: Builder, x: Tensor, axis: int, taps: _Taps) -> Tensor:
    if max(map(len, taps)) > _MOST_TAPS:
        raise UnsupportedOpError(f"has more than {_MOST_TAPS} taps for a pixel")
    terms = []
    for number in range(max(map(len, taps))):
        reads, weights = zip(*(some[number] if number < len(some) else (-1, 0.0) for some in taps))  # -1 reads 0
        picked = b.gather(x, b.constant(reads, INT32, (len(taps),)), axis)
        terms.append(b.apply("Mul", picked, b.constant(weights, x.dtype, with_extent((1,) * 4, axis, len(taps)))))
    return functools.reduce(functools.partial(b.apply, "Add"), terms)


@rule(
    "ResizeBilinearV2",
    "ResizeBilinearGrad",
    "ResizeNearestNeighborV2",
    "ResizeNearestNeighborV2Grad",
    reads="align_corners half_pixel_centers format data_format",
)
def _resize(call: Call) -> Tensor:
    x, shape, is_gradient = image(call, 0), image_shape(call, call.shape), call.op.name.endswith("Grad")
    if not is_known(*x.shape[1:], *shape[1:]):
        raise UnknownSizeError
    if x.dtype != FLOAT32 or not all(0 < extent <= _LONGEST_AXIS for extent in (*x.shape[1:3], *shape[1:3])):
        raise UnsupportedOpError(f"is defined only on float32, with sides from 1 to {_LONGEST_AXIS}")
    if x.shape == shape:
        return call.tensor(0)
    for axis in (1, 2) if is_gradient else (2, 1):
        given, wanted = x.shape[axis], shape[axis]
        taps = _turned(_taps(call, wanted, given), wanted) if is_gradient else _taps(call, given, wanted)
        x = _resampled(call.b, x, axis, taps)
    return as_written(call, x)
