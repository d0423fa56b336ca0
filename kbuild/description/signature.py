"""A kernel's arguments, as its `.json` states them."""

from typing import Any

from kbuild.description.graph import Graph, as_written


def signature_of(graph: Graph) -> dict[str, list[dict[str, Any]]]:
    """`written` marks an input that the kernel assigns to, and is false for an output that it leaves unset."""
    inputs = [(x, position in graph.writes) for position, x in enumerate(graph.inputs)]
    outputs = [(output.declared, output.source is not None) for output in graph.outputs]
    return {
        side: [
            {"dtype": x.dtype.name, "shape": list(as_written(x.shape)), "written": written} for x, written in tensors
        ]
        for side, tensors in (("inputs", inputs), ("outputs", outputs))
    }
