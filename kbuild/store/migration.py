"""Turns what earlier releases stored into today's forms, as it is opened. No other module knows of those formats.

Nothing is rewritten on disk, so an earlier release that shares a cache or a folder goes on working.

| what | formats |
|---|---|
| a cache entry, also in a bundle | 1 has no label; 2 has |
| a record in a manifest | its provenance had no release and no keys at first |
| `native`'s `.json` | 1 has no signature and no numerics; 2 has; 3 states its number, and its kernel reports failures |
| a frozen folder | carries its own hook, which reads its own format, so there is nothing to turn |
| a bundle, `origin.json`, a saved call | have had one format |
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kbuild.compiler import KERNEL_FORMAT
from kbuild.errors import KbuildError

_FIRST_RELEASE = "0.1.0"
FIRST_ENTRY_MAGIC = b"kbuild entry 1\n"


def label_of_first_entry(files: Mapping[str, bytes]) -> list[Any] | None:
    """The fields of a `Label`, as far as the kernel's `.json` tells them."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        facts = json.loads(files[".json"])
        name = str(facts["kernelName"]).rpartition("_kernel")[0]
        if _is_natives(facts):
            return [name, "native", facts["target"]["cpu"], _FIRST_RELEASE, {}]
        return [name, "", "", _FIRST_RELEASE, {}] if name else None
    return None


def provenance_fields(stored: list[Any], backend: str, digest: str, recipe: Mapping[str, Any] | None) -> list[Any]:
    """The fields of a `Provenance`. The winner's key is worked out again, as the first release made it."""
    if len(stored) != 2 or not recipe:
        return stored
    attrs = "{}" if backend == "native" else recipe["attrs"]
    start = json.dumps([1, backend, recipe["identities"][backend], recipe["retarget"], attrs], sort_keys=True)
    return [*stored, _FIRST_RELEASE, [hashlib.sha256((start + digest).encode()).hexdigest()]]


def kernel_facts(path: Path) -> Any:
    """What a kernel's `.json` holds. Raises `OSError`, `ValueError`, and `KbuildError` for a later format."""
    facts = json.loads(path.read_bytes())
    if not _is_natives(facts):
        return facts
    if facts.get("kbuildFormat", KERNEL_FORMAT) not in range(KERNEL_FORMAT + 1):
        raise KbuildError(f"{path} has the format {facts['kbuildFormat']!r}, and needs a later kbuild")
    if "signature" not in facts and (signature := _signature_beside(path)):
        facts["signature"] = signature
    return {"numerics": "exact"} | facts


def _is_natives(facts: Any) -> bool:
    return isinstance(facts, dict) and "schedules" in facts and isinstance(facts.get("target"), dict)


def _signature_beside(path: Path) -> Any:
    """From the description, if it lies there. A kernel of format 1 cannot tell the sizes of its outputs."""
    from kbuild.description import DescriptionError, parse
    from kbuild.description.signature import signature_of

    with contextlib.suppress(OSError, DescriptionError):
        description = parse(path.with_suffix(".info").read_bytes())
        if description.graph and not description.dynamic:
            return signature_of(description.graph)
    return None
