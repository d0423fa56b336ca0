"""All that a kernel is made from other than its description: which backends, in which state, with which attributes."""

import fnmatch
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.backends.base import Backend
from kbuild.backends.registry import Registry
from kbuild.settings import Settings
from kbuild.store.manifest import recipe_id

DIMS_CHANGED = "the dimensions changed"
_KEY_VERSION = 1
_DEFAULT_BACKENDS = {"cpu": ("native",), "cuda": ("akg", "native"), "aicore": ("akg", "tbe")}
_ATTRS_WITHOUT_EFFECT = ("compile_cache", "log_level")


class Route(NamedTuple):
    """How one kernel is to be built."""

    written_for: str  # the description's own process
    retarget: bool
    attrs: str  # canonical JSON
    backends: tuple[str, ...]
    select: str
    dims: str  # as JSON, if the description was specialised
    after_refusal_only: bool  # a later backend is not tried when an earlier one fails
    moved_to_gpu: bool = False  # by `--target cuda`

    @property
    def process(self) -> str:
        return "cpu" if self.retarget else self.written_for


def canonical_attrs(attrs: Mapping[str, Any]) -> str:
    return json.dumps({key: value for key, value in attrs.items() if key not in _ATTRS_WITHOUT_EFFECT}, sort_keys=True)


def identify(backend: Backend) -> dict[str, str]:
    """Its identity with each part hashed, since a part may hold a secret and these are stored."""
    return {part: hashlib.sha256(ascii(value).encode()).hexdigest()[:32] for part, value in backend.identity().items()}


def named_parts(backend: str, identity: Mapping[str, str], process: str, attrs: str, digest: str) -> dict[str, str]:
    """A short hash of each part of a job's key, by a name that a user knows."""
    own = {"description": digest, "target": process, "attributes": hashlib.sha256(attrs.encode()).hexdigest()}
    return {part: value[:12] for part, value in {**identity, **own, "backend": backend}.items()}


class Recipes:
    """Lives for one request, so that a compiler that changes between requests is noticed."""

    def __init__(self, settings: Settings, registry: Registry) -> None:
        self._settings, self._registry = settings, registry
        self._routes: dict[tuple[Any, ...], Route] = {}
        self._identities: dict[str, dict[str, str]] = {}
        self._key_starts: dict[tuple[str, str, bool, str], str] = {}
        self._ids: dict[tuple[Route, int], str] = {}
        self.by_id: dict[str, dict[str, Any]] = {}
        self.faults: dict[str, str] = {}  # why a backend has no identity

    def route(self, name: str, written_for: str, retarget: bool, attrs: str, dims: str = "") -> Route:
        chosen = self._settings.backend
        for glob, backends in self._settings.kernels:
            if fnmatch.fnmatchcase(name, glob):
                chosen = backends
                break
        key = (written_for, retarget, attrs, dims, chosen)
        if key not in self._routes:
            process = "cpu" if retarget else written_for
            has_akg = bool(self._settings.backends.get("akg", {}).get("python"))
            spare = ("akg",) if process == "cpu" and has_akg else ()
            select = self._settings.select or (
                "first" if process == "cpu" or (process == "cuda" and not chosen) else "block-dim"
            )
            backends = chosen or _DEFAULT_BACKENDS[process] + spare
            only_refused = bool(spare) and not chosen
            self._routes[key] = Route(written_for, retarget, attrs, backends, select, dims, only_refused)
        return self._routes[key]

    def identity(self, backend: str) -> dict[str, str]:
        if backend not in self._identities:
            made = self._registry[backend]
            try:
                self._identities[backend] = identify(made)
            except Exception as error:
                self.faults[backend] = str(error) or type(error).__name__
                self._identities[backend] = {}
        return self._identities[backend]

    def _for_route(self, backend: str, route: Route, identity: Mapping[str, str]) -> dict[str, str]:
        """Without the parts that only the backend's other devices depend on."""
        unused = getattr(self._registry[backend], "unused_parts", {}).get(route.process, ())
        return {part: value for part, value in identity.items() if not part.startswith(unused)}

    def has_changed(self, backend: str) -> bool:
        """Whether its identity is no longer the one that this request's keys were made from."""
        return Recipes(self._settings, self._registry).identity(backend) != self.identity(backend)

    def attrs_for(self, backend: str, route: Route) -> str:
        return route.attrs if getattr(self._registry[backend], "reads_attrs", True) else "{}"

    def job_key(self, backend: str, route: Route, digest: str, byproducts: Mapping[str, bytes]) -> str:
        shared = (backend, route.process, route.retarget, route.attrs)
        if shared not in self._key_starts:
            identity = self._for_route(backend, route, self.identity(backend))
            parts = [_KEY_VERSION, backend, identity, route.retarget, self.attrs_for(backend, route)]
            self._key_starts[shared] = json.dumps(parts, sort_keys=True)
        key = hashlib.sha256((self._key_starts[shared] + digest).encode())
        for name in sorted(byproducts):
            key.update(json.dumps([name, len(byproducts[name])]).encode() + byproducts[name])
        return key.hexdigest()

    def key_parts(self, backend: str, route: Route, digest: str) -> dict[str, str]:
        identity = self._for_route(backend, route, self.identity(backend))
        return named_parts(backend, identity, route.process, self.attrs_for(backend, route), digest)

    def recipe(self, route: Route, consulted: int) -> str:
        """The id of the recipe of a kernel that was settled by the first few backends of its route."""
        if (route, consulted) not in self._ids:
            backends = route.backends[:consulted]
            recipe = {
                "written_for": route.written_for,
                "retarget": route.retarget,
                "select": route.select,
                "dims": route.dims,
                **({"moved_to_gpu": True} if route.moved_to_gpu else {}),
                "backends": list(backends),
                "attrs": route.attrs if any(self.attrs_for(backend, route) != "{}" for backend in backends) else "{}",
                "identities": {name: self._for_route(name, route, self.identity(name)) for name in backends},
            }
            self._ids[route, consulted] = recipe_id(recipe)
            self.by_id[self._ids[route, consulted]] = recipe
        return self._ids[route, consulted]

    def change(self, old: Mapping[str, Any], route: Route) -> str:
        """What differs between a published kernel's recipe and the one that it would have now; empty if nothing."""
        stops_early = route.select == "first" or route.after_refusal_only
        new = self.by_id[self.recipe(route, len(old["backends"] if stops_early else route.backends))]
        if old["retarget"] != new["retarget"]:
            return "the target changed"
        if bool(old.get("dims")) != bool(new["dims"]):  # other values make another description
            return DIMS_CHANGED
        if old["backends"] != new["backends"]:
            return f"the backends changed: from {_listed(old['backends'])} to {_listed(route.backends)}"
        for backend, parts in new["identities"].items():
            before = self._for_route(backend, route, old["identities"][backend])
            if changed := sorted(part for part in parts.keys() | before.keys() if parts.get(part) != before.get(part)):
                return f"backend {backend} changed: {_listed(changed)}"
        if old["attrs"] != new["attrs"]:
            return "the attributes changed"
        return "the selector changed" if old["select"] != new["select"] else ""


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names)
