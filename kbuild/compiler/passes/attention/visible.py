"""Works out, on each call, the keys that a mask hides from a whole block of rows, so that a sweep can skip them.

A key is hidden if its exponential is 0 for any scores that these queries and keys could give. That holds for causal
masks and padding, however they are made. Nothing is skipped in a call in which a 0 might meet an infinity or a NaN.
"""

import functools
import math
from collections.abc import Sequence

from kbuild.compiler.ir.sweeps import Grid
from kbuild.compiler.passes.attention.block import Scope
from kbuild.compiler.passes.attention.region import matrix_of
from kbuild.compiler.passes.links import RESHAPING
from kbuild.description.builder import Builder
from kbuild.description.dtypes import FLOAT32, INT32
from kbuild.description.graph import Op, Tensor

_UNDERFLOW = 110  # the exponential of less than minus this is 0 in float32
_MODEST = 1e9  # a few factors below this cannot overflow
_MONOTONIC = frozenset(
    {"Add", "Sub", "Mul", "Neg", "Select", "Tanh", "Cast", "Maximum", "Minimum"}
)  # in any one operand
_MOVING = RESHAPING | {"Transpose"}


def visible_columns(b: Builder, scope: Scope, sinks: Sequence[Op], grid: Grid) -> Tensor | None:
    """As [..., blocks of rows, 1], for the batches of the softmax's scores. None if nothing can be skipped."""
    zeros, scores = _Zeros(scope), scope.region.softmax.scores
    if scores.dtype != FLOAT32 or not all(map(zeros.is_unchanged, sinks)) or not (chain := _chain(scope)):
        return None
    product = chain[0]
    bound = b.apply(
        "Mul", b.apply("Mul", *(_greatest_magnitude(b, x) for x in product.inputs)), 2 * product.inputs[0].shape[-1]
    )
    ends = [_masked(b, scope, chain, x) for x in (bound, b.apply("Neg", bound))]
    if matrix_of(ends[0])[1] == 1 or (ends[0].size == scores.size and grid.batches > 1):  # no mask, or one too large
        return None
    least = b.select(b.apply("Less", *ends), *ends)
    limit = b.apply("Sub", b.reduce("ReduceMax", least, [-1]), _UNDERFLOW)
    limit = b.select(b.apply("IsFinite", limit), limit, -math.inf)
    is_hidden = b.apply("And", *(b.apply("Less", x, limit) for x in ends))
    counts = b.apply("Add", b.iota(is_hidden.shape, len(is_hidden.shape) - 1, INT32), 1)
    by_row = b.reduce("ReduceMax", b.select(is_hidden, 1, counts), [-1])
    by_row = b.select(b.apply("IsFinite", bound), by_row, grid.columns)
    for x in (*zeros.modest.values(), *(b.apply("Div", 1, divisor) for divisor in zeros.divisors.values())):
        by_row = b.select(b.apply("Less", _greatest_magnitude(b, x), _MODEST), by_row, grid.columns)
    batches = by_row.shape[:-2]
    rows = b.reshape(b.broadcast(by_row, (*batches, grid.rows, 1)), (*batches, grid.rows))
    padded = b.pad(rows, [0] * len(rows.shape), [*[0] * len(batches), -grid.rows % grid.height])
    return b.reduce("ReduceMax", b.reshape(padded, (*batches, grid.row_blocks, grid.height)), [-1])


def _greatest_magnitude(b: Builder, x: Tensor) -> Tensor:
    """NaN if any element is."""
    return b.reduce("ReduceMax", b.apply("Abs", b.reshape(x, (x.size,))), [0])


def _chain(scope: Scope) -> list[Op] | None:
    """The ops from one product to the softmax's scores, if each score only rises or only falls with that product."""
    members, scores = scope.region.members, scope.region.softmax.scores
    needed, chain = {scores.id}, list[Op]()
    for op in (op for op in reversed(scope.links.graph.ops) if op.output.id in needed):
        leading = [position for position, x in enumerate(op.inputs) if x.id in members]
        is_one = len(leading) == 1 or (op.name == "Select" and 0 not in leading)  # each element takes one branch
        is_monotonic = op.name in _MONOTONIC or op.name in RESHAPING or (op.name == "Div" and leading == [0])
        if op.output.dtype != FLOAT32 or not (op.name == "MatMul" or (is_one and is_monotonic)):
            return None
        needed.update(op.inputs[position].id for position in leading)
        chain.insert(0, op)
    is_of_one = sum(op.name == "MatMul" for op in chain) == 1
    return chain if is_of_one and scores.id not in scope.phases.after_sums else None


