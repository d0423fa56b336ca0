"""Keeps what a command writes from replacing a file of another kind, such as one that a shell's glob put there."""

import itertools
import json
import os
import re
from collections.abc import Mapping

from kbuild import log
from kbuild.errors import SettingsError
from kbuild.store import files

# What is near the start of each kind of file that a flag can name.
_MARKS = {
    "a trace": rb'\A\s*\{\s*"(traceEvents|displayTimeUnit)"',
    "a profile": rb'\A\s*\{\s*"(version": \d+,\s*")?processes"',
    "a graph for Graphviz": rb"\A\s*digraph\b",
    "a bundle": rb"(?s)\APK\x03\x04.{26}(kbuild-bundle\.json|entries/)",
}
_KERNEL_KEYS = {"kernelName", "sha256", "binFileName", "blockDim"}
_BINARIES = (".so", ".o", ".ptx")


def check_replaceable(path: str | None, kind: str) -> None:
    """Raises `SettingsError` unless the path is new, empty, no regular file, or holds this kind of thing already."""
    if not path or not os.path.isfile(path):
        return
    try:
        start = files.read(path, 256)
    except OSError as error:
        raise SettingsError(f"{path} is not replaced, since it cannot be read: {error.strerror}") from None
    if start.strip() and not re.search(_MARKS[kind], start):
        raise SettingsError(f"{path} exists and is not {kind}, so it is not replaced; name another file")


class OutputFile:
    """A file to be written once a program has ended, which may meanwhile have written that very file."""

    def __init__(self, path: str, kind: str) -> None:
        """Raises `SettingsError`."""
        check_replaceable(path, kind)
        self._path, self._kind, self._stamp = path, kind, _stamp_of(path)

    def free_path(self) -> str:
        """Its own path, or else a new one beside it."""
        if _stamp_of(self._path) in (None, self._stamp):
            return self._path
        stem, suffix = os.path.splitext(self._path)
        other = next(path for n in itertools.count(1) if not os.path.lexists(path := f"{stem}.{n}{suffix}"))
        log.warning(f"{self._path} was written while the program ran, so {self._kind} goes to {other}")
        return other


def _stamp_of(path: str) -> tuple[int, ...] | None:
    status = os.stat(path) if os.path.isfile(path) else None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status and status.st_size else None


def foreign_file(stem: str, contents: Mapping[str, bytes], is_known: bool) -> str | None:
    """A file that publishing a kernel would replace, though it is no kernel's.

    With `is_known`, the folder's manifest lists a kernel of this name. Raises `OSError`.
    """
    present = [suffix for suffix in contents if os.path.isfile(stem + suffix)]
    if ".json" in present:
        try:
            facts = json.loads(old := files.read(f"{stem}.json"))
        except (ValueError, RecursionError):  # cut, if it ever was a kernel's
            has_binary = any(os.path.isfile(stem + suffix) for suffix in _BINARIES)
            return None if is_known or has_binary or not old.strip() else f"{stem}.json"
        is_metadata = isinstance(facts, dict) and (not facts or bool(_KERNEL_KEYS & facts.keys()))
        return None if is_metadata else f"{stem}.json"
    symbol = os.fsencode(f"{os.path.basename(stem)}_kernel")
    for suffix in () if is_known else present:  # a build that was killed leaves binaries with no `.json`
        if (old := files.read(stem + suffix)) and symbol not in old and old != contents[suffix]:
            return stem + suffix
    return None
