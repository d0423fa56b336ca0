"""Cuts a nest or a product into tiles along its outermost loops."""

from collections.abc import Callable, Iterator, Sequence

from kbuild.compiler.ir.layout import Access, Layout, dense_strides, outer_extents
from kbuild.compiler.ir.nest import Nest, Store
from kbuild.compiler.ir.nodes import Buffer, Contraction
from kbuild.compiler.ir.stages import Overlap, Part, Routine, nests_of
from kbuild.compiler.ir.terms import Iota, Load, Term
from kbuild.description.sizes import common_divisor, divides, larger, smaller, surely_at_least

# From a buffer and where each tile starts in it, a buffer that stands for the current tile's view of it.
Window = Callable[[Buffer, Layout], Buffer]
Axes = Sequence[tuple[int, int]]


def outer_loops(nest: Nest) -> Sequence[int]:
    """The extents that tiles may cut: all kept or all reduced, and with no `Iota` along them."""
    counted = 0
    for term in nest.terms:
        counted |= term.dims * isinstance(term, Iota)
    unlike = (d for d in range(len(nest.extents)) if counted >> d & 1 or (d in nest.kept) != (0 in nest.kept))
    return nest.extents[: next(unlike, None)]


def can_cut(stage: Part, tiles: int) -> bool:
    if any(outer_extents(outer_loops(nest), tiles) is None for nest in nests_of(stage)):
        return False
    if isinstance(stage, Nest):
        return not stage.in_place
    if not isinstance(shape := stage.operation, Contraction):
        return False
    operands = (_left_rows(shape), _right_rows(shape))
    return all(outer_extents([extent for extent, _ in axes], tiles) is not None for axes in operands)


def _left_rows(shape: Contraction) -> Axes:
    return (*shape.a_batches.axes, *shape.a_rows.axes)


def _right_rows(shape: Contraction) -> Axes:
    return (*shape.b_batches.axes, (shape.a_rows.size, 0))


def cut_limits(stage: Part) -> Iterator[tuple[Buffer, int]]:
    """For each access: with any number of tiles that divides this, tile `n` stays in the `n`th part of the buffer."""
    product = None
    if isinstance(stage, Routine) and isinstance(shape := stage.operation, Contraction):
        (left, right), product = stage.operands, stage.result
        yield left, _cut_limit(left, _left_rows(shape), shape.a_depth.axes, shape.a_batches.offset)
        matrix = [(shape.a_depth.size, shape.b_depth), (shape.columns, shape.b_columns)]
        matrix = [(shape.a_depth.size * shape.columns, 1)] if shape.b_panel else matrix
        yield right, _cut_limit(right, _right_rows(shape), matrix, shape.b_batches.offset)
        if not stage.epilogue:
            yield product, product.size // shape.columns
    for nest in nests_of(stage):
        accesses = [(x.buffer, x.access, isinstance(x, Load)) for x in nest.loads if x.buffer is not product]
        for buffer, access, is_affine in accesses + [(x.buffer, x.access, True) for x in nest.stores]:
            axes = list(zip(nest.extents, access.strides)) if is_affine else []
            yield buffer, _cut_limit(buffer, axes, (), access.offset)


def _cut_limit(buffer: Buffer, outer: Axes, inner: Axes, offset: int) -> int:
    parts = 1
    for position, (extent, stride) in enumerate(outer):
        reaches = [step * (count - 1) for count, step in (*outer[position + 1 :], *inner)]
        first, last = (offset + sum(pick(0, reach) for reach in reaches) for pick in (smaller, larger))
        is_inside = surely_at_least(first, 0) and surely_at_least(stride - 1, last)
        if stride * extent * parts != buffer.size or not is_inside:
            break
        parts *= extent
    return parts


