"""The values that a right kernel may give, and how much freedom it has."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kbuild.reference.arrays import Array


class Tolerance(NamedTuple):
    """How far from the exact result a right kernel may be, in ulps of the type that an op is computed in."""

    arithmetic: float  # of `Add`, `Sub`, `Mul`, `Div` and `Sqrt`; 0 asks for the correctly rounded result
    functions: float  # of `Exp`, `Log`, `Pow` and the like
    functions_at_zero: float  # a further error of theirs, in ulps of 1, however small the result
    sums: float  # the most that a `ReduceSum` may be off, however long, in ulps of the sum of its terms' magnitudes
    closeness: float  # not in ulps: a float32 or float64 is compared if it is known to this share of its scale


# For a compiler that computes each op as the graph has it, and sums in blocks.
BY_THE_GRAPH = Tolerance(arithmetic=0, functions=4, functions_at_zero=0, sums=32, closeness=1e-4)
# For one that may fuse and reorder arithmetic, sum in any order, and have rough functions, as AKG has.
REARRANGED = Tolerance(arithmetic=4, functions=4096, functions_at_zero=4, sums=2048, closeness=4e-4)
# For `native` under `--fast-math`.
FAST = Tolerance(arithmetic=4, functions=256, functions_at_zero=4, sums=32, closeness=2e-4)


class Bounds(NamedTuple):
    """Each element lies from `low` to `high`. Both are finite unless they are the same, or both NaN.

    Rounding keeps order, so an op on the bounds, rounded as a kernel rounds, bounds the kernel's result.
    """

    low: Array
    high: Array  # the very same object as `low` while the value is known bit for bit
    unknown: Array | None = None  # marks the elements that could be anything

    @property
    def is_exact(self) -> bool:
        return self.low is self.high and self.unknown is None

    @property
    def ends(self) -> tuple[Array, ...]:
        return (self.low,) if self.low is self.high else (self.low, self.high)

    def is_wide(self) -> Array:
        return np.asarray((self.low != self.high) & (self.low == self.low))

    def holds_zero(self) -> Array:
        return np.asarray((self.low <= 0) & (self.high >= 0))

    def magnitude(self) -> Array:
        return np.asarray(np.abs(self.low) if self.low is self.high else np.maximum(-self.low, self.high))


def exactly(x: Array) -> Bounds:
    return Bounds(x, x)


def any_of(masks: Iterable[Array | None]) -> Array | None:
    present = [mask for mask in masks if mask is not None]
    return functools.reduce(np.logical_or, present) if present else None


def settled(low: Array, high: Array, *doubts: Array | None) -> Bounds:
    """Builds `Bounds`. An element is unknown if a mask in `doubts` marks it, or its ends differ and one is infinite."""
    unknown = any_of(doubts)
    if low.dtype.kind == "f" and low is not high and not all_finite(low, high):
        sure = (np.isfinite(low) & np.isfinite(high)) | (low == high) | (np.isnan(low) & np.isnan(high))
        unknown = any_of((unknown, ~sure))
    if unknown is None or not unknown.any():
        return Bounds(low, high)
    if low.dtype.kind == "b":
        return Bounds(low & ~unknown, high | unknown)
    return Bounds(low, high, np.broadcast_to(unknown, low.shape))


def all_finite(low: Array, high: Array) -> bool:
    return bool(np.isfinite(low.min(initial=0)) and np.isfinite(high.max(initial=0)))


def widened(low: Array, high: Array, slack: Array) -> tuple[Array, Array]:
    """An infinity stays what it is."""
    slack = np.minimum(slack, np.finfo(slack.dtype).max)
    return low - slack, high + slack
