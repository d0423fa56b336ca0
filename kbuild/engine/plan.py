"""Decides which kernels are already in place, and why each of the others is not."""

import fnmatch
import json
import os
import stat
from typing import Any, NamedTuple

from kbuild.description import DescriptionError
from kbuild.engine import sources
from kbuild.engine.cache_keys import DIMS_CHANGED, Recipes, Route, canonical_attrs
from kbuild.engine.report import KernelResult
from kbuild.engine.request import Request, Text
from kbuild.engine.sources import Unreadable
from kbuild.settings import Settings
from kbuild.store import files
from kbuild.store.folder import Folder
from kbuild.store.manifest import Record, read_source, spell_source

FORCED = "it was forced"
NEW = "it was not built here before"
UNVERIFIED = "it was never verified"
_HELD_BYTES = 32 << 20  # descriptions past this are read again when their turn comes


class Source(NamedTuple):
    label: str
    name: str
    process: str
    digest: str
    dynamic: bool
    recorded_as: str
    stamp: str
    size: int
    data: bytes | None  # None if it is to be read from the file `label`


class StaleKernel(NamedTuple):
    """One that is not in place."""

    source: Source
    route: Route
    reason: str
    old: Record | None

    def read(self) -> bytes:
        """Raises `DescriptionError`."""
        if self.source.data is not None:
            return self.source.data
        data, status = sources.read(self.source.label)
        if str(files.stamp(status)) != self.source.stamp and sources.read_header(data).digest != self.source.digest:
            raise DescriptionError("", "changed during the build; build it again")
        return data