def one_tile(stage: Part, tiles: int, window: Window) -> Part:
    """The stage's loops for any one tile."""
    if isinstance(stage, Nest):
        return _tile_of_nest(stage, tiles, window)
    shape = stage.operation
    assert isinstance(shape, Contraction)
    batches = common_divisor(tiles, shape.a_batches.size)
    (a_starts, a_batches), (b_starts, b_batches) = shape.a_batches.cut(batches), shape.b_batches.cut(batches)
    row_starts, rows = shape.a_rows.cut(tiles // batches)
    b_starts = _joined(b_starts.axes, [(tiles // batches, 0)])
    operands = [window(stage.operands[0], _joined(a_starts.axes, row_starts.axes)), window(stage.operands[1], b_starts)]
    return Routine(
        shape._replace(a_batches=a_batches, a_rows=rows, b_batches=b_batches),
        operands,
        window(stage.result, Layout.dense(stage.result.size).cut(tiles)[0]),
        stage.epilogue and _tile_of_nest(stage.epilogue, tiles, window),
        right_repeats=b_starts.last_stride == 0,
    )


def can_overlap(stage: Part, overlap: Overlap) -> bool:
    """Each batch's rows must be one loop. Two threads may write a shared row, so no total may grow in memory."""
    for nest in nests_of(stage):
        taken = outer_extents(outer_loops(nest), overlap.all_rows)
        if (
            not taken
            or not divides(overlap.rows, taken[-1])
            or any(dim < nest.kept[-1] for dim in nest.reduced if nest.kept)
        ):
            return False
    if isinstance(stage, Nest):
        return 0 not in stage.reduced
    shape = stage.operation
    if not isinstance(shape, Contraction) or shape.a_batches.size != overlap.batches:
        return False
    return [extent for extent, _ in shape.a_rows.axes] == [overlap.rows]


def one_overlapping_tile(stage: Part, overlap: Overlap, window: Window) -> Part:
    def starts(batches: Axes, row_stride: int) -> Layout:
        return _joined(batches, [(overlap.per_batch, overlap.step * row_stride)])

    def of_nest(whole: Nest) -> Nest:
        nest, outer = _with_tile_loops(whole, overlap.batches) if overlap.batches != 1 else (whole, 0)
        each = nest.extents[outer] // overlap.rows  # this loop may go on into the row

        def move(buffer: Buffer, access: Access) -> tuple[Buffer, Access]:
            first = starts(list(zip(nest.extents[:outer], access.strides)), each * access.strides[outer])
            return window(buffer, first), Access(access.offset, access.strides[outer:])

        return nest.moved([overlap.height * each, *nest.extents[outer + 1 :]], move)

    if isinstance(stage, Nest):
        return of_nest(stage)
    shape, (left, right) = stage.operation, stage.operands
    assert isinstance(shape, Contraction)
    rows = Layout(((overlap.height, shape.a_rows.last_stride),), shape.a_rows.offset)
    a_batches, b_batches = (Layout((), x.offset) for x in (shape.a_batches, shape.b_batches))
    return Routine(
        shape._replace(a_batches=a_batches, a_rows=rows, b_batches=b_batches),
        [window(left, starts(shape.a_batches.axes, rows.last_stride)), window(right, starts(shape.b_batches.axes, 0))],
        window(stage.result, starts([(overlap.batches, overlap.rows * shape.columns)], shape.columns)),
        stage.epilogue and of_nest(stage.epilogue),
        right_repeats=True,
    )


def _joined(outer: Axes, inner: Axes) -> Layout:
    extents, strides = zip(*outer, *inner)
    return Layout.of(extents, strides)


def _with_tile_loops(nest: Nest, tiles: int) -> tuple[Nest, int]:
    """The nest with a loop split if need be, and how many of its first loops then count the tiles."""
    taken = outer_extents(nest.extents, tiles)
    assert taken
    dim, rest = len(taken) - 1, nest.extents[len(taken) - 1] // taken[-1]
    if rest == 1 and len(taken) < len(nest.extents):
        return nest, len(taken)

    def split(buffer: Buffer, access: Access) -> tuple[Buffer, Access]:
        strides = access.strides
        return buffer, Access(access.offset, (*strides[:dim], strides[dim] * rest, *strides[dim:]))

    return nest.moved([*taken, rest, *nest.extents[dim + 1 :]], split), len(taken)


def _tile_of_nest(whole: Nest, tiles: int, window: Window) -> Nest:
    nest, outer = _with_tile_loops(whole, tiles)

    def move(buffer: Buffer, access: Access) -> tuple[Buffer, Access]:
        starts = Layout.of(nest.extents[:outer], access.strides)
        return window(buffer, starts), Access(access.offset, access.strides[outer:])

    return nest.moved(nest.extents[outer:], move)


def with_partial_results(whole: Nest, tiles: int) -> tuple[Nest, Nest]:
    """For a reduction across the tiles: a nest that gives each tile its own result, and one that combines them."""
    nest, outer = _with_tile_loops(whole, tiles)
    size = nest.reductions[0].buffer.size
    by_tile = [stride * size for stride in dense_strides(nest.extents[:outer])]
    partial = [
        x._replace(buffer=Buffer(x.buffer.dtype, tiles * size), access=Access(0, (*by_tile, *x.access.strides[outer:])))
        for x in nest.reductions
    ]
    first = Nest(nest.extents, nest.terms, [*(x for x in nest.stores if not x.reduction), *partial])
    return first, combining_nest([x.buffer for x in partial], [(x.buffer, x.reduction) for x in nest.reductions])


def combining_nest(partials: Sequence[Buffer], results: Sequence[tuple[Buffer, str]]) -> Nest:
    """Reduces buffers of [parts, size] into the results, of `size`, each by its reduction."""
    size = results[0][0].size
    parts = partials[0].size // size
    extents, along, into = ([parts, size], (size, 1), (0, 1)) if size != 1 else ([parts], (1,), (0,))
    terms: list[Term] = [Load(buffer, Access(0, along)) for buffer in partials]
    return Nest(extents, terms, [Store(x, to, Access(0, into), op) for x, (to, op) in zip(terms, results)])
