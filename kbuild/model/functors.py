"""What `ShapeCalc` gives. A gradient of unknown sizes has that op wherever it needs axes or shapes.

MindIR holds only the name of a C++ function. Each here is worked out from how the gradient uses its results, and gets
a shape for each tensor. One that does not suit its operands gives shapes that no rule accepts.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from kbuild.description.builder import normal_axis, with_extent
from kbuild.description.graph import Shape


def _broadcast_axes(own: Shape, whole: Shape) -> Shape:
    """Those of `whole` along which `own` was repeated."""
    padded = (0,) * (len(whole) - len(own)) + own
    return tuple(axis for axis, (n, extent) in enumerate(zip(padded, whole)) if n != extent)


def _each_broadcast(*shapes: Shape) -> tuple[Shape, ...]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    whole = tuple(next((n for n in column if n != 1), 1) for column in columns)[::-1]
    return tuple(_broadcast_axes(shape, whole) for shape in shapes)


def _around_reduction(shape: Shape, axes: Any) -> tuple[Shape, Shape]:
    """The result with its axes kept, and how often to repeat that."""
    listed = axes if isinstance(axes, tuple | list) else () if axes is None else (axes,)
    reduced = {normal_axis(axis, len(shape)) for axis in listed} or range(len(shape))
    kept = tuple(1 if axis in reduced else n for axis, n in enumerate(shape))
    return kept, tuple(n if axis in reduced else 1 for axis, n in enumerate(shape))


def _as_rows(shape: Shape) -> Shape:
    return math.prod(shape[:-1]), shape[-1]


def _for_product(left: Shape, right: Shape, result: Shape) -> tuple[Shape, ...]:
    """The right operand; the left one and the turned right one to multiply by; the slope for each; and its axes."""
    rows = _as_rows if len(right) == 2 else tuple
    return right, rows(left), (*right[:-2], right[-1], right[-2]), result, rows(result), tuple(range(len(result)))


def _for_dense(x: Shape, weights: Shape, bias: Any, result: Shape) -> tuple[Shape, ...]:
    return _as_rows(x), weights, _as_rows(result), (0,), x, weights


def _starts_of_pieces(shapes: Sequence[Shape], axis: int) -> tuple[Shape, ...]:
    axis = normal_axis(axis, len(shapes[0]))
    starts = itertools.accumulate((shape[axis] for shape in shapes[:-1]), initial=0)
    return tuple(with_extent((0,) * len(shapes[0]), axis, start) for start in starts)


def _for_tile(shape: Shape, multiples: Shape) -> tuple[Shape, Shape]:
    pairs = list(itertools.zip_longest(reversed(multiples), reversed(shape), fillvalue=1))[::-1]
    return tuple(n for pair in pairs for n in pair), tuple(range(0, 2 * len(pairs), 2))


FUNCTORS: dict[str, Callable[..., Any]] = {
    "BroadcastGradientArgs": _each_broadcast,
    "ReduceShape": _around_reduction,
    "g_calc_num_segment": lambda shape, axis: (shape[axis],),
    "g_concat": _starts_of_pieces,
    "g_dense_shapecalc0": _for_dense,
    "g_dyn_size": lambda shape: (math.prod(shape),),
    "g_matmul_ext_bprop_bc_shapecalc": lambda a, b, da, db: (_broadcast_axes(a, da), _broadcast_axes(b, db)),
    "g_matmul_ext_bprop_shapecalc": _for_product,
    "g_matmul_ext_transpose_perm_shapecalc": lambda shape: (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2),
    "g_select_broadcast": _each_broadcast,
    "g_tile": _for_tile,
}
