"""Slices, and their gradient."""

import functools
import itertools
import math
from typing import NamedTuple

from kbuild.description.builder import Builder, Pick, Span, as_indices, every, with_extent
from kbuild.description.dtypes import INT32, INT64
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import UNKNOWN, Shape, Tensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.sizes import UnknownSizeError, is_known, surely_at_least

_OPEN_END = 2**31 - 1  # MindSpore writes this, or more, for the end of an axis whose size it does not know
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
_BOUNDS = " ".join(("begin", "end", "strides", *_MASKS))


class _Cut(NamedTuple):
    """How a strided slice treats one axis."""

    entry: int  # of its begins, ends and strides
    is_open_at_begin: int
    is_open_at_end: int
    shrinks: int


def _cuts(call: Call, first_mask: int, entries: int, shape: Shape) -> tuple[dict[int, _Cut], list[int | None]]:
    """The cuts by axis, and the axis that each of the result's comes from."""
    masks = [call.integer(name, position, 0) for position, name in enumerate(_MASKS, first_mask)]
    bits = [[mask >> entry & 1 for mask in masks] for entry in range(entries)]
    named_axes = sum(not (ellipsis or new_axis) for _, _, ellipsis, new_axis, _ in bits)
    if named_axes > len(shape) or sum(entry[2] for entry in bits) > 1:
        raise InvalidOpError(f"slices more axes than {list(shape)} has")
    cuts: dict[int, _Cut] = {}
    kept: list[int | None] = []
    axis = 0
    for entry, (open_begin, open_end, ellipsis, new_axis, shrink) in enumerate(bits):
        if ellipsis:
            kept += range(axis, axis := axis + len(shape) - named_axes)
        elif new_axis:
            kept.append(None)
        else:
            # Where a shrunk axis is also open, MindSpore's slice takes position 0, but its gradient keeps to `begin`.
            keeps_begin = shrink and call.op.name == "StridedSliceGrad"
            cuts[axis] = _Cut(entry, 0 if keeps_begin else open_begin, open_end, shrink)
            kept += [] if shrink else [axis]
            axis += 1
    return cuts, [*kept, *range(axis, len(shape))]


def _constant_picks(call: Call, first: int, shape: Shape) -> tuple[list[Pick], list[int | None]]:
    """`first` is the position of the begins."""
    begins, ends, steps = (call.integers(name, n) for n, name in enumerate(("begin", "end", "strides"), first))
    if not len(begins) == len(ends) == len(steps) or 0 in steps:
        raise InvalidOpError("'begin', 'end' and 'strides' must be of one length, and no stride may be 0")
    cuts, kept = _cuts(call, first + 3, len(begins), shape)
    picks = [every(extent) for extent in shape]
    for axis, cut in cuts.items():
        begin = None if cut.is_open_at_begin else begins[cut.entry]
        end = None if cut.is_open_at_end else ends[cut.entry]
        if cut.shrinks:
            start = 0 if begin is None else begin + shape[axis] * (begin < 0)
            bounds = slice(start, start + 1, 1)
            is_named = call.translation.names and not is_known(start, shape[axis])
            picks[axis] = _span(call.b, shape[axis], bounds) if is_named else range(start, start + 1)
        elif call.translation.names and not is_known(shape[axis], begin, end) and steps[cut.entry] == 1:
            picks[axis] = _span(call.b, shape[axis], slice(begin, end, 1))
        else:
            picks[axis] = _picked(shape[axis], slice(begin, end, steps[cut.entry]))
    return picks, kept


@rule("StridedSlice", "StridedSliceV2", reads=_BOUNDS)
def _strided_slice(call: Call) -> Tensor:
    x = call.tensor(0)
    picks, kept = _constant_picks(call, 1, x.shape)
    sliced = call.b.slice(x, picks)
    if UNKNOWN not in call.declared_shape:
        return sliced
    return call.b.reshape(sliced, tuple(1 if axis is None else sliced.shape[axis] for axis in kept))


def _picked(extent: int, bounds: slice) -> Pick:
    """An unknown axis can only be kept whole."""
    is_whole = not bounds.start and bounds.step == 1 and (bounds.stop is None or bounds.stop >= _OPEN_END)
    return None if is_whole and not is_known(extent) else range(extent)[bounds]


def _span(b: Builder, extent: int, bounds: slice) -> Span:
    """Python would cut a bound that is past the end. Here the sizes must leave room for it."""
    start, stop = bounds.start or 0, bounds.stop
    stop = extent if stop is None or (is_known(stop) and stop >= _OPEN_END) else stop
    for back in (-bound for bound in (start, stop) if bound < 0):
        b.can_fit(back, extent)
    start, stop = (bound + extent if bound < 0 else bound for bound in (start, stop))
    if not b.can_fit(stop, extent) or not b.can_fit(start + 1, stop):
        raise UnknownSizeError
    return Span(start, stop - start)


