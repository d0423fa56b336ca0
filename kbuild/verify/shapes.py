"""Sizes at which to try a kernel whose description has unknown dimensions."""

import contextlib
from collections.abc import Iterator

from kbuild.description import Description, DescriptionError, Graph, parse
from kbuild.description.specialise import specialise, unknown_dimensions

_ODD_SIZES = (19, 35, 24)  # over one vector and over two; the last suits a reshape that divides
_MOST_GRAPHS = 4


def sample_graphs(description: Description) -> list[Graph]:
    """Static graphs that the description allows. Where it can, an unknown dimension is also a broadcasting 1."""
    dimensions = unknown_dimensions(description)
    graphs: list[Graph] = []
    for sizes in dict.fromkeys(_candidates(description)):
        by_symbol = {dimension.names[-1]: size for dimension, size in zip(dimensions, sizes)}
        with contextlib.suppress(DescriptionError):
            if graph := parse(specialise(description, by_symbol)).graph:
                graphs.append(graph)
        if len(graphs) == _MOST_GRAPHS:
            break
    return graphs


def _candidates(description: Description) -> Iterator[tuple[int, ...]]:
    assert description.graph
    dimensions, inputs = unknown_dimensions(description), description.graph.inputs
    # What each dimension broadcasts against, counting axes from the last.
    ends = [len(inputs[dimension.group].shape) - dimension.axis for dimension in dimensions]
    operands = [*inputs, *(x for op in description.graph.ops for x in op.inputs)]
    operands += [output.declared for output in description.graph.outputs]
    known = [max(x.shape[-end] for x in operands if len(x.shape) >= end) for end in ends]
    for size in _ODD_SIZES:
        sizes = tuple(extent if extent > 1 else size + end for extent, end in zip(known, ends))
        yield sizes
        yield tuple(1 if dimension.group == 0 else n for dimension, n in zip(dimensions, sizes))
        yield tuple(size + end for end in ends)
        yield (size,) * len(dimensions)
        yield (1,) * len(dimensions)
    yield tuple(
        max(1, d.constraints.get("min", 1), d.constraints.get("divisor", 0) + d.constraints.get("remainder", 0))
        for d in dimensions
    )
