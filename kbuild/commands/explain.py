"""Gathers what is known of one kernel, and changes nothing in its folder."""

import contextlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.backends.base import Job
from kbuild.description import Description, DescriptionError, parse
from kbuild.engine import models, origin, sources
from kbuild.engine.engine import Engine
from kbuild.engine.report import Candidate
from kbuild.engine.request import Request, Text
from kbuild.errors import KbuildError
from kbuild.settings import Settings
from kbuild.store.folder import Folder, has_manifest


class Explanation(NamedTuple):
    description: Description
    folder: str
    stale: str  # why the kernel would be built again; empty if it is up to date
    last_built: str  # why it was built the last time; empty if unknown
    candidates: Sequence[Candidate]
    stages: Sequence[Any]  # a `StageSummary` for each, if the winner can tell
    launches: Sequence[str]  # likewise, for a GPU


def explain(path: str, output: str | None, settings: Settings, dims: Mapping[str, int] | None) -> Explanation:
    """A kernel that is not up to date is built in a temporary folder, to learn of its candidates."""
    try:
        text = Text(
            sources.contents(models.description_of(path, settings, dims) if models.is_model(path) else path), path
        )
        description = parse(text.data)
    except DescriptionError as error:
        raise KbuildError(f"{path}: {error}") from None
    beside = os.path.dirname(path) or "."
    output = output or (beside if has_manifest(beside) else "kernel_meta")
    manifest, settings = Folder(output).manifest, origin.recall(output, settings)
    record = manifest.records.get(description.name)
    recipe = manifest.recipes.get(record.recipe, {}) if record else {}
    dims = dims or json.loads(recipe.get("dims") or "{}")
    request = Request([text], output, json.loads(recipe.get("attrs", "{}")), dims)
    provenance = manifest.provenance_of(record)
    candidates: Sequence[Candidate] = ()
    with contextlib.suppress(TypeError):  # a damaged record only costs a trial build
        candidates = [Candidate(*fields) for fields in provenance.candidates]
    target = "cpu" if recipe.get("retarget") else "cuda" if "moved_to_gpu" in recipe else settings.target
    with Engine(settings._replace(target=target)) as engine:
        (kernel,) = engine.build(request._replace(dry_run=True)).kernels
        if kernel.error:
            raise KbuildError(kernel.error)
        if not kernel.in_place or not candidates:
            with tempfile.TemporaryDirectory(prefix="kbuild-") as trial:
                (built,) = engine.build(request._replace(output=trial)).kernels
            if not (candidates := built.candidates):
                raise KbuildError(built.error)
        data = sources.specialised(text.data, dims)
        description = parse(sources.for_gpu(data) if target == "cuda" else data)
        winner = next((engine.registry[one.backend] for one in candidates if one.status == "won"), None)
        job = Job(description, retarget=target == "cpu")
        stages, launches = (getattr(winner, method, lambda _: ())(job) for method in ("stages", "launches"))
    return Explanation(description, output, kernel.reason, provenance.reason, candidates, stages, launches)
