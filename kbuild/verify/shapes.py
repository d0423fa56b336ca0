"""Sizes at which to try a kernel whose description has unknown dimensions."""

from collections.abc import Iterator, Mapping

from kbuild.description import Description, DescriptionError, Graph, parse
from kbuild.description.sizes import extents_in, substituted
from kbuild.description.specialise import specialise, unknown_dimensions
from kbuild.description.usual_sizes import cases_of

_SIZES = (19, 35, 24)  # over one vector and over two; the last suits a reshape that divides
_MOST_GRAPHS = 4


def sample_graphs(description: Description) -> list[Graph]:
    """Static graphs that the description allows. Where it can, an unknown dimension is also a broadcasting 1."""
    dimensions = unknown_dimensions(description)
    graphs: list[Graph] = []
    for sizes in dict.fromkeys(_candidates(description)):
        by_symbol = {dimension.names[-1]: size for dimension, size in zip(dimensions, sizes)}
        if graph := graph_at(description, by_symbol):
            graphs.append(graph)
        if len(graphs) == _MOST_GRAPHS:
            break
    return graphs


def graph_at(description: Description, sizes: Mapping[str, int]) -> Graph | None:
    """What the kernel does at these sizes. None if the description does not allow them."""
    try:
        graph = parse(specialise(description, sizes)).graph
    except DescriptionError:
        return None
    if not graph or not description.graph:
        return None
    # The result of an `Assign` that is declared [1] stays unset, also where the input happens to be that small.
    pairs = zip(graph.outputs, description.graph.outputs)
    return graph._replace(outputs=tuple(x if any_size.source else x._replace(source=None) for x, any_size in pairs))


def _candidates(description: Description) -> Iterator[tuple[int, ...]]:
    dimensions, inputs = unknown_dimensions(description), cases_of(description)[0].graph.inputs
    usual = [inputs[dimension.group].shape[dimension.axis] for dimension in dimensions]
    free = sorted(set().union(*map(extents_in, usual)))
    for size in _SIZES:
        for step in (1, 0):  # extents that differ, and equal ones in case their symbols demand it
            values = {atom: size + step * (number % 3) for number, atom in enumerate(free)}
            sizes = tuple(substituted(extent, values) for extent in usual)
            yield sizes
            yield tuple(1 if dimension.group == 0 else n for dimension, n in zip(dimensions, sizes))
        yield (1,) * len(dimensions)
    yield tuple(
        max(1, d.constraints.get("min", 1), d.constraints.get("divisor", 0) + d.constraints.get("remainder", 0))
        for d in dimensions
    )
