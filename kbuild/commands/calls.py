"""One call of a kernel: judging it against the reference, and keeping it in a folder."""

import json
import multiprocessing
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kbuild.description import Description, DescriptionError, Tensor, parse
from kbuild.description.dtypes import BFLOAT16
from kbuild.description.graph import same_layout
from kbuild.engine.engine import Engine
from kbuild.engine.request import Request, Text
from kbuild.errors import KbuildError
from kbuild.reference.arrays import Array, numpy_type
from kbuild.runtime.loader import ContractError, Kernel
from kbuild.verify.checked_call import run
from kbuild.verify.compare import named
from kbuild.verify.trials import findings_of, tolerance_of

_VERSION = 1
_ABOUT, _DESCRIPTION, _INPUTS = "call.json", "kernel.info", "inputs.npz"


class Call(NamedTuple):
    description: Description
    inputs: Sequence[Array]


class Fault(NamedTuple):
    kind: str  # "differs" from the reference; or, if that makes a NaN too, "NaN" or "NaN from infinity"
    text: str  # completes "The kernel ..."


def as_inputs(description: Description, raw: Sequence[Array]) -> list[Array]:
    """From arrays of bytes. Raises `ValueError` if they do not fit."""
    assert description.graph
    return [x.view(numpy_type(t.dtype)).reshape(t.shape) for x, t in zip(raw, description.graph.inputs, strict=True)]


def fault_of(call: Call, files: Mapping[str, bytes]) -> Fault | None:
    """The kernel runs in a process of its own, since a stray access kills it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _keep, (call, files)) as pool:
        try:
            return pool.submit(_judge_kept).result()
        except BrokenProcessPool:
            return Fault("differs", "crashes")


_kept: list[tuple[Call, Mapping[str, bytes]]] = []  # a fork inherits these, which spares pickling a model's weights


def _keep(call: Call, files: Mapping[str, bytes]) -> None:
    _kept.append((call, files))


def _judge_kept() -> Fault | None:
    (description, inputs), files = _kept[0]
    facts, graph = json.loads(files[".json"]), description.graph
    assert graph
    graph = graph if "target" in facts else graph.without_assign_results()
    try:
        with Kernel(files[".so"], description.name) as kernel:
            results = run(kernel, graph, inputs, threads=2)
    except ContractError as error:
        return Fault("differs", str(error))
    if fault := next((x.fault for x in findings_of(graph, inputs, results, tolerance_of(facts)) if x.fault), None):
        return Fault("differs", f"differs from the reference: {fault}")
    is_finite = all(np.isfinite(x).all() for x in inputs)
    kind, origin = ("NaN", "finite inputs") if is_finite else ("NaN from infinity", "inputs with an infinity")
    for name, _, x in () if any(np.isnan(x).any() for x in inputs) else named(graph, results):
        if (is_nan := np.isnan(x)).any():
            first = list(map(int, np.unravel_index(is_nan.argmax(), x.shape)))
            return Fault(kind, f"makes a NaN at {first} of {name} from {origin}, as its ops do in the reference")
    return None


def built(description: Description, engine: Engine) -> dict[str, bytes]:
    """Raises `KbuildError`."""
    with tempfile.TemporaryDirectory(prefix="kbuild-") as folder:
        (kernel,) = engine.build(Request([Text(json.dumps(description.document).encode())], folder)).kernels
        if kernel.error:
            raise KbuildError(kernel.error)
        return {suffix: Path(folder, kernel.name + suffix).read_bytes() for suffix in (".json", ".so")}


def save(call: Call, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _DESCRIPTION).write_text(json.dumps(call.description.document))
    np.savez(folder / _INPUTS, *call.inputs)
    (folder / _ABOUT).write_text(json.dumps({"version": _VERSION}))


def load(folder: Path) -> Call:
    """Raises `KbuildError`."""
    import zipfile

    try:
        if (version := json.loads((folder / _ABOUT).read_bytes())["version"]) != _VERSION:
            raise KbuildError(f"{folder} holds a call of version {version!r}, and needs a later kbuild")
        description = parse((folder / _DESCRIPTION).read_bytes())
        if description.graph is None or description.dynamic:
            raise ValueError("its description has no reference")
        with np.load(folder / _INPUTS) as stored:
            if sorted(stored) != sorted(names := [f"arr_{n}" for n in range(len(description.graph.inputs))]):
                raise ValueError(f"{_INPUTS} must hold just {', '.join(names) or 'nothing'}")
            return Call(
                description, [_as_declared(stored[name], name, x) for name, x in zip(names, description.graph.inputs)]
            )
    except (OSError, ValueError, LookupError, TypeError, EOFError, DescriptionError, zipfile.BadZipFile) as error:
        raise KbuildError(f"{folder} is not a call that `kbuild run --check` saved: {error}") from None


def _as_declared(stored: Array, name: str, tensor: Tensor) -> Array:
    """Raises `ValueError`. NumPy saves bfloat16 as plain bytes."""
    wanted = numpy_type(tensor.dtype)
    is_its_type = stored.dtype == wanted or (tensor.dtype == BFLOAT16 and stored.dtype == np.dtype("V2"))
    if not is_its_type or not same_layout(stored.shape, tensor.shape):
        found = f"{stored.dtype} {list(stored.shape)}"
        raise ValueError(f"{name} in {_INPUTS} is {found}, but the kernel takes {tensor.dtype} {list(tensor.shape)}")
    return stored.ravel().view(wanted).reshape(tensor.shape)
