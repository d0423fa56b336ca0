"""Clears a kernel folder of what MindSpore would wrongly trust, or die of. It then asks for those kernels again."""

import glob
import json
import os
import re

from kbuild import log
from kbuild.backends.registry import Registry
from kbuild.engine.cache_keys import Recipes
from kbuild.engine.engine import Engine
from kbuild.engine.request import Request
from kbuild.framework.unfused import matching_globs
from kbuild.settings import Settings
from kbuild.store import files
from kbuild.store.folder import Folder
from kbuild.store.manifest import Record

_MINDSPORE_NAME = re.compile(r".+_\d{10,}")
_UNWANTED = "it is to be left unfused"
_KERNEL_SUFFIXES = (".info", ".so", ".o", ".ptx")


def inspect(path: str, settings: Settings) -> dict[str, bool]:
    """Gives the names of the kernels that stay, and whether each was verified. Raises `OSError`."""
    folder, recipes = Folder(path), Recipes(settings, Registry.checked(settings))

    def survey() -> dict[str, str]:
        listing = set(os.listdir(path))
        stems = (name.removesuffix(".json") for name in listing if name.endswith(".json"))
        records = folder.manifest.records
        return {
            name: _is_unwanted(f"{path}/{name}", settings)
            or (_staleness(records[name], folder, recipes, settings) if name in records else _flaw(f"{path}/{name}"))
            for name in stems
            if _MINDSPORE_NAME.fullmatch(name) or any(name + suffix in listing for suffix in _KERNEL_SUFFIXES)
        }

    faults = survey()
    stale = [name for name, fault in faults.items() if fault not in ("", _UNWANTED)]
    risky = [name for name in stale if _may_be_irreplaceable(name, folder, recipes, settings)]
    if risky:
        _rebuild_or_keep(risky, path, settings)
    if any(faults.values()):
        with folder.changing({}):
            faults = survey()  # another rank may have replaced them since
            for name, fault in faults.items():
                if fault and name not in risky:
                    log.info(f"{name} is to be built again: {fault}")
                    os.unlink(f"{path}/{name}.json")
                    folder.withdraw(name)
    verified = {name for name, record in folder.manifest.records.items() if record.state == "verified"}
    return {name: name in verified for name, fault in faults.items() if not fault or name in risky}


def _is_unwanted(stem: str, settings: Settings) -> str:
    if settings.unfused and os.path.isfile(f"{stem}.info"):
        return _UNWANTED if matching_globs(files.read(f"{stem}.info"), settings.unfused) else ""
    return ""


def _may_be_irreplaceable(name: str, folder: Folder, recipes: Recipes, settings: Settings) -> bool:
    """Whether a stale kernel still works, and would be built by a compiler that this host may lack."""
    record = folder.manifest.records.get(name)
    recipe = folder.manifest.recipes.get(record.recipe) if record else None
    if not (record and recipe and folder.intact_stamp(record) and os.path.isfile(f"{folder.path}/{name}.info")):
        return False
    if record.backend != "native":
        return True
    route = recipes.route(name, recipe["written_for"], recipe["retarget"] or settings.target == "cpu", recipe["attrs"])
    return "native" not in route.backends and recipe["identities"].get("native") == recipes.identity("native")


def _rebuild_or_keep(names: list[str], path: str, settings: Settings) -> None:
    with Engine(settings) as engine:
        report = engine.build(Request([], path, in_place=True, only=list(map(glob.escape, names))))
    for kernel in report.failed:
        if kernel.kept_old:
            cause = "; ".join(f"{one.backend}: {one.reason}" for one in kernel.candidates) or kernel.error
            log.warning(f"{kernel.name} is kept as it is, though {kernel.reason}. It cannot be built here: {cause}")


def _staleness(record: Record, folder: Folder, recipes: Recipes, settings: Settings) -> str:
    """MindSpore names a kernel by its description's hash, so only the rest of its key can have changed."""
    recipe = folder.manifest.recipes.get(record.recipe)
    if recipe is None:
        return "its record is damaged"
    retarget = recipe["retarget"] or settings.target == "cpu"
    if change := recipes.change(recipe, recipes.route(record.name, recipe["written_for"], retarget, recipe["attrs"])):
        return change
    if not folder.intact_stamp(record):
        return "a file is missing or was changed"
    return "it was never verified" if settings.verify and record.state != "verified" else ""


def _flaw(stem: str) -> str:
    """Of a kernel that the folder's manifest does not list."""
    try:
        facts = json.loads(files.read(f"{stem}.json"))
    except (ValueError, RecursionError):
        return "its .json is cut or damaged"
    except OSError:
        return ""
    if not isinstance(facts, dict) or not facts:
        return "its .json is cut or damaged"
    is_native = {"schedules", "target"} <= facts.keys()
    return "kbuild built it, and has no record of how" if is_native else ""