@rule("Slice", reads="begin size")
def _slice(call: Call) -> Tensor:
    x, begins, sizes = call.tensor(0), call.integers("begin", 1), call.integers("size", 2)
    bounds = zip(begins, sizes, x.shape)

    def pick(begin: int, size: int, extent: int) -> Pick:
        stop = extent if size == -1 else begin + size
        if call.translation.names and not is_known(stop, extent):
            return _span(call.b, extent, slice(begin, stop))
        return every(extent) if (begin, size) == (0, -1) else range(begin, stop)

    return call.b.slice(x, list(itertools.starmap(pick, bounds)))


@rule("StridedSliceGrad", reads=_BOUNDS)
def _strided_slice_gradient(call: Call) -> Tensor:
    """The pass sends bounds of several entries as inputs, not as constants. Then each element looks up its own."""
    b, dy, shape = call.b, call.tensor(0), call.declared_shape
    if UNKNOWN in shape or not (is_known(*dy.shape) or call.translation.names):
        raise UnknownSizeError
    begins, steps = (b.cast(as_indices(call.tensor(position)), INT64) for position in (2, 4))
    if begins.shape != steps.shape or len(steps.shape) != 1:
        raise InvalidOpError("'begin' and 'strides' must be lists of one length")
    cuts, kept = _cuts(call, 5, steps.size, shape)
    if len(kept or [None]) != len(dy.shape):
        raise UnsupportedOpError(f"cannot take {list(dy.shape)} for such a slice of {list(shape)}")
    extents = dict(zip(kept, dy.shape))
    dy = b.reshape(dy, tuple(extents.get(axis, 1) if axis in cuts else n for axis, n in enumerate(shape)))
    if not dy.size or not math.prod(shape):
        return b.full(shape, 0, dy.dtype)
    if is_known(*shape, *dy.shape) and all(x.value is not None for x in call.op.inputs[2:5]):
        picks = [pick if isinstance(pick, range) else range(0) for pick in _constant_picks(call, 2, shape)[0]]
        if any(len(x) != n or not 0 <= x[0] < extent for x, n, extent in zip(picks, dy.shape, shape)):
            raise InvalidOpError(f"its bounds do not pick {list(dy.shape)} out of {list(shape)}")
        if all(pick.step == 1 or len(pick) == 1 for pick in picks):
            return b.pad(dy, [pick[0] for pick in picks], [n - 1 - pick[-1] for pick, n in zip(picks, shape)])
    places = {}
    for axis, cut in cuts.items():
        if not is_known(shape[axis]) and dy.shape[axis] == shape[axis] and call.integers("strides", 4)[cut.entry] == 1:
            continue  # it is kept whole
        begin, step = (b.take(x, 0, range(cut.entry, cut.entry + 1)) for x in (begins, steps))
        places[axis] = _places(b, shape[axis], cut, begin, step)
    return _spread(b, dy, shape, places)


def _places(b: Builder, extent: int, cut: _Cut, begin: Tensor, step: Tensor) -> Tensor:
    """For each position along an axis, where the slice has it, if the slice were to go on. Negative if it has not."""
    start = b.select(b.apply("Less", begin, 0), b.apply("Add", begin, extent), begin)
    if cut.is_open_at_begin:
        start = b.select(b.apply("Less", step, 0), b.constant([extent - 1], INT64), 0)
    distance = b.apply("Sub", b.iota((extent,), 0, INT64), b.apply("Minimum", b.apply("Maximum", start, 0), extent - 1))
    if cut.shrinks:
        return distance
    place = b.apply("Div", distance, step)
    return b.select(b.apply("Equal", b.apply("Mul", place, step), distance), place, -1)


def _spread(b: Builder, dy: Tensor, shape: Shape, places: dict[int, Tensor]) -> Tensor:
    """An axis that keeps one position needs only a mask. The others are looked up together."""
    masks, indices = [], []
    several = [axis for axis in places if dy.shape[axis] != 1]
    first, stop = (several[0], several[-1] + 1) if several else (0, 0)
    size = math.prod(dy.shape[first:stop])
    dtype = INT32 if surely_at_least(2**31 - 1, size * len(shape)) else INT64
    for axis, extent in enumerate(shape):
        if first <= axis < stop:
            place = places.get(axis) or b.iota((extent,), 0, INT64)
            is_inside = b.apply("And", b.apply("GreaterEqual", place, 0), b.apply("Less", place, dy.shape[axis]))
            index = b.select(is_inside, b.apply("Mul", place, math.prod(dy.shape[axis + 1 : stop])), -size)
            indices.append(b.reshape(b.cast(index, dtype), with_extent((1,) * (stop - first), axis - first, extent)))
        elif axis in places and extent != 1:
            masks.append(b.reshape(b.apply("Equal", places[axis], 0), with_extent((1,) * len(shape), axis, extent)))
    if indices:
        flat = b.reshape(dy, (*dy.shape[:first], size, *dy.shape[stop:]))
        dy = b.gather(flat, functools.reduce(functools.partial(b.apply, "Add"), indices), first)
    for mask in masks:
        dy = b.select(mask, dy, 0)
    return dy
