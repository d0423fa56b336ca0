"""Decides which nodes go through memory, and groups the rest into stages.

Stages come in levels. A stage reads only what earlier levels wrote, so the stages of one level can run side by side.
"""

from collections import defaultdict

from kbuild.compiler.ir import nodes
from kbuild.compiler.ir.layout import Layout
from kbuild.compiler.ir.nest import Nest, NotAffineError, Routine, Sink, Stage, Term, build_nest
from kbuild.compiler.ir.nodes import Buffer, Dataflow, Node, Result
from kbuild.compiler.llvm.elementwise import weight_of
from kbuild.compiler.passes.hazards import overwritten_too_soon
from kbuild.compiler.passes.merging import merge_stages

# LLVM's time grows faster than a function's length, so a graph is cut after this much weight.
_EPOCH_WEIGHT = 320
# An expression up to this weight is computed again rather than stored: for a later level, and behind a view.
_CHEAP_AGAIN = 8
_CHEAP_BEHIND_VIEW = 64
_LONG_STREAM, _FEW_STREAMS = 1 << 14, 6
_MOST_STREAMS = 16  # a prefetcher follows no more, so a graph that reads more long inputs is cut too


def fuse(dataflow: Dataflow) -> list[list[Stage]]:
    isolated: set[Node] = set()
    deferred: set[Buffer] = set()
    while True:
        fusion = _Fusion(dataflow, isolated, deferred)
        if fusion.culprits:
            assert not isolated.issuperset(fusion.culprits)
            isolated.update(fusion.culprits)
        elif overwritten := overwritten_too_soon(fusion.levels, dataflow.results):
            assert not deferred.issuperset(overwritten)
            deferred.update(overwritten)
        else:
            return merge_stages(fusion.levels)


