"""The graphs that serve the calls of a kernel whose sizes are unknown.

A description's own graph allows each unknown extent to be 0, or a 1 that is broadcast. That keeps loops apart and
addresses irregular. In most calls no extent is 0 and those that meet are equal. A second graph takes that for granted.
"""

from typing import NamedTuple

from kbuild.description import named_sizes, sizes
from kbuild.description.errors import DescriptionError
from kbuild.description.graph import Graph
from kbuild.description.parse import Description
from kbuild.description.sizes import Atom, Condition
from kbuild.description.translate import Translation


class Case(NamedTuple):
    graph: Graph
    conditions: list[Condition]  # all that a call must meet


def cases_of(description: Description) -> list[Case]:
    """The usual case if there is one, and then the description's own graph unless no call is left with work to do."""
    graph = description.graph
    assert graph
    general = Case(graph, list(graph.conditions))
    usual = None if description.document.get(named_sizes.KEY) else _usual_case(description)
    if not usual:
        return [general]
    results = [*usual.graph.writes.values(), *(source for _, source in usual.graph.outputs if source)]
    unknown = set(unknown_inputs(usual.graph))
    is_empty_at_zero = all(unknown <= set(atoms) for x in results for atoms in sizes.terms_of(x.size))
    may_broadcast = any(condition.broadcasts for condition in graph.conditions)
    return [usual] if is_empty_at_zero and not may_broadcast else [usual, general]


def unknown_inputs(graph: Graph) -> list[Atom]:
    return [atom for x in graph.inputs for extent in x.shape if (atom := sizes.only_atom(extent, "extent"))]


def _usual_case(description: Description) -> Case | None:
    """None if the description can only be called with some extent broadcast."""
    graph, document = description.graph, description.document
    assert graph
    values = _equated(graph)
    shapes = [tuple(sizes.substituted(extent, values) for extent in x.shape) for x in graph.inputs]
    try:
        usual = Translation.of(document).run(shapes)
    except DescriptionError:
        return None
    pairs = (pair for x, shape in zip(graph.inputs, shapes) for pair in zip(x.shape, shape))
    conditions = [
        Condition(given, value) if given != value else Condition(sizes.differs(given, 0), 1)
        for given, value in pairs
        if not sizes.is_known(given)
    ]
    return usual and Case(usual, [*conditions, *usual.conditions])


def _equated(graph: Graph) -> dict[Atom, int]:
    """Each unknown extent of the inputs, in terms of as few as the conditions leave."""
    values = {x: sizes.unknown_extent(x.operands[0], x.operands[1], 1, x.hint) for x in unknown_inputs(graph)}
    for condition in graph.conditions:
        left, right = (sizes.substituted(side, values) for side in (condition.left, condition.right))
        if not sizes.extents_in(left) | sizes.extents_in(right) <= values.keys():
            continue  # it is about an output
        for one, other in ((right, left), (left, right)):
            if (atom := sizes.only_atom(one, "extent")) and atom not in sizes.extents_in(other):
                values = {x: sizes.substituted(value, {atom: other}) for x, value in values.items()}
                break
    return values
