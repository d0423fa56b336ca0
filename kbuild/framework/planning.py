"""Answers the hook's request for a graph's plan: makes it, has its kernels built, and keeps it for later runs."""

import contextlib
import fnmatch
import functools
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kbuild.description.layers import layer_of
from kbuild.framework.hook import kbuild_outline as outline
from kbuild.framework.tally import Tally
from kbuild.framework.unfused import names_of_layer
from kbuild.model.errors import ModelError, UnorderedError
from kbuild.model.mindir import read_model
from kbuild.model.plan import VERSION, Planned, plan_for_any_sizes, plan_of
from kbuild.model.values import Op
from kbuild.store import files

# Handing ops to MindSpore and back takes about as long as so many of its small ops, or so many more inputs.
_OPS_PER_REMAINDER, _INPUTS_PER_REMAINDER, _FREE_REMAINDERS = 8, 8, 4

Build = Callable[[Sequence[bytes], str], object]  # descriptions, into this kernel folder


def answer(request: bytes, globs: Sequence[str], build: Build, tally: Tally) -> bytes:
    """`globs` are the setting `unfused`. The answer is a plan, or `{"refusal": cause}`."""
    heading, _, mindir = request.partition(b"\n")
    folder, unwanted_ops, is_traced = (json.loads(heading)[key] for key in ("folder", "unwanted", "is_traced"))
    plan: dict[str, Any]
    shapes, hints = json.loads(heading).get("shapes"), json.loads(heading).get("hints")

    def is_asked_for(names: Sequence[str]) -> bool:
        matching = [glob for glob in globs if any(fnmatch.fnmatchcase(name, glob) for name in names)]
        for glob in matching:
            tally.add("matched", glob)
        return bool(matching)

    def is_unwanted(op: Op) -> bool:
        return op.name in unwanted_ops or bool(
            globs and is_asked_for(names_of_layer(layer_of({"ptr_address": op.place})))
        )

    def key_with(descriptions: Mapping[str, bytes]) -> str:
        """Of all that a stored plan depends on, beside its graph."""
        settings = repr((unwanted_ops, is_traced, shapes, hints)).encode()
        return hashlib.sha256(b"\0".join((_planner_digest(), settings, *descriptions.values()))).hexdigest()

    try:
        model = read_model(mindir)
    except ModelError as error:
        return json.dumps({"refusal": str(error)}).encode()
    path = f"{folder}/{outline.PLANS}/{outline.digest_of(model)}.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, ModelError):
        plan = json.loads(Path(path).read_bytes())
        descriptions = {name: Path(f"{folder}/{name}.info").read_bytes() for name in plan["kernels"]}
        if not globs and plan["key"] == key_with(descriptions):
            _build(descriptions, folder, build)
            tally.add("ops", json.dumps(plan["ops"]))
            return _with_places(plan, model, mindir)
    try:
        planned = plan_for_any_sizes(model, shapes, hints, is_unwanted) if hints else plan_of(model, is_unwanted)
        if names := [name for name in planned.descriptions if is_asked_for([name])]:
            for name in names:
                tally.add("left unfused", f"{folder}/{name}")
            return json.dumps({"kernels": []}).encode()
        if not is_traced:  # eager ops are slower still
            _refuse_many_remainders(planned)
        _build(planned.descriptions, folder, build)
        ops = [planned.fused_ops, [[*cause, n] for cause, n in planned.refusals.items()]]
        plan = planned.plan | {"ops": ops, "key": "" if globs else key_with(planned.descriptions)}
        tally.add("ops", json.dumps(ops))
    except ModelError as error:
        plan = {"version": VERSION, "refusal": str(error), "is_unordered": isinstance(error, UnorderedError)}
    with contextlib.suppress(OSError):  # the folder may be read-only
        os.makedirs(f"{folder}/{outline.PLANS}", exist_ok=True)
        files.replace(path, json.dumps(plan).encode())
    return _with_places(plan, model, mindir)


@functools.cache
def _planner_digest() -> bytes:
    package = Path(__file__).parents[1]
    sources = sorted(path for name in ("description", "model") for path in (package / name).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()


def _with_places(plan: dict[str, Any], model: Any, mindir: bytes) -> bytes:
    """Of the constants that the plan keeps, in the hook's own copy of the MindIR."""
    places = {}
    for path in (list(kept["constant"]) for kept in plan.get("kept", ()) if "constant" in kept):
        raw = outline.constant_at(model, path)
        places[str(path)] = (start := mindir.index(raw)), start + len(raw)
    return json.dumps(plan | {"places": places}).encode()


def _refuse_many_remainders(planned: Planned) -> None:
    cost = sum(1 + len(remainder["inputs"]) // _INPUTS_PER_REMAINDER for remainder in planned.plan["remainders"])
    if cost > _FREE_REMAINDERS + planned.fused_ops // _OPS_PER_REMAINDER:
        raise ModelError(f"has {planned.refusals.most_common(1)[0][0][0]} and other ops of MindSpore's all through it")


def _build(descriptions: Mapping[str, bytes], folder: str, build: Build) -> None:
    with contextlib.suppress(OSError):  # the build will name the cause
        for name, description in descriptions.items():
            os.makedirs(folder, exist_ok=True)
            if not os.path.exists(path := f"{folder}/{name}.info") or Path(path).read_bytes() != description:
                files.replace(path, description)
    if descriptions:
        build(list(descriptions.values()), folder)
    if not all(os.path.exists(f"{folder}/{name}.json") for name in descriptions):
        raise ModelError("has a kernel that could not be built")
