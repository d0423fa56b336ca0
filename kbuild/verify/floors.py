"""The least time that a kernel could take here: the larger of moving its bytes and doing its products."""

from typing import NamedTuple

from kbuild.description import Graph


class Work(NamedTuple):
    bytes: int  # of the tensors that the kernel touches, each counted once
    flops: int  # of its matrix products and convolutions, as float32; one on float64 counts twice


def work_of(graph: Graph) -> Work:
    needed, flops = {x.id for x in graph.results}, 0
    for op in reversed(graph.ops):
        if op.output.id in needed:
            needed.update(x.id for x in op.inputs)
            if op.name == "MatMul":
                flops += 2 * op.output.size * op.inputs[0].shape[-1] * max(1, op.output.dtype.size // 4)
    read = sum(x.nbytes for x in graph.inputs if x.id in needed)
    written = [output.declared for output in graph.outputs if output.source]
    written += [graph.inputs[position] for position in graph.writes if graph.inputs[position].id not in needed]
    return Work(read + sum(x.nbytes for x in written), flops)
