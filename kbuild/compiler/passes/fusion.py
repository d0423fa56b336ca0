"""Fuses materialised nodes into loop nests, and gives products their epilogues."""

import functools
from collections import defaultdict, deque
from collections.abc import Iterator, Set

from kbuild.compiler.ir import nodes
from kbuild.compiler.ir.layout import Layout
from kbuild.compiler.ir.nest import Nest, NotAffineError, Sink, build_nest
from kbuild.compiler.ir.nodes import Buffer, Dataflow, Node
from kbuild.compiler.ir.stages import Part, Routine
from kbuild.compiler.passes.costs import CostModel
from kbuild.compiler.passes.groups import Group, Reads, cuts_of, judge
from kbuild.compiler.passes.materialise import materialise
from kbuild.description.sizes import divides

_NEIGHBOURS = 4  # of the earlier readers of a tensor, only the latest are tried


def _memory_of(node: Node) -> Buffer | None:
    return node.buffer if isinstance(node, nodes.Memory) else None


class Fusion:
    """One attempt. If it finds `culprits`, whose addresses fit no loops, the next attempt must have them `isolated`.

    An isolated node gets loops of its own. A `deferred` input is written by a copy, after all other work.
    """

    def __init__(self, dataflow: Dataflow, costs: CostModel, isolated: Set[Node], deferred: Set[Buffer]) -> None:
        self._costs, self._isolated = costs, isolated
        self._buffers: dict[Node, Buffer] = {}
        self._makers: dict[Node, list[Group]] = defaultdict(list)
        self._readers: dict[Node, list[Group]] = defaultdict(list)
        self._neighbours: dict[object, deque[Group]] = defaultdict(lambda: deque(maxlen=_NEIGHBOURS))
        self._groups: list[Group] = []
        self.culprits: list[Node] = []

        copies: list[Sink] = []
        for node, buffer, layout, in_place in dataflow.results:
            is_read_back = isinstance(node, nodes.Stored) or not costs.recomputes
            if in_place or node in self._buffers or _memory_of(node) or buffer.size != node.size or not is_read_back:
                copies.append(Sink(node, buffer, layout, "", in_place))
            else:
                self._buffers[node] = buffer
        self._stored = materialise(dataflow, [*self._buffers, *isolated], costs)
        for node in dataflow.nodes:
            if node in self._stored:
                self._buffers.setdefault(node, _memory_of(node) or Buffer(node.dtype, node.size))
                self._produce(node)
        late = [self._deferred(sink) for sink in copies if sink.buffer in deferred]
        for sink in sorted((x for x in copies if x.buffer not in deferred), key=lambda x: x.in_place):
            self._add(sink)
        groups = sorted((group for group in self._groups if not group.merged_into), key=lambda group: group.level)
        self._stage_of = {group: stage for group in groups if (stage := self._build(group))}
        self.stages = list(self._stage_of.values())  # each after those that it reads
        self.last_copies = [build_nest([sink], _memory_of) for sink in late]

    def refusals(self) -> Iterator[tuple[Part, Part, str]]:
        """Each producer and consumer that do not share a nest, and why."""
        for group, stage in self._stage_of.items():
            for producer in group.before:
                verdict = judge(producer, group, self._costs)
                reason = verdict if isinstance(verdict, str) else "another stage has to run between them"
                yield self._stage_of[producer], stage, reason

    def _deferred(self, sink: Sink) -> Sink:
        waiting = nodes.Memory(sink.node.dtype, sink.node.size, (), Buffer(sink.node.dtype, sink.node.size))
        self._add(Sink(sink.node, waiting.buffer, Layout.dense(waiting.size)))
        return sink._replace(node=waiting)

    def _produce(self, node: Node) -> None:
        buffer = self._buffers[node]
        if isinstance(node, nodes.Call):
            group = Group((maker for x in node.operands for maker in self._makers[x]), node.size)
            group.routine, group.computed = node, {node}
            group.loads = {(x, (Layout(()),)): None for x in node.operands}  # in an order of its own
            self._register(group, node)
        elif isinstance(node, nodes.Reduce):
            self._add(Sink(node.operands[0], buffer, node.layout, node.op), node)
        elif isinstance(node, nodes.Assemble):
            for piece, layout in zip(node.operands, node.layouts):
                self._add(Sink(piece, buffer, layout), node)
        elif not isinstance(node, nodes.Memory):
            self._add(Sink(node, buffer, Layout.dense(node.size)), node)

    def _add(self, sink: Sink, made: Node | None = None) -> None:
        reads, size = Reads(sink.node, self._stored, made is sink.node), sink.node.size
        group = Group((maker for node, _ in reads.loads for maker in self._makers[node]), size)
        group.sinks, group.loads, group.weight, group.is_turned = [sink], reads.loads, reads.weight, reads.is_turned
        group.cuts, group.reduction = reads.cuts | cuts_of(sink.layout), sink.layout if sink.reduction else None
        group.in_place, group.is_alone = sink.in_place, bool(self._isolated) and self._touches_isolated(sink, reads)
        if made:
            (group.computed if made is sink.node else group.finished_late).add(made)
        self._register(group, made)
        keys = [*((size, load) for load in reads.loads), *[size] * (sink.in_place or self._costs.recomputes)]
        neighbours = [other for key in keys for other in reversed(self._neighbours[key])]
        for key in keys:
            self._neighbours[key].append(group)
        group.merge_greedily(neighbours, functools.partial(judge, costs=self._costs))

    def _touches_isolated(self, sink: Sink, reads: Reads) -> bool:
        return sink.node in self._isolated or any(node in self._isolated for node, _ in reads.loads)

    def _register(self, group: Group, made: Node | None) -> None:
        self._groups.append(group)
        for node, _ in group.loads:
            self._readers[node].append(group)
        if made:
            self._makers[made].append(group)

    def _is_internal(self, node: Node, group: Group) -> bool:
        return self._buffers[node].is_scratch and all(reader.current() is group for reader in self._readers[node])

    def _build(self, group: Group) -> Part | None:
        product = group.routine
        internal = {self._buffers[node] for node in group.computed if self._is_internal(node, group)}
        sinks = [sink for sink in group.sinks if sink.buffer not in internal]
        if not product:
            return self._nest(group, sinks, {})
        operands, result = [self._buffers[x] for x in product.operands], self._buffers[product]
        if not sinks:
            return Routine(product.operation, operands, result)
        if result not in internal:
            sinks.append(Sink(product, result, Layout.dense(product.size)))
        in_registers = Buffer(product.dtype, product.size)
        epilogue = self._nest(group, sinks, {product: in_registers})
        assert isinstance(product.operation, nodes.Contraction)
        if epilogue and not divides(
            product.operation.columns, epilogue.extents[-1]
        ):  # a view of a view has cut the rows
            self.culprits.append(product)
        return Routine(product.operation, operands, in_registers, epilogue)

    def _nest(self, group: Group, sinks: list[Sink], own: dict[Node, Buffer]) -> Nest | None:
        try:
            return build_nest(sinks, lambda node: own.get(node) if node in group.computed else self._buffers.get(node))
        except NotAffineError as error:
            new = [node for node in error.culprits if node not in self._isolated]
            self.culprits += new or [sink.node for sink in group.sinks]
            return None
