"""Checks that a backend's files are a kernel that the framework would load."""

import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

from kbuild.store.entry import is_suffix

_BINARIES = {"cpu": (".so", ".o"), "cuda": (".ptx", ".cubin", ".so", ".o"), "aicore": (".o", ".so")}


class UnusableError(Exception):
    """A backend's product is not a kernel that the framework would take."""


class Checked(NamedTuple):
    files: Mapping[str, bytes]  # with a `sha256` in the `.json`, without which the framework ignores the kernel
    block_dim: int
    warning: str


def checked(files: Mapping[str, bytes], process: str) -> Checked:
    """Raises `UnusableError`."""
    if not files:
        raise UnusableError("wrote nothing")
    if strange := [suffix for suffix in files if not is_suffix(suffix)]:
        raise UnusableError(f"wrote a file with the suffix {strange[0]!r}")
    if ".json" not in files:
        raise UnusableError("wrote no .json")
    try:
        facts = json.loads(files[".json"])
    except (ValueError, RecursionError) as error:
        raise UnusableError(f"wrote a broken .json: {error}") from None
    if not isinstance(facts, dict):
        raise UnusableError("wrote a broken .json: it is not an object")
    named = facts.get("binFileSuffix")
    kinds = (named, *_BINARIES[process]) if isinstance(named, str) and named != ".json" else _BINARIES[process]
    binaries = [suffix for suffix in dict.fromkeys(kinds) if files.get(suffix)]
    if not binaries:
        raise UnusableError(f"wrote no binary ({' or '.join(dict.fromkeys(kinds))})")
    # On the AI core, a .json that names no suffix may be that of either binary.
    hashed = binaries if process == "aicore" and named not in binaries else binaries[:1]
    if "sha256" in facts and all(hashlib.sha256(files[suffix]).hexdigest() != facts["sha256"] for suffix in hashed):
        raise UnusableError(f"wrote a .json whose sha256 does not match the {hashed[0]}")
    blocks = facts.get("blockDim", 1)
    if type(blocks) is not int:
        raise UnusableError(f"wrote a broken .json: blockDim is {blocks!r}, not a whole number")
    if "sha256" not in facts:
        facts["sha256"] = hashlib.sha256(files[binaries[0]]).hexdigest()
        files = {**files, ".json": json.dumps(facts).encode() + b"\n"}
    has_name = "kernelName" in facts
    return Checked(files, blocks, "" if has_name else "wrote a .json with no kernelName, so MindSpore will not load it")
