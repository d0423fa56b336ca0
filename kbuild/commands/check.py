"""Validates descriptions and asks the backends about them, without compiling."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kbuild.backends.base import Job
from kbuild.backends.registry import Registry
from kbuild.description import Description, DescriptionError, parse
from kbuild.engine import sources
from kbuild.engine.cache_keys import Recipes
from kbuild.engine.selection import other_device
from kbuild.settings import Settings


class Finding(NamedTuple):
    name: str
    status: str  # ok or failed
    source: str
    error: str | None
    backends: list[str]  # of those that a build would ask, the ones that take it
    refusals: dict[str, str]


def check(paths: Iterable[str], settings: Settings, dims: Mapping[str, int] | None = None) -> list[Finding]:
    registry = Registry.checked(settings)
    recipes = Recipes(settings, registry)
    findings = []
    seen: dict[str, dict[str, str]] = {}  # for each name, the first file of each description that has it
    for found in sources.find(paths):
        label = sources.label(found)
        try:
            data = sources.specialised(sources.contents(found), dims)
            description = parse(sources.for_gpu(data) if settings.target == "cuda" else data)
            seen.setdefault(description.name, {}).setdefault(description.digest, label)
        except DescriptionError as error:
            findings.append(Finding(sources.kernel_name(label, error), "failed", label, f"{label}: {error}", [], {}))
        else:
            findings.append(_ask(label, description, settings.target == "cpu", recipes, registry))
    return [_with_rivals(finding, seen.get(finding.name, {})) for finding in findings]


def _with_rivals(finding: Finding, files: Mapping[str, str]) -> Finding:
    """A build fails all the descriptions that share a name, the first included."""
    if finding.error or len(files) < 2:
        return finding
    clash = sources.name_clash(finding.name, (label for label in files.values() if label != finding.source))
    return finding._replace(status="failed", error=f"{finding.source}: {clash}", backends=[], refusals={})


def _ask(label: str, description: Description, retarget: bool, recipes: Recipes, registry: Registry) -> Finding:
    job = Job(description, retarget)
    takers, refusals = [], {}
    for name in recipes.route(description.name, description.process, retarget, "{}").backends:
        targets = registry[name].targets
        refusal = registry[name].refusal(job) if job.process in targets else other_device(targets, job.process)
        if refusal is None:
            takers.append(name)
        else:
            refusals[name] = refusal
    error = None if takers else f"{label}: no backend takes it"
    return Finding(description.name, "failed" if error else "ok", label, error, takers, refusals)
