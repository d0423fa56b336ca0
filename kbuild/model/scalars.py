"""Evaluates the ops that a graph of unknown sizes has on shapes, where an extent may be a `Size`."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from kbuild.description.sizes import UnknownSizeError, is_known, surely_at_least


class Undecided(NamedTuple):
    """A truth value that depends on the call."""

    equal: tuple[tuple[int, int], ...]  # it is true if each of these pairs is equal,
    ordered: tuple[tuple[int, int], ...] = ()  # and the first of each of these is at most the second
    is_negated: bool = False


def _negated(value: Any) -> Any:
    if isinstance(value, Undecided) and len(value.ordered) == 1 and not value.equal:
        ((least, most),) = value.ordered
        return Undecided((), ((most + 1, least),))
    return value._replace(is_negated=not value.is_negated) if isinstance(value, Undecided) else not _truth(value)


def _at_most(left: Any, right: Any) -> Any:
    try:
        return left <= right
    except UnknownSizeError:
        return Undecided((), ((left, right),))


def _equal(left: Any, right: Any) -> Any:
    if isinstance(left, tuple | list) and isinstance(right, tuple | list):
        pairs = [pair for pair in zip(left, right) if pair[0] != pair[1]]
        if len(left) != len(right) or any(_equal(*pair) is False for pair in pairs):
            return False
        return Undecided(tuple(pairs)) if pairs else True
    if left == right or is_known(left, right):
        return bool(left == right)
    return not (surely_at_least(left, right + 1) or surely_at_least(right, left + 1)) and Undecided(((left, right),))


def _truth(value: Any) -> Any:
    return value if isinstance(value, Undecided) else bool(value) if is_known(value) else _negated(_equal(value, 0))


def _is_among(value: Any, items: Any) -> bool:
    answers = [_equal(value, item) for item in items]
    if True not in answers and any(answers):
        raise UnknownSizeError
    return True in answers


# Each raises `UnknownSizeError` if it needs a size's value.
ON_SCALARS: dict[str, Callable[..., Any]] = {
    "BoolNot": _negated,
    "bool_not": _negated,
    "InSequence": _is_among,
    "ScalarAdd": operator.add,
    "ScalarBool": _truth,
    "ScalarDiv": operator.truediv,
    "ScalarEq": _equal,
    "ScalarFloorDiv": operator.floordiv,
    "ScalarGe": lambda left, right: _at_most(right, left),
    "ScalarGt": lambda left, right: _negated(_at_most(left, right)),
    "ScalarLe": _at_most,
    "ScalarLt": lambda left, right: _negated(_at_most(right, left)),
    "ScalarMod": operator.mod,
    "ScalarMul": operator.mul,
    "ScalarSub": operator.sub,
    "ScalarUsub": operator.neg,
    "SequenceAdd": operator.add,
    "SequenceSlice": lambda items, *bounds: items[slice(*bounds)],
    "TupleGetItem": operator.getitem,
    "ListGetItem": operator.getitem,
    "list_getitem": operator.getitem,
    "ListToTuple": tuple,
    "TupleToList": list,
    "is_": operator.is_,
    "is_not": operator.is_not,
    "list_equal": _equal,
    "sequence_len": len,
    "shape_mul": math.prod,
    "tuple_equal": _equal,
}
ON_SHAPES: dict[str, Callable[..., Any]] = {"Shape": tuple, "Size": math.prod, "Rank": len}
