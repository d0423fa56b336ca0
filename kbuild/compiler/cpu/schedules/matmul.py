"""Matrix products and convolutions, a tile of the result at a time in registers. `blocking` chooses the sizes."""

import dataclasses
import math

from kbuild.compiler.cpu import schedules
from kbuild.compiler.cpu.inner_kernels import INNER_KERNELS
from kbuild.compiler.cpu.products.blocking import Blocking, Preferences, choose_blocking
from kbuild.compiler.cpu.products.loops import ProductLoops
from kbuild.compiler.cpu.products.packing import panel_size, tile_size
from kbuild.compiler.cpu.products.tile import Types
from kbuild.compiler.cpu.program import Task
from kbuild.compiler.cpu.schedules.common import combining_task
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.ir.layout import Access, Layout
from kbuild.compiler.ir.nest import Nest, Store
from kbuild.compiler.ir.nodes import Buffer, Contraction
from kbuild.compiler.ir.stages import Routine, Stage
from kbuild.compiler.ir.terms import Load
from kbuild.description.dtypes import INT64
from kbuild.description.sizes import divides, hint, is_known

_PACKED_AHEAD = "packed_ahead"
TILINGS = {
    **{f"{n}_vectors": Preferences(vectors=n) for n in (2, 3, 4)},
    "narrow_strips": Preferences(strip_scale=0.5),
    "wide_strips": Preferences(strip_scale=2),
    "short_chunks": Preferences(chunk_depth=128),
    "long_chunks": Preferences(chunk_depth=512),
    "split_depth": Preferences(splits_depth=True),
    "whole_depth": Preferences(splits_depth=False),
    _PACKED_AHEAD: Preferences(),
    **{name: Preferences(kernel=name) for name in INNER_KERNELS},
}
_PANEL_VECTORS = 2


def schedule(stage: Stage, context: Context) -> list[Task] | str:
    if not isinstance(stage, Routine) or not isinstance(shape := stage.operation, Contraction):
        return "it is not a product"
    tiling = context.tiling_of("matmul")
    if tiling == _PACKED_AHEAD and not context.is_serial and (tasks := _packed_ahead(stage, shape, context)):
        return tasks
    preferences = TILINGS.get(tiling, Preferences())
    preferences = preferences._replace(splits_depth=False) if context.is_serial else preferences
    types = Types(stage.operands[0].dtype, stage.operands[1].dtype, stage.result.dtype)
    blocking = choose_blocking(shape, types, context.target, preferences, stage.right_repeats)
    if blocking.splits == 1:
        return [_task(stage, shape, blocking)]
    partial = Buffer(stage.result.dtype, blocking.splits * stage.result.size)
    first = _task(dataclasses.replace(stage, result=partial, epilogue=None), shape, blocking)
    total = combining_task([partial], [(stage.result, "ReduceSum")], context.target)
    return [first, total, *(schedules.choose(stage.epilogue, Context(context.target)).tasks if stage.epilogue else ())]


def _task(stage: Routine, shape: Contraction, blocking: Blocking) -> Task:
    tile, (left, right) = blocking.tile, stage.operands

    def private(size: int) -> Buffer | None:
        return Buffer(stage.result.dtype, size, is_private=True) if size else None

    is_whole = shape.a_batches.size * blocking.strips * blocking.chunks == 1
    tile_sums = tile.height * tile.vectors * tile.width
    own = (
        private(blocking.packed_tiles * tile_size(blocking)),
        right_copy := private(blocking.packs_right * blocking.strip * panel_size(blocking)),
        private((blocking.chunks_in_split != 1) * blocking.band * blocking.strip * tile_sums),
        source := Buffer(INT64, 1, is_private=True) if stage.right_repeats and right_copy and is_whole else None,
    )
    loops = ProductLoops(shape, blocking, left, right, stage.result, stage.epilogue, *own)
    written = [x for x in stage.epilogue.buffers if x is not stage.result] if stage.epilogue else [stage.result]
    cycles = hint(shape.a_batches.size * blocking.tiles * blocking.panels * shape.a_depth.size) * tile.cycles
    task = Task(loops, math.prod(loops.grid), cycles, [left, right, *written, *filter(None, own)])
    if source and right_copy:
        return task._replace(kept=(source, right_copy))
    if not right_copy and blocking.chunks == 1:
        return task
    # A share that starts within a strip reads that strip again.
    rows, strips = hint(shape.a_rows.size), hint(task.blocks // blocking.tiles)
    return task._replace(most_shares=min(task.most_shares, max(1, strips // 8, strips * rows // 2048)))


def _packed_ahead(stage: Routine, shape: Contraction, context: Context) -> list[Task] | None:
    """A task of its own copies the whole right operand into panels once, which all the threads then read."""
    (left, right), depth = stage.operands, shape.a_depth.size
    panel = _PANEL_VECTORS * context.target.vector_bytes // right.dtype.size
    if shape.b_panel or shape.a_batches.size != 1 or right.dtype != stage.result.dtype:
        return None
    if not is_known(depth, shape.columns) or depth < 2 or shape.columns <= panel or not divides(panel, shape.columns):
        return None
    panels = Buffer(right.dtype, depth * shape.columns)
    load = Load(right, Access(shape.b_batches.offset, (panel * shape.b_columns, shape.b_depth, shape.b_columns)))
    store = Store(load, panels, Access(0, (depth * panel, panel, 1)))
    packing = schedules.choose(Nest([shape.columns // panel, depth, panel], [load], [store]), Context(context.target))
    in_panels = shape._replace(b_batches=Layout(()), b_depth=panel, b_columns=1, b_panel=panel)
    product = dataclasses.replace(stage, operation=in_panels, operands=[left, panels])
    return [*packing.tasks, *schedules.choose(product, Context(context.target)).tasks]
