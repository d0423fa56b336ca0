"""Decides which tensors a dynamic kernel keeps in memory, and for how long."""

from typing import NamedTuple

from kbuild.description.graph import REDUCTIONS, Graph, Op, Tensor, same_layout

_EPOCH_OPS = 64  # no expression spans more, which bounds what is computed twice


class Level(NamedTuple):
    """Loops that read only what earlier levels stored."""

    stored: list[Tensor]
    expired: list[Tensor]  # no later level reads these


def reinterprets(op: Op) -> bool:
    return op.name == "Reshape" and not same_layout(op.inputs[0].shape, op.output.shape)


def plan(graph: Graph) -> list[Level]:
    stored, computed_in = _stored_tensors(graph)
    levels = [Level([], []) for _ in range(max(computed_in.values(), default=0) + 1)]
    last_read = {tensor.id: len(levels) for tensor in graph.writes.values()}  # inputs change after every level
    for op in reversed(graph.ops):
        # What is not stored is computed again, from its operands, wherever it is read.
        level = computed_in[op.output.id] if op.output.id in stored else last_read.get(op.output.id, 0)
        for x in op.inputs:
            last_read[x.id] = max(level, last_read.get(x.id, 0))
    for number, tensor in stored.items():
        first = computed_in.get(number, 0)
        levels[first].stored.append(tensor)
        if (last := max(first, last_read.get(number, 0))) < len(levels):
            levels[last].expired.append(tensor)
    return levels


def _stored_tensors(graph: Graph) -> tuple[dict[int, Tensor], dict[int, int]]:
    """The tensors that go through memory, and the level in which each op's result is computed."""
    stored = {tensor.id: tensor for tensor in graph.writes.values()}
    levels: dict[int, int] = {}
    epochs: dict[int, int] = {}
    late: set[int] = set()  # usable only from the level after their own
    floor = top = 0
    for position, op in enumerate(graph.ops):
        floor = top + 1 if position and position % _EPOCH_OPS == 0 else floor
        epochs[op.output.id] = floor
        level, moves = floor, op.name == "Transpose" or reinterprets(op)
        for x in (x for x in op.inputs if x.id in epochs):
            if moves or epochs[x.id] < floor:
                stored[x.id] = x
            level = max(level, levels[x.id] + (moves or x.id in late))
        levels[op.output.id] = level
        top = max(top, level)
        if op.name in REDUCTIONS:
            stored[op.output.id] = op.output
            late.add(op.output.id)
    stored.update({source.id: source for _, source in graph.outputs if source and source.id in epochs})
    return stored, levels
