"""Where the tiles, panels and chunks of a blocked product lie."""

from typing import NamedTuple

from kbuild.compiler.cpu.products.blocking import Blocking
from kbuild.compiler.ir.layout import Layout
from kbuild.compiler.ir.nodes import Contraction
from kbuild.compiler.llvm.builder import Code
from kbuild.compiler.llvm.index_math import Index, as_value, digits, least, locate, plus, times


class Chunk(NamedTuple):
    """A part of the depth: these steps of each of these runs. Its steps are next to one another."""

    first_run: Index
    runs: Index
    first_step: Index
    steps: Index


class Places:
    def __init__(self, code: Code, shape: Contraction, blocking: Blocking) -> None:
        self._code, self._shape, self._blocking, self._tile = code, shape, blocking, blocking.tile

    def chunk(self, number: Index) -> Chunk:
        blocking, runs = self._blocking, self._shape.a_depth.size // self._blocking.run
        outer, inner = digits(number, (-(-runs // blocking.chunk_runs), -(-blocking.run // blocking.chunk_steps)))
        outer = outer if -(-runs // blocking.chunk_runs) != 1 else 0

        def part(position: Index, size: int, whole: int) -> tuple[Index, Index]:
            start = times(position, size)
            return start, least(whole - start, size) if whole % size else size

        return Chunk(*part(outer, blocking.chunk_runs, runs), *part(inner, blocking.chunk_steps, blocking.run))

    def run_start(self, chunk: Chunk, run: Index) -> Index:
        """In a row of the left operand."""
        depth = self._shape.a_depth
        outer = locate(plus(chunk.first_run, run), Layout(depth.axes[:-1]))
        return plus(outer, times(chunk.first_step, depth.last_stride))

    def first_column(self, panel: Index) -> Index:
        """The last panel and the last tile of a line step back to end at the edge, and repeat some results exactly."""
        if self._tile.overhangs_columns:
            return times(panel, self._tile.columns)
        return stepped_back(panel, self._tile.columns, self._shape.columns)

    def column_start(self, column: Index) -> Index:
        """In the right operand."""
        shape = self._shape
        if not shape.b_panel:
            return times(column, shape.b_columns)
        panels = Layout(((shape.columns // shape.b_panel, shape.b_panel * shape.a_depth.size), (shape.b_panel, 1)))
        return locate(column, panels)

    def columns_from(self, column: Index) -> Index:
        """Of the panel that starts here."""
        if not self._tile.overhangs_columns:
            return self._tile.columns
        return least(as_value(self._code, self._shape.columns - column), self._tile.columns)

    def top_row(self, number: Index) -> Index:
        tile, rows = self._tile, self._shape.a_rows.size
        if tile.overhangs_rows:
            return times(number, tile.height)
        if tile.line % tile.height == 0 or tile.line == rows:
            return stepped_back(number, tile.height, rows)
        line, within = digits(number, (rows // tile.line, -(-tile.line // tile.height)))
        return plus(times(line, tile.line), stepped_back(within, tile.height, tile.line))

    def row_starts(self, top: Index) -> list[Index]:
        """In the left operand. Only the first, if the rows are evenly spaced."""
        rows = [plus(top, row) for row in range(1 if self._tile.is_even else self._tile.height)]
        if self._tile.overhangs_rows:
            rows = [least(as_value(self._code, row), self._shape.a_rows.size - 1) for row in rows]
        return [locate(row, self._shape.a_rows) for row in rows]


def stepped_back(number: Index, size: int, whole: int) -> Index:
    """Where a part starts, if the last one ends at the edge."""
    return least(times(number, size), whole - size) if whole % size else times(number, size)
