"""Groups a function's ops into as few kernels as the ops of MindSpore's between them allow."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kbuild.model.values import Op, Result, Storage, Tensor, Value, leaves


def groups_of(ops: Sequence[Op]) -> Iterator[list[Op]]:
    """In the order in which they run. Each is one call, or ops of kbuild's, or ops of MindSpore's.

    No op moves past a call, since a closure may hold any parameter.
    """
    for is_call, some in itertools.groupby(ops, lambda op: not op.name):
        run = list(some)
        yield from ([call] for call in run) if is_call else _between_calls(run)


def reads_of(op: Op) -> list[Value]:
    return list(op.spelling.reads() if op.spelling else op.uses())


def _between_calls(ops: list[Op]) -> list[list[Op]]:
    """Kernels have the even turns, and MindSpore the odd ones."""
    turns: dict[Op, int] = {}
    followers: dict[Op, list[Op]] = defaultdict(list)
    for op in ops:
        turn = 0
        for other in (*(x.op for x in reads_of(op) if isinstance(x, Result)), *op.after):
            if other in turns:
                followers[other].append(op)
                is_apart = other in op.after and not op.spelling  # MindSpore's group has no tokens to order writes
                turn = max(turn, turns[other] + is_apart)
        turns[op] = turn + (turn % 2 == bool(op.spelling))
    for op in reversed(ops):
        if op.spelling and followers[op] and _is_better_late(op):
            turns[op] = min(turns[other] for other in followers[op]) // 2 * 2
    groups: dict[int, list[Op]] = defaultdict(list)
    for op in ops:
        groups[turns[op]].append(op)
    return [groups[turn] for turn in sorted(groups)]


def _is_better_late(op: Op) -> bool:
    """Whether its operands take no more memory to keep than its results."""
    kept = {x for x in reads_of(op) if isinstance(x, Result)}
    made = sum(x.type.nbytes for x in leaves(op.result) if isinstance(x, Tensor))
    is_costly = any(isinstance(x, Storage) for x in reads_of(op)) and bool(kept)
    return not op.spelling.writes and not is_costly and sum(x.type.nbytes for x in kept) <= made
