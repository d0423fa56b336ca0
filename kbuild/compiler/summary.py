"""A kernel's stages as `kbuild explain` shows them."""

from typing import NamedTuple

from kbuild.compiler.cpu import schedules
from kbuild.compiler.dump import label_of
from kbuild.compiler.ir import terms
from kbuild.compiler.ir.nodes import Contraction
from kbuild.compiler.ir.stages import Loops, Routine, Stage, Tiled, body_of, buffers_of, nests_of, writes_of
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.pipeline import stages_of
from kbuild.description import Graph
from kbuild.description.sizes import hint


class StageSummary(NamedTuple):
    work: str
    schedule: str
    bytes: int  # of the tensors that it reads and writes, but for those that stay within a tile
    flops: int  # two for each multiplication of a product, and one for any other op on an element
    apart: list[tuple[int, str]]  # the number of each earlier stage that it reads, and why the two were not fused


def summarise(graph: Graph, target: Target, pinned: str | None) -> list[StageSummary]:
    levels, fusion = stages_of(graph, target)
    stages = [stage for level in levels for stage in level]
    # Tiling replaces a nest that reduces across its tiles, so a nest is known by the first thing that it writes.
    writers = {buffer: number for number, stage in enumerate(stages, 1) for buffer in writes_of(stage)}
    numbers = {part: number for number, stage in enumerate(stages, 1) for part in body_of(stage)}
    apart: dict[int, dict[int, str]] = {}
    for producer, consumer, reason in fusion.refusals():
        earlier, later = (numbers.get(part) or writers[writes_of(part)[0]] for part in (producer, consumer))
        if earlier < later:
            apart.setdefault(later, {}).setdefault(earlier, reason)
    return [
        StageSummary(
            label_of([stage]),
            schedules.choose(stage, target, pinned)[0],
            hint(_bytes(stage)),
            hint(sum(map(_flops, body_of(stage)))),
            sorted(apart.get(number, {}).items()),
        )
        for number, stage in enumerate(stages, 1)
    ]


def _bytes(stage: Stage) -> int:
    local = stage.local if isinstance(stage, Tiled) else frozenset()
    return sum(buffer.nbytes for buffer in buffers_of(stage) - local)


def _flops(part: Loops) -> int:
    flops = sum(x.size * (len(x.reductions) + sum(isinstance(t, terms.Apply) for t in x.terms)) for x in nests_of(part))
    if isinstance(part, Routine):
        flops += part.result.size * (2 * part.operation.a_depth.size if isinstance(part.operation, Contraction) else 1)
    return flops
