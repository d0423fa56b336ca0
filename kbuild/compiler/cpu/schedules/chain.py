"""Runs a chain of nests and products on one tile at a time, while its data is in the cache. Fits tiled stages.

Each part of the chain gets its own best schedule for one tile.
"""

from kbuild.compiler.cpu import schedules
from kbuild.compiler.cpu.frame import Frame, Task
from kbuild.compiler.ir.layout import Layout
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.stages import Routine, Stage, Tiled, signature
from kbuild.compiler.ir.tiles import one_overlapping_tile, one_tile
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, count, locate
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes import plan_memory
from kbuild.description.dtypes import UINT8
from kbuild.description.sizes import hint

_MOST_INLINED = 4  # a longer chain calls a function for each part, which equal parts share


def schedule(stage: Stage, target: Target) -> list[Task] | None:
    return [_Chain(stage, target).task()] if isinstance(stage, Tiled) else None


class _Chain:
    def __init__(self, stage: Tiled, target: Target) -> None:
        self._stage = stage
        self._windows: dict[tuple[Buffer, Layout], Buffer] = {}
        parts = [
            one_overlapping_tile(x, stage.overlap, self._window)
            if stage.overlap
            else one_tile(x, stage.tiles, self._window)
            for x in stage.body
        ]
        self._tasks = [
            ((signature(part), "tile", position), task)
            for part in parts
            for position, task in enumerate(schedules.choose(part, target)[1])
        ]
        self._inlines = len(parts) <= _MOST_INLINED and not any(isinstance(part, Routine) for part in parts)
        self._outer = {window: place for place, window in self._windows.items() if place[0] not in stage.local}
        self._kept = [buffer for _, task in self._tasks for buffer in task.kept]
        lives = [[x for x in task.buffers if x not in self._outer] for _, task in self._tasks]
        self._offsets, size = plan_memory.place([self._kept, *lives, self._kept])
        self._private = Buffer(UINT8, size, is_private=True)

    def _window(self, buffer: Buffer, starts: Layout) -> Buffer:
        if (buffer, starts) not in self._windows:
            tiles = self._stage.tiles
            is_cut = starts.axes == ((tiles, starts.last_stride),) and tiles * starts.last_stride == buffer.size
            size = starts.last_stride if is_cut else buffer.size
            if (overlap := self._stage.overlap) and starts.last_stride * overlap.all_rows == buffer.size * overlap.step:
                size = buffer.size // overlap.all_rows * overlap.height
            self._windows[buffer, starts] = Buffer(buffer.dtype, size, buffer.argument)
        return self._windows[buffer, starts]

    def task(self) -> Task:
        tiles = self._stage.tiles
        shared = [self._outer[x][0] for _, task in self._tasks for x in task.buffers if x in self._outer]
        task = Task(
            self._emit, tiles, hint(tiles) * sum(task.cycles for _, task in self._tasks), [*shared, self._private]
        )
        return task._replace(most_pieces=min(task.most_pieces, max(1, hint(tiles) // 4)))

    def _emit(self, frame: Frame, first: Index, stop: Index) -> None:
        code = frame.code

        def private(buffer: Buffer) -> Value:
            return code.offset(frame.pointer(self._private), self._offsets[buffer], "i8")

        def tile(number: Index, _: list[Value]) -> None:
            def shared(buffer: Buffer, starts: Layout) -> Value:
                element = conversions.stored_element(buffer.dtype)
                return code.offset(frame.pointer(buffer), locate(number, starts), element)

            for key, task in self._tasks:
                used = dict.fromkeys(task.buffers)
                pointers = {x: shared(*self._outer[x]) if x in self._outer else private(x) for x in used}
                inner = frame._replace(pointer=pointers.__getitem__)
                if self._inlines:
                    task.emit(inner, 0, task.blocks)
                else:
                    task.call(key, inner, 0, task.blocks)

        for buffer in self._kept:
            code.store(private(buffer), code.constant(0, "i64"))
        count(code, first, stop, 1, tile)