def _masked(b: Builder, scope: Scope, chain: Sequence[Op], number: Tensor) -> Tensor:
    """What the softmax would get if every element of the product were this number."""
    x, known = number, {chain[0].output.id: number}
    for op in chain[1:]:
        operands = [known.get(y.id) or _unbroadcast(scope, y) for y in op.inputs]
        if op.name not in RESHAPING:
            x = b.elementwise(op.name, operands, FLOAT32)
        elif (x := operands[0]).size == math.prod(matrix_of(x)):
            x = b.reshape(x, matrix_of(x))
        else:
            whole = b.broadcast(x, (*op.inputs[0].shape[:-2], *matrix_of(x)))
            x = b.reshape(whole, (*op.output.shape[:-2], *matrix_of(x)))
        known[op.output.id] = x
    return b.reshape(x, (*x.shape[:-2], *matrix_of(x)))


def _unbroadcast(scope: Scope, x: Tensor) -> Tensor:
    while op := scope.links.made_by(x, "BroadcastTo"):
        x = op.inputs[0]
    return x


class _Zeros:
    """Follows the zeros of the hidden keys' exponentials through the region."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._members = scope, scope.region.members
        self.modest: dict[int, Tensor] = {}  # that they stay zeros holds if these are finite, and not huge,
        self.divisors: dict[int, Tensor] = {}  # and likewise the inverses of these
        self._is_zero, self._is_finite = functools.cache(self._finds_zero), functools.cache(self._finds_finite)

    def is_unchanged(self, sink: Op) -> bool:
        """Whether the hidden keys add nothing to it."""
        if sink.name != "MatMul":
            is_greatest = sink.output.id == self._scope.region.softmax.greatest.id
            return is_greatest or (sink.name == "ReduceSum" and self._is_zero(sink.inputs[0]))
        scores, other, _ = self._scope.scores_and_other(sink)
        return self._is_zero(scores) and self._is_finite(other)

    def _finds_zero(self, x: Tensor) -> bool:
        if x.id not in self._members:
            return self._scope.links.unshaped(x).value == (0,)
        op = self._scope.links.producers[x.id]
        if op.name == "Mul":
            return any(self._is_zero(a) and self._is_finite(b) for a, b in (op.inputs, op.inputs[::-1]))
        if op.name == "Div":
            return self._is_zero(op.inputs[0]) and self._can_divide(op.inputs[1])
        if op.name == "Maximum":  # as a division has, for a divisor of 0
            return self._is_zero(op.inputs[0]) and op.inputs[1].value == (-math.inf,)
        if op.name in ("Add", "Sub", "Neg", "Select", *_MOVING):
            return all(map(self._is_zero, op.inputs[1:] if op.name == "Select" else op.inputs))
        return x.id == self._scope.region.softmax.powers.id

    def _can_divide(self, x: Tensor) -> bool:
        if (x := self._scope.links.unshaped(x)).id in self._scope.phases.after_sums or x.id in self._members:
            return self._is_total(x)
        self.divisors[x.id] = x
        return x.dtype == FLOAT32 and self._scope.phases.before[x.id] <= self._scope.phase

    def _is_total(self, x: Tensor) -> bool:
        """Whether it is a row's sum of exponentials, which is at least 1 in any row that has hidden keys."""
        if not (op := self._scope.links.producers.get(x.id)):
            return x.value == (1,)
        if op.name == "Select":
            return all(map(self._is_total, op.inputs[1:]))
        if op.name in RESHAPING or (op.name == "Add" and op.inputs[1].value == (0,)):
            return self._is_total(op.inputs[0])
        return op.name == "ReduceSum" and op.inputs[0].id == self._scope.region.softmax.powers.id

    def _finds_finite(self, x: Tensor) -> bool:
        if x.dtype.kind != "f":
            return True
        if x.id in self._members or x.id in self._scope.phases.after_sums:
            op = self._scope.links.producers[x.id]
            if x.dtype != FLOAT32 or x.id == self._scope.region.softmax.powers.id:
                return x.dtype == FLOAT32
            if op.name == "Div" or (op.name == "Maximum" and op.inputs[1].value == (-math.inf,)):
                return self._is_finite(op.inputs[0]) and (op.name != "Div" or self._can_divide(op.inputs[1]))
            if op.name == "MatMul" and x.id not in self._members:
                return self._is_modest(x)
            is_tame = op.name in _MONOTONIC or op.name in _MOVING or op.name in ("MatMul", "ReduceSum")
            return is_tame and all(map(self._is_finite, op.inputs))
        return self._is_modest(x)

    def _is_modest(self, x: Tensor) -> bool:
        """Of a tensor from outside. Unless it is a constant, each call finds out."""
        if self._scope.phases.before[x.id] > self._scope.phase:
            return False
        while moved := self._scope.links.made_by(x, *_MOVING):
            x = moved.inputs[0]
        if x.value is not None:
            return all(abs(number) < _MODEST for number in x.value)
        cast = self._scope.links.made_by(x, "Cast")
        if not (cast and cast.inputs[0].dtype.size == 1):  # as a dropout's mask is
            self.modest[x.id] = x
        return True
