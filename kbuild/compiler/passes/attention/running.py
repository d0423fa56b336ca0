"""The running softmax, which lets a sweep take the keys a block at a time.

Each block's exponentials are taken from the greatest score so far. When that grows, the totals so far shrink to match.
So every total must be linear in the exponentials, and whatever needs a finished sum is applied at the end.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.compiler.ir.sweeps import State
from kbuild.compiler.passes.attention.block import Axis, Block, Scope
from kbuild.compiler.passes.attention.region import matrix_of
from kbuild.description.graph import Op, Tensor
from kbuild.description.sizes import hint


class Linear(NamedTuple):
    """How a sink's operand comes from the exponentials."""

    early: list[tuple[Op, int]]  # the ops that each block applies, with the position of the operand that leads back
    late: list[Op]  # those that multiply or divide by one number for each row, which needs finished sums


def linear_totals(scope: Scope, sinks: Sequence[Op]) -> dict[int, Linear] | None:
    """By each sink's id, but for the greatest score's. None if the softmax cannot run."""
    softmax = scope.region.softmax
    if softmax.floor is None or not math.isfinite(softmax.floor) or softmax.scores.id in scope.phases.after_sums:
        return None
    if all(op.output.id != softmax.greatest.id for op in sinks):
        return None
    totals = {}
    for op in (op for op in sinks if op.output.id != softmax.greatest.id):
        operand = scope.scores_and_other(op)[0] if op.name == "MatMul" else op.inputs[0]
        if op.name == "ReduceMax" or scope.sums_over_rows(op) or not (linear := _linear(scope, operand)):
            return None
        totals[op.output.id] = linear
    return totals


def _linear(scope: Scope, x: Tensor) -> Linear | None:
    members, after_sums, found = scope.region.members, scope.phases.after_sums, Linear([], [])
    while x.id != scope.region.softmax.powers.id:
        op = scope.links.producers[x.id]
        leading = [position for position, y in enumerate(op.inputs) if y.id in members and y.id in after_sums]
        if len(leading) != 1:
            return None
        x, others = op.inputs[leading[0]], [y for position, y in enumerate(op.inputs) if position != leading[0]]
        scales = op.name == "Mul" or (op.name == "Div" and leading == [0])
        drops = op.name == "Select" and leading != [0] and scope.links.unshaped(others[1]).value == (0,)
        if scales and others[0].id in after_sums and _is_by_row(scope, others[0]):
            found.late.insert(0, op)
        elif (scales or drops) and not any(y.id in after_sums for y in others):
            found.early.insert(0, (op, leading[0]))
        elif op.name not in ("Reshape", "BroadcastTo", "Transpose"):
            return None
    return found


def _is_by_row(scope: Scope, x: Tensor) -> bool:
    return matrix_of(x) == (scope.region.rows, 1)


def run_softmax(body: Block, finish: Block, sinks: Sequence[Op], totals: dict[int, Linear]) -> dict[int, Tensor]:
    """Adds a block of keys to the totals in `body`. Gives each sink's finished rows in `finish`, by its id."""
    b, softmax, rows, members = body.b, body.scope.region.softmax, body.extents[Axis.ROWS], body.scope.region.members
    finished: dict[int, Tensor] = {}

    def carried(part: Tensor, start: float) -> tuple[Tensor, Tensor]:
        """The total so far, and the same in `finish`."""
        state = State(len(finished), part.dtype, hint(rows) * part.shape[1], start)
        return body.input(part, part.shape, state), finish.input(part, part.shape, state)

    assert softmax.floor is not None
    own = body.sink(body.scope.links.producers[softmax.greatest.id])
    earlier, last = carried(own, softmax.floor)
    finished[softmax.greatest.id] = finish.known[softmax.greatest.id] = last
    greatest = body.known[softmax.greatest.id] = b.apply("Maximum", own, earlier)
    shrinking = b.apply("Exp", b.apply("Sub", earlier, greatest))
    body.update(earlier, greatest)
    for op in (op for op in sinks if op.output.id in totals):
        scores, (early, late) = body.scores(softmax.powers), totals[op.output.id]
        # Weights that add up to more than 1 could overflow a sum that the finished ones do not. A power of 2 is exact.
        scale = 1 << body.scope.region.columns.bit_length() if op.name == "MatMul" and late else 1
        for step, leading in early:
            batches = step.output.shape[:-2]
            operands = [scores if n == leading else body.part(x, batches) for n, x in enumerate(step.inputs)]
            scores = b.elementwise(step.name, operands, scores.dtype)
        part = body.sink(op, b.apply("Mul", scores, 1 / scale) if scale != 1 else scores)
        earlier, total = carried(part, 0)
        body.update(earlier, b.apply("Add", b.apply("Mul", earlier, shrinking), part))
        factor = finish.b.constant([scale], total.dtype)
        for step in late:
            (own,) = (x for x in step.inputs if x.id not in members)
            factor = finish.b.apply(step.name, factor, finish.part(own, step.output.shape[:-2]))
        total = finish.b.apply("Mul", total, factor) if late else total
        finished[op.output.id] = finish.known[op.output.id] = total
    return finished
