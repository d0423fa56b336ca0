"""From a `.mindir` file to the description of one kernel, and the weights that it takes."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.numpy import save

from kbuild.description import sizes
from kbuild.model import mindir, weights
from kbuild.model.describing import Spelling, describe
from kbuild.model.errors import ModelError
from kbuild.model.exported import Exported, accepted, needed, ranges_of, read_exported
from kbuild.model.values import Constant, Op, Result, Storage, Tensor, leaves
from kbuild.runtime.model_format import VERSION
from kbuild.serving import folding
from kbuild.serving.packing import packed

_MOST_PLACES_SHOWN = 3
_WEIGHTS_ALIGNMENT = 64


class Prepared(NamedTuple):
    document: dict[str, Any]  # the description; `model_format` has what is under its key "model"
    weights: bytes  # as safetensors


def prepare(path: str, name: str, dims: Mapping[str, int], panel_width: int) -> Prepared:
    """`name` is the kernel's. Raises `ModelError`."""
    model, folder = weights.read_file(path), Path(path).parent
    values = {x.name: weights.weight_of(x, folder) for x in model.graph.parameter}
    storages = [
        Storage(mindir.tensor_type(x)._replace(parameter=x.name.rpartition(":")[2])) for x in model.graph.parameter
    ]
    exported = read_exported(model, dims, storages)
    returned = [x for x in leaves(exported.result) if isinstance(x, Tensor)]
    if not returned or len(returned) < len(list(leaves(exported.result))):
        raise ModelError("returns something that is not a tensor")
    first_values = {x: Constant(x.type, raw, ()) for x, raw in zip(storages, values.values())}
    del model, values
    ops, outputs = _with_own_outputs(_accepted(exported), returned)
    written = {x for op in ops for x in op.writes}
    if names := [name for name, x in exported.inputs.items() if x in written]:
        raise ModelError(f"writes into its input {names[0]!r}; keep what it changes in a Parameter")
    for op in ops:
        operands = op.spelling.operands
        operands[:] = [x if isinstance(x, dict) or x in written else first_values.get(x, x) for x in operands]
    state = {x: first_values[x] for x in storages if x in written}
    del first_values
    ops = list(folding.folded(ops, outputs))
    ops = needed(list(packed(list(folding.without_batch_norms(ops, outputs)), panel_width)), outputs)
    document, inputs, _ = describe(ops, outputs, list(exported.inputs.values()), exported.hints)
    stored = [state.get(x, x) for x in inputs[len(exported.inputs) :]]  # type: ignore[call-overload]
    file, keys, digest = _safetensors(stored)
    document["op"] = name
    document["model"] = {
        "version": VERSION,
        "inputs": [{"name": key, **_stated(x)} for key, x in exported.inputs.items()],
        "outputs": list(map(_stated, outputs)),
        "sizes": ranges_of(exported),
        "weightsFile": f"{name}.{digest[:16]}.safetensors",
        "weightsDigest": digest,
        "weights": [{"name": key, "isState": x in state} for key, x in zip(keys, inputs[len(exported.inputs) :])],
        "places": {str(n): x["ptr_address"] for n, x in enumerate(document["op_desc"]) if _can_fail(x["name"])},
    }
    return Prepared(document, file)


def _can_fail(name: str) -> bool:
    return "Gather" in name or "Scatter" in name or "Segment" in name


def _accepted(exported: Exported) -> list[Op]:
    """The ops that matter. Raises `ModelError` with all of them that no rule takes."""
    ops, places = accepted(exported), defaultdict[tuple[str, str], list[str]](list)
    for op in ops:
        if op.name == "Dropout":
            op.refusal = "draws random numbers; call `set_train(False)` before the export"
        if op.refusal:
            places[op.name, op.refusal].append(op.place)
    if places:
        lines = [
            f"  {name} {cause}: {', '.join(found[:_MOST_PLACES_SHOWN])}"
            + f" and {len(found) - _MOST_PLACES_SHOWN} more" * (len(found) > _MOST_PLACES_SHOWN)
            for (name, cause), found in places.items()
        ]
        raise ModelError("\n".join(("has ops that kbuild cannot build:", *lines)))
    return ops


def _with_own_outputs(ops: list[Op], outputs: list[Tensor]) -> tuple[list[Op], list[Tensor]]:
    """Each becomes a copy, at the end and in order, since the model may return an input, or one tensor twice."""
    message = ops[-1].message if ops else _NoPlace
    copies = [Op("TensorMove", {}, [x], message, "") for x in outputs]
    results: list[Tensor] = []
    for op, x in zip(copies, outputs):
        results.append(result := Result(x.type._replace(parameter=""), op))
        op.result, op.spelling = result, Spelling(op.name, {}, [x], [result], [])
    return [*ops, *copies], results


class _NoPlace:
    domain = ""


def _stated(x: Tensor) -> dict[str, Any]:
    return {"dtype": x.type.dtype.name, "shape": [n if sizes.is_known(n) else str(n) for n in x.type.shape]}


def _safetensors(stored: list[Constant]) -> tuple[bytes, list[str], str]:
    """The file, each tensor's key in it, and a digest of them all."""
    keys = [f"{number:05}.{x.type.parameter}".rstrip(".") for number, x in enumerate(stored)]
    digest = hashlib.sha256(json.dumps([keys, list(map(_stated, stored))]).encode())
    for x in stored:
        digest.update(x.raw)
    arrays, identity = dict(zip(keys, map(folding.array_of, stored))), digest.hexdigest()
    # The data follows the header, whose length only the metadata can change.
    header = int.from_bytes((file := save(arrays, {"digest": identity}))[:8], "little") + 8
    del file
    return save(arrays, {"digest": identity + " " * (-header % _WEIGHTS_ALIGNMENT)}), keys, identity
