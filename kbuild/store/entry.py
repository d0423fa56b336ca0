"""A job's result as it is cached: one self-checking string of bytes, the same on disk, in a bundle and remotely."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import NamedTuple

_MAGIC = b"kbuild entry 1\n"
_BODY = len(_MAGIC) + hashlib.sha256().digest_size
KEY = re.compile(r"[0-9a-f]{64}")


class Entry(NamedTuple):
    files: Mapping[str, bytes]  # by suffix; none if the backend refused
    byproducts: Mapping[str, bytes]
    refusal: str = ""
    verified: bool = False
    seconds: float = 0.0
    memory: int = 0


def is_suffix(text: str) -> bool:
    """Whether a kernel's name and this make a file's name that is the kernel's to write."""
    return bool(text) and text.isprintable() and "/" not in text and not text.endswith(".info")


def encode(key: str, entry: Entry) -> bytes:
    sizes = [{name: len(data) for name, data in group.items()} for group in (entry.files, entry.byproducts)]
    header = json.dumps([*sizes, *entry[2:]]).encode()
    body = b"".join((header, b"\n", *entry.files.values(), *entry.byproducts.values()))
    return _seal(key, body) + body


def decode(key: str, blob: bytes) -> Entry | None:
    """None if it is damaged, or is another key's."""
    body = blob[_BODY:]
    if blob[:_BODY] != _seal(key, body):
        return None
    groups: tuple[dict[str, bytes], ...] = ({}, {})
    try:
        position = body.index(b"\n") + 1
        *sizes, refusal, verified, seconds, memory = json.loads(body[:position])
        for group, listed in zip(groups, sizes, strict=True):
            for name, size in listed.items():
                group[name] = body[position : position + size]
                position += size
        entry = Entry(groups[0], groups[1], str(refusal), verified is True, float(seconds), int(memory))
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return None
    return entry if all(map(is_suffix, entry.files)) and (entry.refusal or ".json" in entry.files) else None


def _seal(key: str, body: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(body)
    return _MAGIC + digest.digest()
