"""Plain tables for a terminal or a pipe."""

import json
from collections.abc import Sequence

from kbuild.commands.listing import Row


def print_table(*rows: Sequence[object]) -> None:
    """The first row is the heading."""
    cells = [["-" if cell in ("", None) else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def print_kernels(rows: Sequence[Row], is_folder: bool, as_json: bool) -> None:
    fields = Row._fields if is_folder else Row._fields[:-2]
    if as_json:
        print(json.dumps({"kernels": [dict(zip(fields, row)) for row in rows]}))
    else:
        shown = (row._asdict() | {"verified": "yes" if row.verified else "no"} for row in rows)
        print_table(fields, *([row[field] for field in fields] for row in shown))
