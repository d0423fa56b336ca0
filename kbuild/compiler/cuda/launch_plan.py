"""Gives a graph's stages to the blocks of one launch, in which no block can wait for another."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kbuild.compiler.cuda.rows import Rows, accumulation, rows_of
from kbuild.compiler.cuda.schedules import Launch, any_sizes, elementwise, routines
from kbuild.compiler.cuda.schedules import rows as by_rows
from kbuild.compiler.cuda.target import UnfitError
from kbuild.compiler.cuda.threads import Thread
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer, Contraction
from kbuild.compiler.ir.stages import Routine, Stage, reads_of, writes_of
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, count
from kbuild.compiler.passes.costs import CostModel
from kbuild.compiler.passes.lower import lower
from kbuild.compiler.passes.rewrite import rewrite, without_unused_ops
from kbuild.compiler.passes.staging import plan_stages
from kbuild.description import Graph, Tensor, sizes

_COSTS = CostModel(
    cache_bytes=0,
    most_weight=700,
    most_streams=1 << 30,
    long_stream=1 << 62,
    cheap_weight=0,
    turning_weight=700,
    recomputes=True,
)
_THREADS, _MOST_THREADS = 256, 1024
_ONE_BLOCK_POINTS = 1 << 21  # past this, one block is too slow to be of use


class Plan(NamedTuple):
    launches: list[Launch]  # each has blocks of its own
    threads: int
    stages: list[Stage]
    in_workspace: list[Buffer]


def _stages_of(graph: Graph, fast_math: bool) -> list[Stage]:
    stages = [x for level in plan_stages(lower(rewrite(graph, fast_math)), _COSTS).levels for x in level]
    if any(isinstance(stage, Routine) and isinstance(stage.operation, Contraction) for stage in stages):
        raise UnfitError("matrix products and convolutions are left to the next backend")
    return stages


def plan_for_any_sizes(graph: Graph, fast_math: bool) -> Plan:
    """Every thread takes part in each launch, one after the other. Raises `UnfitError`."""
    if graph.writes or graph.status:
        raise UnfitError("a kernel for unknown sizes has no Assign, and no index to check; --dim gives the sizes")
    graph = _as_never_empty(graph)
    # Results may be broadcast to different extents, so each is computed from the inputs alone.
    alone = [tuple(x if x is own else x._replace(source=None) for x in graph.outputs) for own in graph.outputs]
    parts = [_stages_of(without_unused_ops(graph._replace(outputs=outputs)), fast_math) for outputs in alone]
    stages = [stage for part in parts for stage in part]
    if (launches := any_sizes.schedule(stages)) is None:
        raise UnfitError(
            "a kernel for unknown sizes has no workspace, which one of its loops needs; --dim gives the sizes"
        )
    return Plan(launches, _THREADS, stages, [])


def _as_never_empty(graph: Graph) -> Graph:
    """Such a kernel guards each of its loops, so an address can take for granted that no extent is 0."""
    tensors = [*graph.inputs, *(op.output for op in graph.ops)]
    atoms = {atom for x in tensors for extent in x.shape for atom in sizes.extents_in(extent)}
    values = {x: sizes.unknown_extent(x.operands[0], x.operands[1], 1, x.hint) for x in atoms}

    def changed(x: Tensor) -> Tensor:
        return x._replace(shape=tuple(sizes.substituted(extent, values) for extent in x.shape))

    ops = tuple(op._replace(inputs=tuple(map(changed, op.inputs)), output=changed(op.output)) for op in graph.ops)
    outputs = tuple(x._replace(source=x.source and changed(x.source)) for x in graph.outputs)
    return graph._replace(inputs=tuple(map(changed, graph.inputs)), ops=ops, outputs=outputs)


def plan_launch(graph: Graph, fast_math: bool) -> Plan:
    """Raises `UnfitError`."""
    stages = _stages_of(graph, fast_math)
    parts = _connected(stages)
    rows = [rows_of(part) for part in parts]
    is_narrow = any(x and _is_narrow(x, graph) for x in rows)
    if any(len(part) > 1 and not found for part, found in zip(parts, rows)):
        cause = "one of its loops needs results from all over another"
    elif _has_race(stages, [x for x in rows if x], graph):
        cause = "it writes into an input that another of its loops may read"
    else:
        threads = _MOST_THREADS if is_narrow else _THREADS
        return Plan([_schedule(part[0], x, threads, graph) for part, x in zip(parts, rows)], threads, stages, [])
    if sum(x.size if isinstance(x, Nest) else writes_of(x)[0].size for x in stages) > _ONE_BLOCK_POINTS:
        raise UnfitError(f"{cause}, which takes two launches at this size")
    scratch = [buffer for stage in stages for buffer in writes_of(stage) if buffer.is_scratch]
    return Plan([_in_one_block(stages, graph)], _MOST_THREADS, stages, list(dict.fromkeys(scratch)))


def _is_narrow(rows: Rows, graph: Graph) -> bool:
    """Whether it has too few rows to fill the GPU with small blocks."""
    is_long = max(nest.size for nest in rows.nests) >= 2048 * rows.number
    return is_long and by_rows.schedule(rows, _THREADS, accumulation(rows, graph.accumulators)).blocks < 128


def _schedule(stage: Stage, rows: Rows | None, threads: int, graph: Graph) -> Launch:
    if rows:
        return by_rows.schedule(rows, threads, accumulation(rows, graph.accumulators))
    if isinstance(stage, Routine):
        return routines.schedule(stage, threads)
    assert isinstance(stage, Nest)
    return elementwise.schedule(stage, threads)


def _connected(stages: Sequence[Stage]) -> list[list[Stage]]:
    """The stages that pass values to one another, in their order."""
    leaders = {stage: stage for stage in stages}

    def leader(stage: Stage) -> Stage:
        while leaders[stage] is not stage:
            leaders[stage] = leaders[leaders[stage]]
            stage = leaders[stage]
        return stage

    writers: dict[Buffer, list[Stage]] = defaultdict(list)
    for stage in stages:
        for writer in (writer for buffer, _ in reads_of(stage) if not buffer.is_input for writer in writers[buffer]):
            leaders[leader(writer)] = leader(stage)
        for buffer in writes_of(stage):
            writers[buffer].append(stage)
    parts: dict[Stage, list[Stage]] = defaultdict(list)
    for stage in stages:
        parts[leader(stage)].append(stage)
    return list(parts.values())


def _has_race(stages: Sequence[Stage], all_rows: Sequence[Rows], graph: Graph) -> bool:
    """A write into an input is safe if only its own thread, or its own row's team, reads what may be that element."""
    rows_with = {nest: rows for rows in all_rows for nest in rows.nests}
    for nest in (stage for stage in stages if isinstance(stage, Nest) and stage.in_place):
        rows = rows_with.get(nest)
        for store in (store for store in nest.stores if store.buffer.is_input):
            safe: set[object] = {(nest, store.access)}
            if rows and store.buffer.size == rows.number and (rows.number == 1 or store.access == rows.accesses[nest]):
                safe.update((other, x) for other in rows.nests for _, x in reads_of(other) if rows.number == 1)
                safe.update(rows.accesses.items())
            for reader, (buffer, access) in ((stage, read) for stage in stages for read in reads_of(stage)):
                is_own = {buffer.argument, store.buffer.argument} & graph.accumulators
                may_be_same = buffer.is_input and buffer.nbytes == store.buffer.nbytes and not is_own
                if (may_be_same or buffer is store.buffer) and (reader, access) not in safe:
                    return True
    return False


def _in_one_block(stages: Sequence[Stage], graph: Graph) -> Launch:
    return InOneBlock([_schedule(stage, rows_of([stage]), _MOST_THREADS, graph) for stage in stages])


@dataclass(frozen=True)
class InOneBlock(Launch):
    """One block plays each stage's blocks in turn, with a barrier after each."""

    launches: Sequence[Launch]
    schedule = "one block"
    blocks = 1

    def describe(self) -> str:
        return "; then ".join(launch.describe() for launch in self.launches)

    def emit(self, thread: Thread, block: Value) -> None:
        for launch in self.launches:

            def play(number: Index, _: list[Value], launch: Launch = launch) -> None:
                launch.emit(thread, thread.index(number))
                thread.barrier()

            count(thread.code, thread.index(0), launch.blocks, 1, play)
            thread.release_shared()
