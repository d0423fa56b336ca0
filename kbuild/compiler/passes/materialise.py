"""Decides which nodes are materialised: computed once by a loop of their own, and not inside each reader's expression.

The rules look only at a node's neighbours. Fusion may later put a node and all its readers into one loop, and then it
never reaches memory after all.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from kbuild.compiler.ir import nodes
from kbuild.compiler.ir.nodes import Dataflow, Node
from kbuild.compiler.ir.weights import weight_of
from kbuild.compiler.passes.costs import CostModel
from kbuild.description.sizes import hint

_CHEAP_BEHIND_VIEW = 64  # where each element is still computed about once
_CHEAP_TO_REPEAT = 4  # behind a view that reads each element many times
_TURNED_ELEMENTS = 4096


def own_weight(node: Node) -> int:
    if isinstance(node, nodes.Apply):
        return weight_of(node.op, node.dtype)
    return int(not isinstance(node, nodes.Constant | nodes.View))


def is_turned(node: Node) -> bool:
    """Whether it is a large view that walks across the rows of its source."""
    if (
        not isinstance(node, nodes.View)
        or hint(node.size) < _TURNED_ELEMENTS
        or abs(hint(node.layout.last_stride)) <= 4
    ):
        return False
    return any(stride == 1 for _, stride in node.layout.axes)


class _Expression(NamedTuple):
    weight: int = 1  # counted as a tree
    streams: frozenset[Node] = frozenset()  # materialised nodes, and turned views of them


def materialise(dataflow: Dataflow, forced: Iterable[Node], costs: CostModel) -> set[Node]:
    return _Materialiser(dataflow, forced, costs).stored


class _Materialiser:
    def __init__(self, dataflow: Dataflow, forced: Iterable[Node], costs: CostModel) -> None:
        self._costs, self.stored = costs, set(forced)
        self._uses = Counter(x for node in dataflow.nodes for x in set(node.operands))
        self._uses.update(result.node for result in dataflow.results)
        self._read_turned = {node.operands[0] for node in dataflow.nodes if is_turned(node)}
        self._expressions: dict[Node, _Expression] = {}
        for node in dataflow.nodes:
            if isinstance(node, nodes.Stored):
                self.stored.add(node)
            if isinstance(node, nodes.Call | nodes.Lookup):
                self.stored.update(node.operands[isinstance(node, nodes.Lookup) :])
        for node in dataflow.nodes:
            self._visit(node)

    def _seen(self, node: Node) -> _Expression:
        """What a reader takes into its own expression."""
        if node not in self.stored:
            return self._expressions[node]
        return _Expression(1, frozenset([node] * (hint(node.size) >= self._costs.long_stream)))

    def _expression(self, node: Node) -> _Expression:
        parts = list(map(self._seen, node.operands))
        streams = frozenset[Node]().union(*(part.streams for part in parts))
        weight = own_weight(node) + sum(part.weight for part in parts)
        return _Expression(weight, frozenset([node]) if is_turned(node) and len(streams) < 2 else streams)

    def _visit(self, node: Node) -> None:
        if isinstance(node, nodes.Memory | nodes.Call | nodes.Assemble):
            return
        costs = self._costs
        if isinstance(node, nodes.View | nodes.Lookup) and not costs.recomputes and self._is_too_heavy_behind(node):
            self.stored.add(node.operands[0])
        found = self._expression(node)
        turned = [x for x in found.streams if x not in self.stored]
        if 0 < len(turned) < len(found.streams) and (
            isinstance(node, nodes.Reduce) or found.weight > costs.turning_weight
        ):
            self.stored.update(turned)
        for operand in sorted(node.operands, key=lambda x: -self._seen(x).weight):
            if found.weight > costs.most_weight or len(found.streams) > costs.most_streams:
                self.stored.add(operand)
                found = self._expression(node)
        self._expressions[node] = found
        # Each product has one epilogue, so a sum of many is a chain of them.
        products = sum(isinstance(x, nodes.Call) and self._uses[x] == 1 for x in found.streams)
        joins_products = products > 1 and isinstance(node, nodes.Apply)
        is_shared = self._uses[node] > 1 and not costs.recomputes
        if joins_products or (is_shared and not self._is_cheap(node, found, products)):
            self.stored.add(node)

    def _is_cheap(self, node: Node, found: _Expression, products: int) -> bool:
        if node.size == 1:  # it is hoisted out of every loop
            return found.weight <= _CHEAP_BEHIND_VIEW
        if isinstance(node, nodes.View):
            return found.weight <= self._costs.cheap_weight and not is_turned(node)
        if products or found.weight > self._costs.cheap_weight or any(x not in self.stored for x in found.streams):
            return False
        return len(found.streams) <= (2 if self._uses[node] == 2 and node not in self._read_turned else 1)

    def _is_too_heavy_behind(self, view: nodes.View | nodes.Lookup) -> bool:
        source = view.operands[0]
        found, size, source_size = self._seen(source), hint(view.size), hint(source.size)
        if isinstance(source, nodes.View) and isinstance(
            view, nodes.View
        ):  # such as transposed weights, which every pixel would gather again
            is_strided = abs(hint(source.layout.last_stride)) > 1 and view.layout.last_stride == 1
            return is_strided and size >= max(4 * source_size, _TURNED_ELEMENTS)
        if source.size == 1 or found.weight <= 2:
            return False
        if isinstance(view, nodes.Lookup):
            return found.weight > _CHEAP_BEHIND_VIEW
        if is_turned(view) and any(isinstance(x, nodes.Call) and self._uses[x] == 1 for x in found.streams):
            return True  # it is free as the product's epilogue
        row, stride = view.layout.axes[-1] if view.layout.axes else (1, 0)
        is_hoisted = stride == 0 and hint(row) >= 32
        repeats = size >= 2 * source_size and size > 1024 and not is_hoisted
        return found.weight > (_CHEAP_TO_REPEAT if repeats else _CHEAP_BEHIND_VIEW)
