"""Finds the ops that work on one attention's scores, and the order in which sweeps can do them."""

from collections import defaultdict
from typing import NamedTuple

from kbuild.compiler.passes.links import RESHAPING, Links
from kbuild.description.dtypes import Number
from kbuild.description.graph import ELEMENTWISE, Op, Shape, Tensor

_MOST_OPS = 128  # on the scores, and in a chain of others that a block computes


def matrix_of(x: Tensor) -> Shape:
    return (1, 1, *x.shape)[-2:]


def swaps_last_axes(op: Op) -> bool:
    rank = len(op.output.shape)
    return op.name == "Transpose" and op.attrs["perm"] == (*range(rank - 2), rank - 1, rank - 2)


class Softmax(NamedTuple):
    """The exponentials of some scores, less each row's greatest."""

    scores: Tensor
    greatest: Tensor
    powers: Tensor
    floor: Number | None  # the least that `greatest` can be, if it is kept finite


class Region(NamedTuple):
    batches: int
    rows: int
    columns: int
    members: dict[int, bool]  # each tensor with an element for each score, and whether its columns come first
    sinks: list[Op]  # the sums along rows and the products that use them up, in the graph's order
    softmax: Softmax


def find_region(links: Links, source: Tensor) -> Region | None:
    """None if this product's result is not scores, or if anything else needs some of them whole."""
    matrix, members, waiting = matrix_of(source), {source.id: False}, [source]
    sinks: set[int] = set()

    def is_full(x: Tensor) -> bool:
        return x.size == source.size and matrix_of(x) == matrix and x.dtype.kind != "c"

    def add(x: Tensor, is_turned: bool = False) -> None:
        if x.id not in members:
            members[x.id] = is_turned
            waiting.append(x)

    while waiting:
        x = waiting.pop()
        if x.id in links.results or len(members) > _MOST_OPS:
            return None
        for op in links.readers[x.id]:
            if op.name in ELEMENTWISE and is_full(op.output) and not members[x.id]:
                add(op.output)
                for other in _products_behind(links, [y for y in op.inputs if is_full(y) and y.id not in members]):
                    add(other)
            elif op.name == "Cast" and op.output.dtype.kind != "c":
                add(op.output, is_turned=True)
            elif swaps_last_axes(op) or (op.name in RESHAPING and _only_regroups_batches(op)):
                add(op.output, members[x.id] != swaps_last_axes(op))
            elif _can_end(op, x, members[x.id]):
                sinks.add(op.output.id)
            else:
                return None
    ordered = [op for op in links.graph.ops if op.output.id in sinks]
    if any(op.output.id in members or sum(x.id in members for x in op.inputs) != 1 for op in ordered):
        return None
    if {op.output.dtype for op in ordered} != {source.dtype} or all(op.name != "MatMul" for op in ordered):
        return None
    softmax = next(filter(None, (_softmax(links, links.producers[x], sinks) for x in members)), None)
    return softmax and Region(source.size // (matrix[0] * matrix[1]), matrix[0], matrix[1], members, ordered, softmax)


def _only_regroups_batches(op: Op) -> bool:
    return matrix_of(op.output) == matrix_of(op.inputs[0]) and op.output.size == op.inputs[0].size


def _can_end(op: Op, scores: Tensor, is_turned: bool) -> bool:
    if op.name == "MatMul":
        return op.output.size > 0 and op.output.shape[:-2] == scores.shape[:-2]
    return op.name in ("ReduceSum", "ReduceMax") and op.attrs["axes"] == (len(scores.shape) - 1,) and not is_turned


def _products_behind(links: Links, tensors: list[Tensor]) -> list[Tensor]:
    """Those that these are computed from element by element, such as the gradient of the scores."""
    found, seen = [], set[int]()
    while tensors and len(seen) < _MOST_OPS:
        x = tensors.pop()
        if (op := links.producers.get(x.id)) and x.id not in seen:
            seen.add(x.id)
            found += [x] * (op.name == "MatMul" and op.inputs[0].size > 0)
            if op.name in ELEMENTWISE or op.name in RESHAPING:
                tensors += [y for y in op.inputs if y.size == x.size and matrix_of(y) == matrix_of(x)]
    return found


def _softmax(links: Links, power: Op, sinks: set[int]) -> Softmax | None:
    if power.name != "Exp" or not (shift := links.made_by(power.inputs[0], "Sub")):
        return None
    scores, greatest = shift.inputs
    if greatest.id not in sinks or not (reduction := links.made_by(greatest, "ReduceMax")):
        return None
    bound = links.made_by(reduction.inputs[0], "Maximum")
    if bound and bound.inputs[0].id == scores.id and (floor := bound.inputs[1].value) and len(floor) == 1:
        return Softmax(scores, greatest, power.output, floor[0])
    return Softmax(scores, greatest, power.output, None) if reduction.inputs[0].id == scores.id else None


class Phases:
    """Sweeps are numbered from 0. Each runs after the other ops that it needs.

    In a training step, sweep 0 gives the result and each row's total. The inverse of that total is `within` 0 and
    `before` 1. The result's slope is `before` 1 too, so the gradients, which need it, are sweep 1's.
    """

    def __init__(self, links: Links, region: Region) -> None:
        self.before: dict[int, int] = defaultdict(int)  # the first sweep that a tensor can be computed whole before
        self.within: dict[int, int] = {}  # the first whose blocks can compute their part of it, if any can
        self.after_sums: dict[int, int] = {}  # the last whose sums along the rows a block needs to compute it, if any
        sinks, depths = {op.output.id for op in region.sinks}, dict[int, int]()
        for op in links.graph.ops:
            result, is_sink = op.output.id, op.output.id in sinks
            self.before[result] = max((self.before[x.id] for x in op.inputs), default=0)
            depth = 1 + max((depths.get(x.id, 0) for x in op.inputs), default=0)
            if not (is_sink or result in region.members or (_follows_rows(op, region) and depth < _MOST_OPS)):
                continue
            parts = [x.id for x in op.inputs if x.id in self.within and (op.name != "MatMul" or x.id in region.members)]
            phase = max(self.within[x.id] if x.id in parts else self.before[x.id] for x in op.inputs)
            if sums := [self.after_sums[x] for x in parts if x in self.after_sums]:
                self.after_sums[result] = max(sums)
            if is_sink:
                self.before[result] = phase + 1
            if is_sink and op.name != "MatMul":
                self.after_sums[result] = phase
            if not is_sink or op.name != "MatMul":
                self.within[result], depths[result] = phase, depth


def _follows_rows(op: Op, region: Region) -> bool:
    """Whether a block can compute its own rows of the result."""
    fits = matrix_of(op.output) in ((region.rows, 1), (region.rows, region.columns)) and op.output.dtype.kind != "c"
    if op.name == "Reshape":
        return (
            fits
            and matrix_of(op.inputs[0]) == matrix_of(op.output)
            and op.output.size % (region.batches * region.rows) == 0
        )
    return fits and (op.name in ELEMENTWISE or op.name == "BroadcastTo") and all(x.dtype.kind != "c" for x in op.inputs)
