"""`kbuild.load`: reads a built library, and tells a model from a single kernel."""

import ctypes
import hashlib
import itertools
import json
import os
from pathlib import Path
from typing import Any

from kbuild.errors import KbuildError

_loads = itertools.count()


def load(path: str | os.PathLike[str]) -> Any:
    """Loads a model or a CPU kernel that `native` built, from its `.so` and the `.json` beside it.

    Gives a `kbuild.runtime.model.Model` or a `kbuild.runtime.calling.LoadedKernel`. Raises `KbuildError`.
    """
    library = Path(path)
    try:
        image, facts = library.read_bytes(), json.loads(library.with_suffix(".json").read_bytes())
    except (OSError, ValueError) as error:
        raise KbuildError(f"{library} and its .json cannot be read: {error}") from None
    if not isinstance(facts, dict) or "model" not in facts:
        from kbuild.runtime.calling import load_kernel

        return load_kernel(library)
    from kbuild.runtime.model import Model

    check_digest(library, image, facts)
    return Model(library, image, facts)


def check_digest(library: Path, image: bytes, facts: dict[str, Any]) -> None:
    if hashlib.sha256(image).hexdigest() != facts.get("sha256"):
        raise KbuildError(
            f"{library} is cut, or is from another build than its .json: its SHA-256 is not the one stated there"
        )


def load_library(image: bytes) -> ctypes.CDLL:
    """From memory, so no folder has to allow execution. Raises `OSError`."""
    # The loader answers a path that it has seen with the library that it has, so each load spells its own.
    spelling = f"{next(_loads):b}".replace("0", "//").replace("1", "/.")
    with open(os.memfd_create("kernel"), "wb") as file:
        file.write(image)
        file.flush()
        return ctypes.CDLL(f"/proc/self/fd{spelling}/{file.fileno()}")