class _Fusion:
    """One attempt. `isolated` nodes get a stage of their own; `deferred` inputs are written after everything else."""

    def __init__(self, dataflow: Dataflow, isolated: set[Node], deferred: set[Buffer]) -> None:
        self._isolated = isolated
        self._level: dict[Node, int] = {}  # where it is computed; -1 for what is there from the start
        self._weight: dict[Node, int] = {}  # of the expression, counted as a tree
        self._homes: dict[Node, Buffer] = {}
        self._sinks: dict[int, list[Sink]] = defaultdict(list)
        self._stages: dict[int, list[Stage]] = defaultdict(list)
        self.culprits: list[Node] = []

        copies = [result for result in dataflow.results if not self._becomes_home(result)]
        # A cut ahead of a write into an input would cost a copy.
        self._assign_levels(dataflow.nodes, may_cut_streams=not any(result.in_place for result in copies))
        late = [result for result in copies if result.buffer in deferred]
        for result in late:
            self._store(result.node)
        for node, home in self._homes.items():
            self._produce(node, home)
        last = max(self._level.values(), default=0) + 2
        for result in copies:
            level = last if result.buffer in deferred else max(0, self._ready(result.node))
            self._sinks[level].append(Sink(result.node, result.buffer, result.layout, "", result.in_place))
        for level, sinks in self._sinks.items():
            for group in self._grouped(sinks):
                self._add_nests(level, group)
        self.levels = [self._stages[level] for level in sorted(self._stages)]

    def _becomes_home(self, result: Result) -> bool:
        if result.in_place or result.node in self._homes or result.buffer.size != result.node.size:
            return False
        self._homes[result.node] = result.buffer
        return True

    def _store(self, node: Node) -> None:
        if node not in self._homes:
            self._homes[node] = Buffer(node.dtype, node.size)

    def _is_fused(self, node: Node) -> bool:
        return node.kind not in nodes.IN_MEMORY and node not in self._isolated

    def _ready(self, node: Node) -> int:
        """The first level that can use it."""
        return self._level[node] + (not self._is_fused(node))

    def _assign_levels(self, ordered: list[Node], may_cut_streams: bool) -> None:
        floor = top = spent = 0
        streams: set[Node] = set()
        for node in ordered:
            if node.kind == nodes.MEMORY:
                self._level[node], self._weight[node] = -1, 1
                continue
            own = weight_of(node.detail, node.dtype) if node.kind == nodes.APPLY else int(node.kind != nodes.CONSTANT)
            spent += own
            if may_cut_streams and node.size >= _LONG_STREAM:
                streams.update(x for x in node.operands if x.kind == nodes.MEMORY and x.size == node.size)
            if spent > _EPOCH_WEIGHT or len(streams) > _MOST_STREAMS:
                floor, spent, streams = top + 1, own, set()
            loaded = [self._must_load(node, position) for position in range(len(node.operands))]
            level = floor
            for operand, must_load in zip(node.operands, loaded):
                level = max(level, self._level[operand] + 1 if must_load else self._ready(operand))
            for operand, must_load in zip(node.operands, loaded):
                earlier = self._level[operand] < level
                cheap = _CHEAP_AGAIN if self._level[operand] >= floor else 2
                if operand.kind != nodes.MEMORY and (must_load or (earlier and self._weight[operand] > cheap)):
                    self._store(operand)
                own += 1 if earlier and operand in self._homes else self._weight[operand]
            if not self._is_fused(node):
                self._store(node)
            self._level[node], self._weight[node] = level, min(own, _EPOCH_WEIGHT) if self._is_fused(node) else 1
            top = max(top, level)

    def _must_load(self, node: Node, position: int) -> bool:
        if node.kind in (nodes.ROUTINE, nodes.LOOKUP):
            return node.kind == nodes.ROUTINE or position == 1 or self._weight[node.operands[0]] > _CHEAP_BEHIND_VIEW
        if node.kind != nodes.VIEW:
            return False
        source = node.operands[0]
        weight = self._weight[source]
        if source.size == 1 or weight <= 2:  # hoisted out of every loop, or hardly more than a load
            return False
        row, stride = node.detail.axes[-1] if node.detail.axes else (1, 0)
        hoisted = stride == 0 and row >= 32
        repeated = node.size >= 2 * source.size and node.size > 1024 and not hoisted
        return weight > (4 if repeated else _CHEAP_BEHIND_VIEW)

    def _buffer_at(self, node: Node, level: int) -> Buffer | None:
        """An input has a home too when it is copied, and may have been overwritten by the time the copy is read."""
        return (self._homes.get(node) if max(0, self._level[node]) < level else None) or node.buffer

    def _produce(self, node: Node, home: Buffer) -> None:
        level = max(0, self._level[node])
        if node.kind == nodes.ROUTINE:
            operands = [operand.buffer or self._homes[operand] for operand in node.operands]
            self._stages[level].append(Routine(node.detail, operands, home))
        elif node.kind == nodes.REDUCE:
            self._sinks[level].append(Sink(node.operands[0], home, node.detail.layout, node.detail.name))
        elif node.kind == nodes.ASSEMBLE:
            self._sinks[level] += [Sink(piece, home, layout) for piece, layout in zip(node.operands, node.detail)]
        else:
            self._sinks[level].append(Sink(node, home, Layout.dense(node.size)))

    def _grouped(self, sinks: list[Sink]) -> list[list[Sink]]:
        """Sinks of one size share loops, if they reduce alike."""
        groups: dict[object, list[Sink]] = defaultdict(list)
        reduced_as: dict[int, Layout] = {}
        for sink in sinks:
            if sink.reduction:
                reduced_as.setdefault(sink.node.size, sink.layout)
        for sink in sinks:
            size = sink.node.size
            alone = sink.node in self._isolated and not sink.reduction
            groups[sink if alone else (size, sink.layout if sink.reduction else reduced_as.get(size))].append(sink)
        most = _EPOCH_WEIGHT  # a concatenation can bring any number
        return [group[start : start + most] for group in groups.values() for start in range(0, len(group), most)]

    def _add_nests(self, level: int, sinks: list[Sink]) -> None:
        try:
            nest = build_nest(sinks, lambda node: self._buffer_at(node, level))
        except NotAffineError as error:
            if len(sinks) == 1:
                self.culprits += error.culprits
                return
            parts = [[sink] for sink in sinks]
        else:
            parts = _independent_parts(nest, sinks)
            if len(parts) == 1:
                self._stages[level].append(nest)
                return
        for part in parts:
            self._add_nests(level, part)


def _independent_parts(nest: Nest, sinks: list[Sink]) -> list[list[Sink]]:
    """Long streams evict one another from the cache, so those that share nothing get their own loops."""
    if nest.in_place or nest.size < _LONG_STREAM or len(sinks) == 1 or len(nest.loads) + len(sinks) <= _FEW_STREAMS:
        return [sinks]
    leaders: dict[Term, Term] = {}

    def leader(term: Term) -> Term:
        while term in leaders:
            term = leaders[term]
        return term

    for term in nest.terms:
        for operand in {leader(operand) for operand in term.operands if operand.dims} - {term}:
            leaders[operand] = term
    parts: dict[Term, list[Sink]] = defaultdict(list)
    for sink, store in zip(sinks, nest.stores):
        parts[leader(store.term)].append(sink)
    return list(parts.values())
