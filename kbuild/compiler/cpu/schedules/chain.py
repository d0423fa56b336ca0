"""Runs a chain of nests and products on one tile at a time, while its data is in the cache. Fits tiled stages."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.program import Loops, Task
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.cpu.schedules.serial import Parts
from kbuild.compiler.ir.layout import Layout
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.stages import Routine, Stage, Tiled
from kbuild.compiler.ir.tiles import one_overlapping_tile, one_tile
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, count, locate
from kbuild.compiler.passes import plan_memory
from kbuild.description.dtypes import UINT8
from kbuild.description.sizes import hint

_MOST_INLINED = 4  # a longer chain calls a function for each part, which equal parts share


def schedule(stage: Stage, context: Context) -> list[Task] | str:
    if not isinstance(stage, Tiled):
        return "it is not cut into tiles"
    windows: dict[tuple[Buffer, Layout], Buffer] = {}

    def window(buffer: Buffer, starts: Layout) -> Buffer:
        return windows.setdefault(
            (buffer, starts), Buffer(buffer.dtype, _tile_size(stage, buffer, starts), buffer.argument)
        )

    overlap, tiles = stage.overlap, stage.tiles
    body = [one_overlapping_tile(x, overlap, window) if overlap else one_tile(x, tiles, window) for x in stage.body]
    parts = Parts.of(body, context)
    outer = {buffer: place for place, buffer in windows.items() if place[0] not in stage.local}
    kept = [buffer for task in parts.tasks for buffer in task.kept]
    offsets, size = plan_memory.place(
        [kept, *([x for x in task.buffers if x not in outer] for task in parts.tasks), kept]
    )
    inlines = len(body) <= _MOST_INLINED and not any(isinstance(part, Routine) for part in body)
    loops = ChainLoops(tiles, parts, inlines, outer, offsets, Buffer(UINT8, size, is_private=True))
    shared = [outer[x][0] for task in parts.tasks for x in task.buffers if x in outer]
    task = Task(loops, tiles, hint(tiles) * sum(task.cycles for task in parts.tasks), [*shared, loops.private])
    return [task._replace(most_shares=min(task.most_shares, max(1, hint(tiles) // 4)))]


def _tile_size(stage: Tiled, buffer: Buffer, starts: Layout) -> int:
    if (overlap := stage.overlap) and starts.last_stride * overlap.all_rows == buffer.size * overlap.step:
        return buffer.size // overlap.all_rows * overlap.height
    is_cut = starts.axes == ((stage.tiles, starts.last_stride),) and stage.tiles * starts.last_stride == buffer.size
    return starts.last_stride if is_cut else buffer.size


@dataclass(frozen=True)
class ChainLoops(Loops):
    tiles: int
    parts: Parts
    inlines: bool
    outer: Mapping[Buffer, tuple[Buffer, Layout]]  # for a tile's view of a buffer: that one, and where each tile starts
    offsets: Mapping[Buffer, int]  # of the parts' other buffers, in `private`
    private: Buffer

    def describe(self) -> Iterator[str]:
        yield f"in each of {self.tiles} tiles:"
        yield from self.parts.describe()

    def emit(self, frame: Frame, first: Index, stop: Index) -> None:
        code = frame.code

        def private(buffer: Buffer) -> Value:
            return code.offset(frame.pointer(self.private), self.offsets[buffer], "i8")

        def tile(number: Index, _: list[Value]) -> None:
            def shared(buffer: Buffer, starts: Layout) -> Value:
                element = conversions.stored_element(buffer.dtype)
                return code.offset(frame.pointer(buffer), locate(number, starts), element)

            self.parts.emit(frame, lambda x: shared(*self.outer[x]) if x in self.outer else private(x), self.inlines)

        for buffer in (buffer for task in self.parts.tasks for buffer in task.kept):
            code.store(private(buffer), code.constant(0, "i64"))
        count(code, first, stop, 1, tile)