class Plan:
    def __init__(self, request: Request, settings: Settings, recipes: Recipes, folder: Folder) -> None:
        self.steps: list[
            StaleKernel | KernelResult
        ] = []  # a result for each kernel that needs no work, or can get none
        self.amended: list[tuple[Record, Record]] = []  # for kernels in place whose files were moved or touched
        self.warnings: list[str] = []
        self._request, self._settings, self._recipes, self._folder = request, settings, recipes, folder
        self._records, self._old_recipes = folder.manifest.records, folder.manifest.recipes
        self._by_source = {record.source: record for record in self._records.values()}
        self._attrs = canonical_attrs(request.attrs or {})
        self._dims = json.dumps(dict(request.dims), sort_keys=True) if request.dims else ""
        self._changes: dict[tuple[str, Route], str] = {}
        self._absolute: dict[str, str] = {}
        self._held = 0
        self._found: dict[str | int, Source | KernelResult] = {}
        self._rivals: dict[str, list[str]] = {}
        for found in sources.find(request.sources):
            self._add(found)
        if request.in_place:
            self._add_folders_own()
        for known in self._found.values():
            if not request.only or any(fnmatch.fnmatchcase(known.name, glob) for glob in request.only):
                self.steps.append(known if isinstance(known, KernelResult) else self._decide(known))
        self._found.clear()
        if request.only and not self.steps:
            self.warnings.append(f"no kernel's name matches {' or '.join(request.only)}")
        elif request.in_place and not self.steps:
            self.warnings.append(f"{request.output} has no description to rebuild from")

    def _add_folders_own(self) -> None:
        for found in sources.search(self._request.output, descend=False):
            self._add(found)
        for name in sorted(self._records.keys() - self._found.keys()):
            path = os.path.join(self._folder.path, read_source(self._records[name].source))
            if os.path.isfile(path):
                if os.path.dirname(path) != self._folder.path:
                    self._add(path)
            elif os.path.exists(f"{self._folder.path}/{name}.json"):
                self.warnings.append(f"{name} is left as it is: its description is gone")

    def _add(self, found: str | Text | Unreadable) -> None:
        label = sources.label(found)
        try:
            source = self._identify(found)
        except DescriptionError as error:
            self._found[len(self._found)] = self._failure(label, error)
            return
        first = self._found.setdefault(source.name, source)
        if first is not source and isinstance(first, Source) and first.digest != source.digest:
            self._rivals.setdefault(source.name, []).append(label)

    def _identify(self, found: str | Text | Unreadable) -> Source:
        if isinstance(found, str):
            return self._identify_file(found)
        data = sources.contents(found)
        return Source(found.label, *sources.read_header(data), "", "", len(data), data)

    def _identify_file(self, path: str) -> Source:
        recorded_as = self._spell(path)
        record = self._by_source.get(recorded_as)
        if record and (recipe := self._old_recipes.get(record.recipe)):
            try:
                status = os.stat(path)
                if str(files.stamp(status)) == record.source_stamp:
                    known = (record.name, recipe["written_for"], record.digest, False, recorded_as, record.source_stamp)
                    return Source(path, *known, status.st_size, None)
            except OSError:
                pass
        data, status = sources.read(path)
        header = sources.read_header(data)
        stamp = "" if header.dynamic else sources.source_stamp(status)  # what it stands for depends on --dim
        self._held += len(data)
        if not stat.S_ISREG(status.st_mode):
            return Source(path, *header, "", "", len(data), data)
        held = data if self._held < _HELD_BYTES or header.dynamic else None
        return Source(path, *header, recorded_as, stamp, len(data), held)

    def _spell(self, path: str) -> str:
        """Absolute, but for a file in the output folder, which moves with it."""
        name = path[path.rfind("/") + 1 :]
        parent = path[: -len(name)]
        if parent not in self._absolute:
            absolute = os.path.abspath(parent)
            self._absolute[parent] = "" if absolute == self._folder.path else os.path.join(absolute, "")
        return spell_source(self._absolute[parent] + name)

    def _failure(self, label: str, error: DescriptionError) -> KernelResult:
        name = sources.kernel_name(label, error)
        kept_old = os.path.isfile(f"{self._folder.path}/{name}.json")
        return KernelResult(name, "failed", error=f"{label}: {error}", source=label, kept_old=kept_old)

    def _decide(self, source: Source) -> StaleKernel | KernelResult:
        name = source.name
        if name in self._rivals:
            return self._failure(source.label, sources.name_clash(name, self._rivals[name]))
        old = self._records.get(name)
        recipe = self._old_recipes.get(old.recipe) if old else None
        retarget, attrs, dims = self._settings.target == "cpu", self._attrs, self._dims
        to_gpu = self._settings.target == "cuda"
        if self._request.in_place and recipe:
            dims = dims or recipe.get("dims", "")
            retarget = retarget or (recipe["retarget"] and not to_gpu)
            to_gpu = to_gpu or ("moved_to_gpu" in recipe and not retarget)
            attrs = recipe["attrs"] if self._request.attrs is None else attrs
        dims, to_gpu = dims if source.dynamic else "", to_gpu and source.process != "cuda"
        if dims or to_gpu:
            try:
                data = sources.specialised(source.data or sources.read(source.label)[0], json.loads(dims or "{}"))
                data = sources.for_gpu(data) if to_gpu else data
            except DescriptionError as error:
                error.kernel = name
                return self._failure(source.label, error)
            header = sources.read_header(data)
            source = source._replace(process=header.process, digest=header.digest, stamp="", data=data)
        route = self._recipes.route(name, source.process, retarget, attrs, dims)
        route = route._replace(moved_to_gpu=True) if to_gpu else route
        if self._request.force or self._request.dump:
            return StaleKernel(source, route, FORCED, old)
        if old is None:
            return StaleKernel(source, route, NEW, old)
        if reason := self._staleness(source, route, old, recipe):
            return StaleKernel(source, route, reason, old)
        if not (files_stamp := self._folder.intact_stamp(old)):
            return StaleKernel(source, route, "a file is missing or was changed", old)
        if self._settings.verify and old.state != "verified":
            return StaleKernel(source, route, UNVERIFIED, old)
        origin = (source.recorded_as, source.stamp) if source.recorded_as else (old.source, old.source_stamp)
        if files_stamp != old.files_stamp or origin != (old.source, old.source_stamp):
            self.amended.append((old, old._replace(source=origin[0], source_stamp=origin[1], files_stamp=files_stamp)))
        verdict = "verified" if self._settings.verify else None
        return KernelResult(name, "cached", old.backend, None, source.label, True, "", verdict)

    def _staleness(self, source: Source, route: Route, old: Record, recipe: dict[str, Any] | None) -> str:
        if old.digest != source.digest:
            return DIMS_CHANGED if recipe and recipe.get("dims", "") != route.dims else "the description changed"
        if (change := self._changes.get((old.recipe, route))) is None:
            change = self._recipes.change(recipe, route) if recipe else "its record is damaged"
            self._changes[old.recipe, route] = change
        return change or ("a backend was cut short last time, or changed as it ran" if old.state == "retry" else "")
