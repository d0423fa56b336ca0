"""Strided layouts, and the affine addresses that loops get from them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.description.sizes import differs, divides, hint, is_known, split, surely_at_least


def dense_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


def broadcast_strides(source: Sequence[int], shape: Sequence[int]) -> list[int]:
    """An unknown extent that meets another may turn out to be a 1, so its stride depends on the call."""
    axes = zip(source, shape[len(shape) - len(source) :], dense_strides(source))
    own = [stride * (extent != 1 if extent == wanted else differs(extent, 1)) for extent, wanted, stride in axes]
    return [0] * (len(shape) - len(source)) + own


def outer_extents(extents: Sequence[int], parts: int) -> list[int] | None:
    """How much of each of the first axes it takes to cut a space into equal parts; None if no cut is that regular."""
    taken = []
    for extent in extents:
        if parts == 1:
            break
        if not divides(parts, extent) and not divides(extent, parts):
            return None
        taken.append(parts if divides(parts, extent) else extent)
        parts //= taken[-1]
    return taken if parts == 1 else None


class Access(NamedTuple):
    """Element `offset + sum(stride * index)`, over the dimensions of a loop nest."""

    offset: int
    strides: tuple[int, ...]

    @property
    def likely(self) -> "Access":
        return Access(hint(self.offset), tuple(map(hint, self.strides)))


class SplitNeededError(Exception):
    """An address is affine only once `dim` is two loops, the inner of this extent."""

    def __init__(self, dim: int, inner: int) -> None:
        self.dim, self.inner = dim, inner


class Layout(NamedTuple):
    """Where each element of a row-major tensor lies in another flat tensor."""

    axes: tuple[tuple[int, int], ...]  # extent and stride; no extent is 1, and no two neighbours could be one axis
    offset: int = 0

    @staticmethod
    def of(shape: Iterable[int], strides: Iterable[int], offset: int = 0) -> "Layout":
        axes: list[tuple[int, int]] = []
        for extent, stride in zip(shape, strides):
            if extent != 1:
                outer = axes.pop()[0] if axes and axes[-1][1] == extent * stride else 1
                axes.append((outer * extent, stride))
        return Layout(tuple(axes), offset)

    @staticmethod
    def dense(size: int, offset: int = 0) -> "Layout":
        return Layout(((size, 1),) if size != 1 else (), offset)

    @property
    def size(self) -> int:
        return math.prod(extent for extent, _ in self.axes)

    @property
    def last_stride(self) -> int:
        return self.axes[-1][1] if self.axes else 0

    @property
    def likely(self) -> "Layout":
        """With a guess in the place of each unknown size."""
        return Layout(tuple((hint(extent), hint(stride)) for extent, stride in self.axes), hint(self.offset))

    def cut(self, parts: int) -> tuple["Layout", "Layout"]:
        """Where each of so many equal parts starts, and the layout of the first. `outer_extents` must allow it."""
        extents, strides = [extent for extent, _ in self.axes], [stride for _, stride in self.axes]
        taken = outer_extents(extents, parts)
        assert taken is not None
        for axis, count in enumerate(taken):
            extents[axis] //= count
        starts = Layout.of(taken, (extent * stride for extent, stride in zip(extents, strides)))
        return starts, Layout.of(extents, strides, self.offset)

    def follow(self, access: Access, extents: Sequence[int]) -> Access | None:
        """Maps an access to the tensor into one to what it lies in; None if that is not affine.

        It is affine when no loop carries from one axis into the next. Raises `SplitNeededError` if a split would help.
        """
        if len(self.axes) < 2:
            step = self.axes[0][1] if self.axes else 0
            return Access(self.offset + access.offset * step, tuple(stride * step for stride in access.strides))
        offset, strides = self.offset, [0] * len(extents)
        position, rests = access.offset, [abs(stride) for stride in access.strides]
        for extent, step in reversed(self.axes):
            position, start = split(position, extent)
            offset += start * step
            least = greatest = start
            for dim, count in enumerate(extents):
                rests[dim], digit = split(rests[dim], extent)
                if not digit:
                    continue
                inner, left_over = split(extent, digit)
                if not left_over and count != inner and divides(inner, count):
                    raise SplitNeededError(dim, inner)
                if access.strides[dim] != abs(access.strides[dim]):
                    least -= digit * (count - 1)
                    strides[dim] -= digit * step
                else:  # an index that may be broadcast along this very axis stays within it
                    greatest += (
                        extent - 1 if not is_known(digit) and digit == differs(extent, 1) else digit * (count - 1)
                    )
                    strides[dim] += digit * step
            if not (surely_at_least(least, 0) and surely_at_least(extent - 1, greatest)):
                return None
        return Access(offset, tuple(strides))
