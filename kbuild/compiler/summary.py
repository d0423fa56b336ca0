"""A kernel's stages as `kbuild explain` shows them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kbuild.compiler.cpu.describing import lines_of
from kbuild.compiler.cpu.scheduling import schedule_program
from kbuild.compiler.dump import label_of
from kbuild.compiler.ir import terms
from kbuild.compiler.ir.nodes import Contraction
from kbuild.compiler.ir.stages import Part, Routine, Stage, Tiled, body_of, buffers_of, nests_of, sweep_of, writes_of
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes.pins import Pins
from kbuild.compiler.pipeline import stages_of
from kbuild.description import Graph
from kbuild.description.sizes import hint


class StageSummary(NamedTuple):
    work: str
    schedule: str
    bytes: int  # of the tensors that it reads and writes, but for those that stay within a tile
    flops: int  # two for each multiplication of a product, and one for any other op on an element
    apart: list[tuple[int, str]]  # the number of each earlier stage that it reads, and why the two were not fused
    untiled: list[tuple[int, str]]  # likewise, why they do not run tile by tile
    threads: int  # the most that it can use
    loops: list[str]  # a line for each of its tasks, and for their parts
    refusals: dict[str, str]  # why each other schedule was not chosen


def summarise(graph: Graph, target: Target, pins: Pins) -> list[StageSummary]:
    levels, fusion, tile_refusals = stages_of(graph, target, pins)
    program = schedule_program(levels, target, pins)
    stages = [x.stage for x in program.stages]
    # Tiling replaces a nest that reduces across its tiles, so a nest is known by the first thing that it writes.
    writers = {buffer: number for number, stage in enumerate(stages, 1) for buffer in writes_of(stage)}
    numbers = {part: number for number, stage in enumerate(stages, 1) for part in body_of(stage)}

    def by_later(refusals: Iterable[tuple[Part, Part, str]]) -> dict[int, dict[int, str]]:
        apart: dict[int, dict[int, str]] = defaultdict(dict)
        for producer, consumer, reason in refusals:
            earlier, later = (numbers.get(part) or writers[writes_of(part)[0]] for part in (producer, consumer))
            if earlier < later:
                apart[later].setdefault(earlier, reason)
        return apart

    unfused, untiled = by_later(fusion.refusals()), by_later(tile_refusals())
    steps = sorted(program.steps, key=lambda step: hint(step.threads))
    threads = {stage: hint(step.threads) for step in steps for stage in step.stages}
    return [
        StageSummary(
            label_of([x.stage]),
            x.schedule,
            hint(_bytes(x.stage)),
            hint(sum(map(_flops, body_of(x.stage)))),
            sorted(unfused[number].items()),
            sorted(untiled[number].items()),
            threads[x.stage],
            [line for task in x.tasks for line in lines_of(task)],
            dict(x.refusals),
        )
        for number, x in enumerate(program.stages, 1)
    ]


def _bytes(stage: Stage) -> int:
    local = stage.local if isinstance(stage, Tiled) else frozenset()
    return sum(buffer.nbytes for buffer in buffers_of(stage) - local)


def _flops(part: Part) -> int:
    flops = sum(x.size * (len(x.reductions) + sum(isinstance(t, terms.Apply) for t in x.terms)) for x in nests_of(part))
    if sweep := sweep_of(part):
        depths = (hint(op.output.size * op.inputs[0].shape[1]) for op in sweep.body.graph.ops if op.name == "MatMul")
        return 2 * sum(depths) * math.prod(sweep.grid[:3]) // (sweep.grid.height * sweep.grid.width)
    if isinstance(part, Routine):
        flops += part.result.size * (2 * part.operation.a_depth.size if isinstance(part.operation, Contraction) else 1)
    return flops
