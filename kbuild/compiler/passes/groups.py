"""A group of materialised nodes that share one loop nest, and whether two groups may and should be one."""

import itertools
import math
from collections.abc import Container, Iterable
from typing import Self

from kbuild.compiler.ir import nodes
from kbuild.compiler.ir.layout import Layout
from kbuild.compiler.ir.nest import Sink
from kbuild.compiler.ir.nodes import Contraction, Node
from kbuild.compiler.passes.costs import CostModel
from kbuild.compiler.passes.materialise import is_turned, own_weight
from kbuild.compiler.passes.merge_graph import Vertex
from kbuild.description.sizes import divides, hint, surely_at_least

Load = tuple[Node, tuple[Layout, ...]]  # a node in memory, and the views that it is read through
_COPY_AVOIDED = 1 << 60


class Reads:
    """What the expression of one node reads, and what it costs."""

    def __init__(self, root: Node, stored: Container[Node], computes_root: bool) -> None:
        self.loads: dict[Load, None] = {}
        self.cuts: set[int] = set()  # the sizes of the inner loops that its views need
        self.weight, self.is_turned = 1, False
        waiting: list[Load] = [(root, ())]
        seen = set(waiting)
        while waiting:
            node, views = load = waiting.pop()
            if node in stored and not (computes_root and node is root):
                self.loads[load] = None
                self.weight += 1
                continue
            self.weight += own_weight(node)
            operands = [(x, views) for x in node.operands]
            if isinstance(node, nodes.View):
                operands = [(node.operands[0], (*views, node.layout))]
                self.is_turned |= is_turned(node)
                self.cuts |= set() if views else cuts_of(node.layout)
            elif isinstance(node, nodes.Lookup):
                operands[1] = node.operands[1], (*views, node.base)
                self.cuts |= set() if views else cuts_of(node.base)
            waiting += [operand for operand in operands if operand not in seen]
            seen.update(operands)


def cuts_of(layout: Layout) -> set[int]:
    return {math.prod(extent for extent, _ in layout.axes[start:]) for start in range(1, len(layout.axes))}


class Group(Vertex):
    """Sinks of one size. With a product, they are its epilogue."""

    def __init__(self, producers: Iterable[Self], size: int) -> None:
        super().__init__(producers)
        self.size = size
        self.sinks: list[Sink] = []
        self.routine: nodes.Call | None = None
        self.computed: set[Node] = set()  # made one element at each point, so a neighbour can take it from a register
        self.finished_late: set[Node] = set()  # reductions and concatenations, whole only when all their loops end
        self.loads: dict[Load, None] = {}
        self.cuts: set[int] = set()
        self.weight = 0
        self.reduction: Layout | None = None
        self.is_turned = self.in_place = self.is_alone = False

    def absorb(self, other: Self) -> None:
        self.sinks += other.sinks
        self.routine, self.reduction = self.routine or other.routine, self.reduction or other.reduction
        self.computed |= other.computed
        self.finished_late |= other.finished_late
        self.loads |= other.loads
        self.cuts |= other.cuts
        self.weight += other.weight
        self.is_turned |= other.is_turned
        self.in_place |= other.in_place


def judge(a: Group, b: Group, costs: CostModel) -> float | str:
    """The bytes that one loop for both would save, or why they stay apart."""
    if a.size != b.size:
        return "their loops differ in size"
    if a.weight + b.weight > costs.most_weight:  # first, since the other tests take long for large groups
        return "the loop's body would be too long"
    return _obstacle(a, b) or _drawback(a, b, costs) or _saving(a, b, costs) or "they share too little data"


def _obstacle(a: Group, b: Group) -> str:
    """Why one loop would be wrong."""
    for producer, consumer in ((a, b), (b, a)):
        for node, views in consumer.loads:
            if node in producer.finished_late:
                return "one needs the whole of the other's result"
            if views and node in producer.computed:
                return "one reads the other's result in another order"
        if producer.in_place and not consumer.in_place and any(x is not producer for x in consumer.after):
            return "a write into an input comes last, and the other has readers"
    cuts = sorted(a.cuts | b.cuts, key=hint)
    if a.is_alone or b.is_alone or not all(itertools.starmap(divides, itertools.pairwise(cuts))):
        return "no loops fit the shapes of both"
    if a.reduction and b.reduction and a.reduction != b.reduction:
        return "they reduce along different axes"
    if not (routine := a.routine or b.routine):
        return ""
    if (a.routine and b.routine) or not isinstance(routine.operation, Contraction):
        return "a product, scan, scatter or attention has loops of its own"
    if a.reduction or b.reduction or a.in_place or b.in_place:
        return "a product's epilogue can neither reduce nor write into an input"
    if not surely_at_least(routine.operation.a_depth.size, 1):
        return "the product may have no terms"
    fits = not cuts or divides(routine.operation.columns, cuts[0])
    return "" if fits else "the product's rows do not fit the other's loops"


def _drawback(a: Group, b: Group, costs: CostModel) -> str:
    """Why one loop would be slower."""
    weight, is_long = a.weight + b.weight, hint(a.size) >= costs.long_stream
    if a.in_place and b.in_place:
        return ""
    is_heavy = a.routine or b.routine or a.reduction or b.reduction or weight > costs.turning_weight
    if a.is_turned != b.is_turned and is_heavy:
        return "one transposes, which needs a light loop"
    if not is_long:
        return ""
    computed = a.computed | b.computed
    streams = sum(hint(node.size) >= costs.long_stream and node not in computed for node, _ in a.loads | b.loads)
    return "the loop would read too many tensors at once" if streams > costs.most_streams else ""


def _saving(a: Group, b: Group, costs: CostModel) -> float:
    # Two inputs can be one pointer, so apart, a write would need a copy, or on the GPU would race with a read.
    if (a.in_place and b.in_place) or (costs.recomputes and (a.in_place or b.in_place)):
        return _COPY_AVOIDED
    passed = [x for one, other in ((a, b), (b, a)) for x, _ in one.loads if x in other.computed]
    saved = sum((3 if isinstance(node, nodes.Call) else 2) * hint(node.size) * node.dtype.size for node in passed)
    if a.routine or b.routine:  # an epilogue's loads are slower than a plain loop's
        return saved
    shared = [node for node, views in b.loads if (node, views) in a.loads]
    saved += sum(hint(node.size) * node.dtype.size for node in shared if 4 * hint(node.size) >= hint(a.size))
    return saved or (hint(a.size) < costs.long_stream and a.level == b.level and bool(shared))
