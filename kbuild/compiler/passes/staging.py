"""The passes from flat nodes to levels of stages, in order."""

from typing import NamedTuple

from kbuild.compiler.ir.nodes import Buffer, Dataflow, Node
from kbuild.compiler.ir.stages import Stage
from kbuild.compiler.passes.costs import CostModel
from kbuild.compiler.passes.fusion import Fusion
from kbuild.compiler.passes.hazards import overwritten_too_soon
from kbuild.compiler.passes.ordering import order
from kbuild.compiler.passes.tiling import Refusals, tile


class Staging(NamedTuple):
    levels: list[list[Stage]]  # the stages of one level can run side by side
    fusion: Fusion
    tile_refusals: Refusals


def plan_stages(dataflow: Dataflow, costs: CostModel) -> Staging:
    isolated: set[Node] = set()
    deferred: set[Buffer] = set()
    while True:
        fusion = Fusion(dataflow, costs, isolated, deferred)
        if fusion.culprits:
            assert not isolated.issuperset(fusion.culprits)
            isolated.update(fusion.culprits)
            continue
        tiled, refusals = tile(fusion.stages, fusion.last_copies, costs)
        levels = order(tiled)
        if not (overwritten := overwritten_too_soon(levels)):
            return Staging([*levels, list(fusion.last_copies)] if fusion.last_copies else levels, fusion, refusals)
        assert not deferred.issuperset(overwritten)
        deferred.update(overwritten)
