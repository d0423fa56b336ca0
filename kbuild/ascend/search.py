"""Chooses one row from each of many tables, so that all agree on the names that they share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

Row = tuple[str, ...]
_DEAD_ENDS = 1000


class Table(NamedTuple):
    names: tuple[str, ...]  # of its columns
    rows: list[Row]


def solutions(tables: Sequence[Table], limit: int) -> Iterator[dict[str, str]]:
    """Each name's value, for the first `limit` choices in the order of the tables and of their rows.

    Every choice is followed through to the other tables at once. Without that, a sum of n terms takes 4^n steps.
    """
    users = defaultdict(list)
    for position, table in enumerate(tables):
        for name in table.names:
            users[name].append(position)
    start = [[row for row in rows if len(set(zip(names, row))) == len(set(names))] for names, rows in tables]
    stack: list[tuple[list[list[Row]], Iterable[int]]] = [(start, range(len(tables)))]
    dead_ends = 0
    while stack and limit and dead_ends < _DEAD_ENDS:
        remaining, changed = stack.pop()
        if not _narrow(tables, users, remaining, changed):
            dead_ends += 1
            continue
        undecided = next((position for position, rows in enumerate(remaining) if len(rows) > 1), None)
        if undecided is None:
            limit -= 1
            yield {name: value for table, rows in zip(tables, remaining) for name, value in zip(table.names, rows[0])}
            continue
        for rows in (remaining[undecided][1:], remaining[undecided][:1]):
            stack.append(([*remaining[:undecided], rows, *remaining[undecided + 1 :]], [undecided]))


def _narrow(
    tables: Sequence[Table], users: Mapping[str, list[int]], remaining: list[list[Row]], changed: Iterable[int]
) -> bool:
    """Drops the rows that another table rules out. False if some table is left with none."""
    pending = set(changed)
    told: dict[str, set[str]] = {}
    while pending:
        source = pending.pop()
        if not remaining[source]:
            return False
        for column, name in enumerate(tables[source].names):
            allowed = {row[column] for row in remaining[source]}
            if told.get(name) == allowed:
                continue
            told[name] = allowed
            for user in users[name]:
                place = tables[user].names.index(name)
                kept = [row for row in remaining[user] if row[place] in allowed]
                if len(kept) < len(remaining[user]):
                    remaining[user] = kept
                    pending.add(user)
    return True
