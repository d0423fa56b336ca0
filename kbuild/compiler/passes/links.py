"""Which op makes each tensor of a graph, and which ops read it."""

from collections import defaultdict

from kbuild.description.graph import Graph, Op, Tensor

RESHAPING = frozenset({"Reshape", "BroadcastTo"})


class Links:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.results = graph, {x.id for x in graph.results}
        self.producers = {op.output.id: op for op in graph.ops}
        self.readers: dict[int, list[Op]] = defaultdict(list)
        for op in graph.ops:
            for operand in dict.fromkeys(x.id for x in op.inputs):
                self.readers[operand].append(op)

    def made_by(self, x: Tensor, *names: str) -> Op | None:
        op = self.producers.get(x.id)
        return op if op and op.name in names else None

    def unshaped(self, x: Tensor) -> Tensor:
        """What it is a reshape or a broadcast of."""
        while op := self.made_by(x, *RESHAPING):
            x = op.inputs[0]
        return x
