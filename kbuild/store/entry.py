"""A job's result as it is cached: one self-checking string of bytes, the same on disk, in a bundle and remotely."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from kbuild.store import migration

_MAGIC = b"kbuild entry 2\n"
_BODY = len(_MAGIC) + hashlib.sha256().digest_size
PART = ".part"  # the one file of an entry that is only a part of a job
KEY = re.compile(r"[0-9a-f]{64}")


class Label(NamedTuple):
    """What an entry is of. It plays no part in a lookup."""

    kernel: str
    backend: str
    target: str
    release: str
    parts: Mapping[str, str]  # a short hash of each part of the key, by name


class Entry(NamedTuple):
    files: Mapping[str, bytes]  # by suffix; none if the backend refused
    byproducts: Mapping[str, bytes]
    refusal: str = ""
    verified: bool = False
    seconds: float = 0.0
    memory: int = 0
    label: Label | None = None


def is_suffix(text: str) -> bool:
    """Whether a kernel's name and this make a file's name that is the kernel's to write."""
    return bool(text) and text.isprintable() and "/" not in text and not text.endswith(".info")


def encode(key: str, entry: Entry) -> bytes:
    sizes = [{name: len(data) for name, data in group.items()} for group in (entry.files, entry.byproducts)]
    header = json.dumps([*sizes, *entry[2:]]).encode()
    body = b"".join((header, b"\n", *entry.files.values(), *entry.byproducts.values()))
    return _MAGIC + _digest(key, body) + body


def decode(key: str, blob: bytes) -> Entry | None:
    """None if it is damaged, or is another key's."""
    body = blob[_BODY:]
    if blob[len(_MAGIC) : _BODY] != _digest(key, body) or not blob.startswith((_MAGIC, migration.FIRST_ENTRY_MAGIC)):
        return None
    groups: tuple[dict[str, bytes], ...] = ({}, {})
    try:
        position = body.index(b"\n") + 1
        files, byproducts, refusal, verified, seconds, memory, *rest = json.loads(body[:position])
        for group, listed in zip(groups, (files, byproducts)):
            for name, size in listed.items():
                group[name] = body[position : position + size]
                position += size
        entry = Entry(groups[0], groups[1], str(refusal), verified is True, float(seconds), int(memory))
        if label := rest[0] if blob.startswith(_MAGIC) else migration.label_of_first_entry(entry.files):
            kernel, backend, target, release = map(str, label[:4])
            entry = entry._replace(label=Label(kernel, backend, target, release, dict(label[4])))
    except (ValueError, TypeError, AttributeError, ArithmeticError, LookupError, RecursionError):
        return None
    return (
        entry if all(map(is_suffix, entry.files)) and (entry.refusal or {".json", PART} & entry.files.keys()) else None
    )


def _digest(key: str, body: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(body)
    return digest.digest()


def target_of(files: Mapping[str, bytes]) -> str:
    """The device that a kernel's `.json` names, or an empty string."""
    try:
        return str(json.loads(files[".json"])["target"]["cpu"])
    except (ValueError, LookupError, TypeError):
        return ""
