"""Finds a product's operands behind their views, so that it reads them where they lie."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.compiler.ir import nodes
from kbuild.compiler.ir.layout import Access, Layout, SplitNeededError, broadcast_strides
from kbuild.compiler.ir.nodes import Contraction, Node
from kbuild.compiler.ir.weights import is_short_float
from kbuild.description.dtypes import FLOAT32
from kbuild.description.graph import Op, Shape
from kbuild.description.sizes import hint, is_known

_PANEL_WIDTHS = (16, 32)
_FEW_ROWS, _LARGE_WEIGHTS = range(5, 49), 1 << 16


class _Operand(NamedTuple):
    """Where a product finds its matrices."""

    node: Node
    batches: Layout
    rows: Layout
    columns: Layout


def is_better_turned(op: Op, b: Node) -> bool:
    """Whether a few rows meet large weights whose depth is contiguous. As the left operand, those need no copy."""
    (rows, columns), weights = op.output.shape[-2:], op.inputs[1]
    if not is_known(op.output.size, weights.size) or op.output.size != rows * columns or rows not in _FEW_ROWS:
        return False
    found = _operand(b, weights.shape, op.output.shape[:-2], _is_strided_matrix)
    return weights.size >= _LARGE_WEIGHTS and found.rows.last_stride == 1 and isinstance(found.node, nodes.Memory)


def contraction(
    a_shape: Shape, b_shape: Shape, batches: Shape, a: Node, b: Node
) -> tuple[tuple[Node, ...], Contraction]:
    left = _operand(a, a_shape, batches, _has_long_runs)
    stored = _operand(a, a_shape, batches, _has_long_runs, widens=True) if _is_widened(left.node) else left
    if stored.columns.axes == ((a_shape[-1], 1),) and is_known(a_shape[-1]):  # a product widens only whole rows
        left = stored
    right = _operand(b, b_shape, batches, _is_strided_matrix, widens=True)
    if _panel_of(in_panels := _operand(b, b_shape, batches, _is_in_panels)):
        right = in_panels
    if not any(stride for _, stride in right.batches.axes):  # one matrix for all the batches, whose rows it can join
        axes = (*left.batches.axes, *left.rows.axes)
        rows = Layout.of((extent for extent, _ in axes), (stride for _, stride in axes))
        left = left._replace(batches=Layout((), left.batches.offset), rows=rows)
        right = right._replace(batches=Layout((), right.batches.offset))
    b_strides = (right.rows.last_stride, right.columns.last_stride)
    shape = Contraction(left.batches, left.rows, left.columns, right.batches, *b_strides, b_shape[-1])
    return (left.node, right.node), shape._replace(b_panel=_panel_of(right))


def _panel_of(x: _Operand) -> int:
    """The width of the panels that a matrix lies in, as a built model's weights do; or 0."""
    if len(x.columns.axes) != 2 or len(x.rows.axes) != 1 or not isinstance(x.node, nodes.Memory):
        return 0
    (_, between), (width, step) = x.columns.axes
    return (
        width
        if width in _PANEL_WIDTHS and (step, x.rows.last_stride, between) == (1, width, width * x.rows.size)
        else 0
    )


def _is_in_panels(x: _Operand) -> bool:
    return bool(_panel_of(x))


def _has_long_runs(x: _Operand) -> bool:
    """Windows with their channels outermost are better copied: the innermost loop would be a few taps long."""
    return len(x.columns.axes) < 2 or hint(x.columns.axes[-1][0]) >= 8 or x.columns.axes[0][1] != 1


def _is_strided_matrix(x: _Operand) -> bool:
    return len(x.rows.axes) < 2 and len(x.columns.axes) < 2 and 1 in (x.rows.last_stride, x.columns.last_stride)


def _is_widened(node: Node) -> bool:
    is_cast = isinstance(node, nodes.Apply) and node.op == "Cast"
    return is_cast and node.dtype == FLOAT32 and is_short_float(node.operands[0].dtype)


def _operand(
    node: Node, shape: Shape, batches: Sequence[int], suits: Callable[[_Operand], bool], widens: bool = False
) -> _Operand:
    """Looks through as many views as suit, so that a product reads a transpose or a window where it is.

    With `widens`, it also reads 16-bit floats as they are.
    """
    whole = (*batches, *shape[-2:])
    extents, strides = list(whole), broadcast_strides(shape, whole)
    parts, offset = [*[0] * len(batches), 1, 2], 0  # whether each dimension is of the batches, rows or columns

    def here() -> _Operand:
        axes = [[(n, step) for n, step, own in zip(extents, strides, parts) if own == part] for part in range(3)]
        layouts = [Layout.of([n for n, _ in some], [step for _, step in some]) for some in axes]
        return _Operand(node, layouts[0]._replace(offset=offset), *layouts[1:])

    found = here()
    while isinstance(node, nodes.View) or (widens and _is_widened(node)):
        layout = node.layout if isinstance(node, nodes.View) else Layout.dense(node.size)
        try:
            access = layout.follow(Access(offset, tuple(strides)), extents)
        except SplitNeededError as split:
            dim = split.dim
            extents[dim : dim + 1] = extents[dim] // split.inner, split.inner
            strides.insert(dim, strides[dim] * split.inner)
            parts.insert(dim, parts[dim])
            continue
        if access is None:
            break
        node, offset, strides = node.operands[0], access.offset, list(access.strides)
        found = deeper if suits(deeper := here()) else found
    return found


def is_in_panels(op: Op, b: Node) -> bool:
    """Whether a product's right operand lies so, as a built model's weights do."""
    return bool(_panel_of(_operand(b, op.inputs[1].shape, op.output.shape[:-2], _is_in_panels)))


def has_contiguous_depth(op: Op, b: Node) -> bool:
    """Of a product's right operand."""
    return _operand(b, op.inputs[1].shape, op.output.shape[:-2], _is_strided_matrix).rows.last_stride == 1
