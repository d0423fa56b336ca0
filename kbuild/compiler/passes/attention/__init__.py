"""Turns attention and its gradients into sweeps.

Attention is known by its data flow, however a model spells it: products make scores, elementwise ops and sums along
the rows follow, among them a softmax, and products use them up. Where the results of one sweep lead back to the scores,
as from a forward pass to its gradient, a later sweep computes the scores again.
"""

from kbuild.compiler.passes.attention.region import find_region
from kbuild.compiler.passes.attention.sweeping import WHOLE, with_sweeps
from kbuild.compiler.passes.links import Links
from kbuild.compiler.passes.pins import Pins
from kbuild.compiler.passes.rewrite import simplified
from kbuild.description.graph import Graph, Op
from kbuild.description.sizes import is_known

_LEAST_SCORES = 1 << 18  # in one batch; fewer are quicker to keep than to compute again
_MOST_DEPTH, _MOST_LONE_DEPTH = (
    256,
    128,
)  # the second with one batch, where a deeper product is more likely a classifier


def sweep_attention(graph: Graph, pins: Pins) -> Graph:
    is_pinned = pins.everywhere.startswith("attention.")
    sources = [op for op in graph.ops if op.name == "MatMul" and _may_give_scores(op, is_pinned)]
    if not sources or pins.everywhere == f"attention.{WHOLE}" or not is_known(*(x.size for x in graph.inputs)):
        return graph
    links, is_changed = Links(simplified(graph)), False
    for source in sources:
        if source.output.id in links.producers and (region := find_region(links, source.output)):
            links, is_changed = Links(with_sweeps(links, region, pins)), True
    return links.graph if is_changed else graph


def _may_give_scores(op: Op, is_pinned: bool) -> bool:
    (rows, columns), depth = op.output.shape[-2:], op.inputs[0].shape[-1]
    if (
        not is_known(op.output.size, depth)
        or op.output.dtype.kind != "f"
        or min(rows, columns, op.output.size, depth + 1) < 2
    ):
        return False
    most_depth = _MOST_DEPTH if op.output.size > rows * columns else _MOST_LONE_DEPTH
    return is_pinned or (rows * columns >= _LEAST_SCORES and depth <= min(most_depth, rows // 2, columns // 2))
