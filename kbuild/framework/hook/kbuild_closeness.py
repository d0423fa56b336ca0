"""How far one array is from another."""

from __future__ import annotations

from typing import Any

import numpy as np


def gap_and_size(ours: Any, theirs: Any, before: Any) -> tuple[float, float | None]:
    """As roots of mean squares. The size is that of the change, and None for whole numbers, which must be equal."""

    def size_of(array: Any) -> float:
        return float(np.sqrt(np.square(np.abs(array), dtype=np.float64).sum() / max(1, array.size)))

    if theirs.dtype.kind not in "fc":
        return float(np.not_equal(ours, theirs).sum()), None
    are_alike, is_finite = (ours == theirs) | ((ours != ours) & (theirs != theirs)), np.isfinite(theirs)
    rounding = 1e-3 * size_of(np.where(is_finite, theirs, 0))
    return size_of(np.where(are_alike, 0, ours - theirs)), size_of(np.where(is_finite, theirs - before, 0)) + rounding
