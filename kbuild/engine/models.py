"""Builds the `.mindir` files among a request's sources. Each becomes a description, and has files beside its kernel.

Those files have a digest in their names and are written first, so the kernel's own publishing switches all at once.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kbuild.engine import sources
from kbuild.engine.report import Report
from kbuild.engine.request import Request, Text
from kbuild.engine.sources import Unreadable
from kbuild.errors import KbuildError
from kbuild.settings import Settings
from kbuild.store import files

if TYPE_CHECKING:
    from kbuild.compiler.llvm.target import Target

SUFFIX = ".mindir"


class _Model(NamedTuple):
    name: str
    text: Text
    weights_file: str
    side_files: dict[str, bytes]


def is_model(source: object) -> bool:
    return isinstance(source, str) and source.endswith(SUFFIX) and not os.path.isdir(source)


def description_of(path: str, settings: Settings, dims: Mapping[str, int] | None) -> Text | Unreadable:
    model = _prepared(path, settings, dims)
    return model if isinstance(model, Unreadable) else model.text


def built_text(path: str, settings: Settings, dims: Mapping[str, int] | None) -> bytes:
    """The description that is built for a file of either kind. Raises `DescriptionError`."""
    if is_model(path):
        return sources.contents(description_of(path, settings, dims))
    return sources.specialised(sources.contents(path), dims)


def build_with_models(request: Request, settings: Settings, build: Callable[[Request], Report]) -> Report:
    found = [_prepared(str(x), settings, request.dims) if is_model(x) else x for x in request.sources]
    texts = [x.text if isinstance(x, _Model) else x for x in found]
    models, folder = [] if request.dry_run else [x for x in found if isinstance(x, _Model)], Path(request.output)
    try:
        for name, data in (pair for model in models for pair in model.side_files.items()):
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / name).is_file() or files.read(str(folder / name)) != data:
                files.replace(str(folder / name), data)
    except OSError as error:
        raise KbuildError(f"{folder} cannot take a model's weights: {error.strerror}") from None
    try:
        has_only_models = all(map(is_model, request.sources))  # they have used the dimensions already
        return build(request._replace(sources=texts, dims=None if has_only_models else request.dims))  # type: ignore[arg-type]
    finally:
        for model in models:
            _finish(model, folder)


def _finish(model: _Model, folder: Path) -> None:
    """Writes the header if the kernel is in place, and removes the side files that the kernel there does not name."""
    from kbuild.runtime.model_format import SIDE_FILE
    from kbuild.serving.header import header_of

    facts = {}
    with contextlib.suppress(OSError, ValueError):
        facts = json.loads((folder / f"{model.name}.json").read_bytes())
    stated = facts.get("model", {})
    if stated == json.loads(model.text.data)["model"]:
        header = header_of(model.name, facts, model.side_files[model.weights_file])
        files.replace(str(folder / f"{model.name}.h"), header.encode())
    for path in folder.iterdir():
        if re.fullmatch(re.escape(model.name) + SIDE_FILE, path.name) and path.name not in stated.values():
            files.remove(str(path))


def _prepared(path: str, settings: Settings, dims: Mapping[str, int] | None) -> _Model | Unreadable:
    from kbuild.description import canonical
    from kbuild.model.errors import ModelError
    from kbuild.runtime import model_format, services
    from kbuild.serving.preparing import prepare

    name, target = os.path.basename(path).removesuffix(SUFFIX), _target(settings)
    if os.path.isdir(f"{path.removesuffix(f'_graph{SUFFIX}')}_variables"):  # as a model with side files is exported
        name = name.removesuffix("_graph")
    if settings.target == "cuda":
        return Unreadable(path, "is a model, and those are built only for the CPU")
    try:
        document, weights = prepare(path, name, dims or {}, 32 if target.vector_bytes == 64 else 16)
    except ModelError as error:
        return Unreadable(path, str(error))
    facts, runtime = document["model"], services.library(model_format.TABLE, target.arch)
    facts["runtimeFile"] = f"{name}.{hashlib.sha256(runtime).hexdigest()[:16]}.runtime"
    side_files = {facts["weightsFile"]: weights, facts["runtimeFile"]: runtime}
    facts["mark"] = f"kbuild_model_{canonical.digest(document)[:16]}"
    text = Text(json.dumps(document, separators=(",", ":")).encode(), path)
    return _Model(name, text, facts["weightsFile"], side_files)


def _target(settings: Settings) -> "Target":
    from kbuild.backends.native import NativeBackend
    from kbuild.backends.registry import Registry

    native = Registry(settings.backends)["native"]
    assert isinstance(native, NativeBackend)
    return native.own_target
