"""What kbuild put in an output folder, and from what.

The file is a journal: a version line, then a line of tab-separated fields for each event. A later line overrides an
earlier one, and one that cannot be read is passed over.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kbuild.store import files, migration

_HEADER = "kbuild manifest 1"
_END = "."  # the last field of a line that was written whole


class Record(NamedTuple):
    name: str
    source: str  # as `spell_source` gives it; empty for a description that came as bytes
    source_stamp: str  # empty if the source must be read again
    digest: str
    recipe: str  # the id of all else that the kernel was made from
    backend: str
    suffixes: str  # joined by "/"
    files_stamp: str
    files_digest: str  # settles it when the stamp differs, as after a copy or a chmod
    state: str  # verified; retry, if a backend that might have won was cut short or changed; or empty
    provenance: str  # a `Provenance`, as JSON


class Provenance(NamedTuple):
    """How a kernel came to be."""

    reason: str = ""
    candidates: Sequence[Sequence[Any]] = ()
    release: str = ""
    keys: Sequence[str] = ()  # of the cache entries that settled it; the winner's is first


def recipe_id(recipe: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:16]


def spell_source(path: str) -> str:
    return path if path.isprintable() and not path.startswith('"') else json.dumps(path)


def read_source(field: str) -> str:
    with contextlib.suppress(ValueError):
        return str(json.loads(field)) if field.startswith('"') else field
    return ""


class Manifest:
    def __init__(self, path: str) -> None:
        self.path = path
        self.records: dict[str, Record] = {}
        self.recipes: dict[str, dict[str, Any]] = {}
        self._inode = self._position = self._lines = 0

    def provenance_of(self, record: Record | None) -> Provenance:
        """An empty one if it is damaged."""
        if record is None:
            return Provenance()
        try:
            recipe = self.recipes.get(record.recipe)
            return Provenance(
                *migration.provenance_fields(json.loads(record.provenance), record.backend, record.digest, recipe)
            )
        except (ValueError, TypeError, LookupError):
            return Provenance()

    def refresh(self) -> None:
        """Reads what has been added since the last call."""
        try:
            with open(self.path, "rb") as file:
                status = os.fstat(file.fileno())
                if status.st_ino != self._inode or status.st_size < self._position:
                    self._restart(status.st_ino)
                if not self._position and file.readline().rstrip() != _HEADER.encode():
                    return
                file.seek(self._position)
                data = file.read()
        except OSError:
            self._restart(0)
            return
        whole = data.rfind(b"\n") + 1
        self._position += whole
        self._replay(data[:whole].decode(errors="replace").split("\n"))

    def _restart(self, inode: int) -> None:
        self.records, self.recipes = {}, {}
        self._inode, self._position, self._lines = inode, 0, 0

    def _replay(self, lines: list[str]) -> None:
        self._lines += len(lines)
        records, width = self.records, len(Record._fields)
        for line in lines:
            fields = line.split("\t")
            if fields.pop() != _END:
                continue
            if len(fields) == width:
                if "/" not in fields[0] and "\0" not in line:
                    records[fields[0]] = tuple.__new__(Record, fields)
            elif len(fields) == 1:
                records.pop(fields[0], None)
            elif len(fields) == 2:
                with contextlib.suppress(ValueError):
                    if recipe_id(recipe := json.loads(fields[1])) == fields[0]:
                        self.recipes[fields[0]] = recipe

    def add(self, records: Iterable[Record], recipes: dict[str, dict[str, Any]], gone: Iterable[str] = ()) -> None:
        """Call `refresh` first, under the folder's lock. Raises `OSError`."""
        rows = [*self._recipe_rows(recipes.keys() - self.recipes.keys(), recipes), *records, *((n,) for n in gone)]
        if not rows:
            return
        if self._position and self._lines < 2 * len(self.records) + 1000:
            with contextlib.suppress(PermissionError), open(self.path, "ab") as file:
                file.write(b"\n" + _text(rows).encode())  # the line feed ends what a killed writer left
                return
        self._replay(_text(rows).split("\n"))
        used = {record.recipe for record in self.records.values()} & self.recipes.keys()
        rows = [*self._recipe_rows(used, self.recipes), *self.records.values()]
        files.replace(self.path, f"{_HEADER}\n{_text(rows)}".encode())

    @staticmethod
    def _recipe_rows(ids: Iterable[str], recipes: dict[str, dict[str, Any]]) -> list[tuple[str, ...]]:
        return [(one, json.dumps(recipes[one])) for one in sorted(ids)]


def _text(rows: Iterable[tuple[str, ...]]) -> str:
    return "".join("\t".join(row) + f"\t{_END}\n" for row in rows)
