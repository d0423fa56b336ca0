"""What a cache, a bundle or a folder of kernels holds."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kbuild.description.layers import common_layer
from kbuild.engine.cache_keys import named_parts
from kbuild.errors import KbuildError
from kbuild.store import entry as entries
from kbuild.store import files
from kbuild.store.cache import Cache
from kbuild.store.entry import Entry, Label, target_of
from kbuild.store.folder import Folder
from kbuild.store.manifest import Record, read_source


class Row(NamedTuple):
    """A fact that was not recorded is an empty string."""

    kernel: str
    backend: str
    target: str
    release: str
    verified: bool
    ops: int | None = None  # these two come from the description, so only a folder has them
    layer: str = ""


def of_entries(found: Iterable[Entry]) -> list[Row]:
    """Refusals and timings are left out."""
    return sorted(Row(*entry.label[:4], entry.verified) for entry in found if entry.label and not entry.refusal)


def entries_of(cache: Cache) -> Iterator[Entry]:
    return filter(None, (entries.decode(stored.key, cache.read(stored.key) or b"") for stored in cache.stored()))


def of_folder(path: str) -> list[Row]:
    """A description with no kernel beside it, and a kernel that kbuild did not put there, have no backend."""
    folder, rows = Folder(path), {}
    for name in (name.removesuffix(".info") for name in os.listdir(path) if name.endswith(".info")):
        rows[name] = Row(name, "", "", "", False, *_described(f"{path}/{name}.info"))
    for name, record in folder.manifest.records.items():
        with contextlib.suppress(FileNotFoundError):
            facts = {".json": files.read(f"{path}/{name}.json")}
            source = os.path.join(path, read_source(record.source) or f"{name}.info")
            known = (
                _target(folder, record, facts),
                folder.manifest.provenance_of(record).release,
                record.state == "verified",
            )
            rows[name] = Row(name, record.backend, *known, *_described(source))
    return [rows[name] for name in sorted(rows)]


def _target(folder: Folder, record: Record, contents: dict[str, bytes]) -> str:
    recipe = folder.manifest.recipes.get(record.recipe, {})
    return target_of(contents) or ("cpu" if recipe.get("retarget") else str(recipe.get("written_for", "")))


def _described(path: str) -> tuple[int | None, str]:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        document = json.loads(files.read(path))
        return len(document["op_desc"]), common_layer(document)
    return None, ""


class FolderEntries:
    """The cache entries that give a folder's kernels. One that the cache lacks is made from the folder's files."""

    def __init__(self, path: str, cache: Cache) -> None:
        """Raises `KbuildError`."""
        self._folder, self._cache = Folder(path), cache
        self._winners: dict[str, Record] = {}
        self.keys: list[str] = []
        records = self._folder.manifest.records
        if not records:
            raise KbuildError(f"{path} has no kernel that kbuild built")
        for name, record in sorted(records.items()):
            keys = [key for key in self._folder.manifest.provenance_of(record).keys if entries.KEY.fullmatch(str(key))]
            is_known = keys and record.state != "retry" and record.recipe in self._folder.manifest.recipes
            if not is_known or not self._folder.intact_stamp(record):
                raise KbuildError(
                    f"{name} was changed, or its build was cut short; run `kbuild rebuild --force` on {path} first"
                )
            self._winners[keys[0]] = record
            self.keys += keys

    def read(self, key: str) -> bytes | None:
        if (blob := self._cache.read(key)) or not (record := self._winners.get(key)):
            return blob
        stem = f"{self._folder.path}/{record.name}"
        contents = {suffix: files.read(stem + suffix) for suffix in record.suffixes.split("/")}
        recipe = self._folder.manifest.recipes[record.recipe]
        process, identity = "cpu" if recipe["retarget"] else recipe["written_for"], recipe["identities"][record.backend]
        parts = named_parts(record.backend, identity, process, recipe["attrs"], record.digest)
        target = _target(self._folder, record, contents)
        label = Label(record.name, record.backend, target, self._folder.manifest.provenance_of(record).release, parts)
        return entries.encode(key, Entry(contents, {}, verified=record.state == "verified", label=label))
