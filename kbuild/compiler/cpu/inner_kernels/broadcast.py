"""Multiplies each row's factor, in every lane, by vectors of the right operand's columns. Fits every product."""

from collections.abc import Iterator

from kbuild.compiler.cpu.products.tile import Factors, Sums, Tile, Types, tiles_of
from kbuild.compiler.ir.nodes import Contraction
from kbuild.compiler.llvm import conversions, vector_memory
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, count, plus, times
from kbuild.compiler.llvm.target import Target
from kbuild.description.sizes import hint

TAKES_COPIES = True
_SUMS_FOR_LATENCY = 8  # so many must be in flight to keep two multipliers busy
_MOST_HEIGHT = 14


def tiles(shape: Contraction, types: Types, target: Target) -> Iterator[Tile]:
    lanes = min(target.vector_bytes // types.sums.size, shape.b_panel or target.vector_bytes)
    most = min(-(-hint(shape.columns) // lanes), target.vector_registers // 8 + (lanes * types.sums.size < 64))
    # Arm multiplies by a lane of a register, so each row's factor takes one.
    for_factors = 4 if target.arch == "aarch64" else 1 if target.has_fma else 2
    for vectors in (n for n in range(1, 1 + most) if shape.b_panel % (n * lanes) == 0):
        for height in range(1, 1 + min(_MOST_HEIGHT, (target.vector_registers - vectors - for_factors) // vectors)):
            yield from tiles_of("broadcast", cycles_of(height, vectors), shape, height, vectors, lanes)


def cycles_of(height: int, vectors: int) -> float:
    """With two multipliers and two loads a cycle."""
    return max(height * vectors + 1, height + vectors + 3, _SUMS_FOR_LATENCY + 1) / 2


def multiply(code: Code, tile: Tile, factors: Factors) -> Sums:
    element, right_element = map(conversions.stored_element, (factors.types.sums, factors.types.right))

    def vectors_at(place: Value) -> list[Value]:
        if (stride := factors.column_stride) is None:
            return [
                code.load(code.offset(place, n * tile.width, element), element, tile.width) for n in range(tile.vectors)
            ]
        places = (code.offset(place, start * stride, right_element) for start in tile.starts)
        stored = (vector_memory.load(x, right_element, stride, tile.used, tile.width) for x in places)
        return [conversions.widen(x, factors.types.right) for x in stored]

    def one_run(number: Index, carried: Sums) -> Sums:
        run = factors.run(number)

        def one_step(step: Index, sums: Sums) -> Sums:
            vectors = vectors_at(code.offset(run.right, times(step, factors.right_stride), right_element))
            along = times(step, factors.left_stride)
            if factors.ahead:
                distance = times(plus(run.done, step), factors.ahead_stride)
                vector_memory.prefetch(code.offset(factors.ahead, distance, right_element))
            places = [code.offset(row, along, element) for row in run.rows]
            places += [code.offset(places[0], n * factors.row_stride, element) for n in range(len(places), tile.height)]
            scalars = (code.load(place, element).splat(tile.width) for place in places)
            pairs = ((x, vector) for x in scalars for vector in vectors)
            return [x.multiply_add(vector, total) for (x, vector), total in zip(pairs, sums)]

        return count(code, 0, factors.steps, 1, one_step, carried)

    return count(
        code, 0, factors.runs, 1, one_run, [code.constant(0, element, tile.width)] * (tile.height * tile.vectors)
    )
