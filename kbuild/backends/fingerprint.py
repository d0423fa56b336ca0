"""Parts of a backend's identity: what its files and environment variables hold."""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Iterable, Iterator

from kbuild import log

MISSING = "missing"
_CHEAP_BYTES = 1 << 19  # hashed in about the time that looking up a remembered hash takes
_SETTLED_NS = 2 * 10**9  # within one tick of a coarse clock, a file can change and keep its times
_memos: str | None = None
_warn_once = functools.cache(log.warning)


def remember_in(cache: str | None) -> None:
    """Names the cache folder that keeps the hashes of large files for this process. With None, none is kept."""
    global _memos
    _memos = cache and os.path.join(cache, "file-hashes")


def declared(inputs: Iterable[str], variables: Iterable[str]) -> dict[str, str]:
    """The parts for a backend's `inputs` and `env` options."""
    parts = {f"file {name}": path_digest(os.path.expanduser(name)) for name in inputs}
    for part in (part for part, digest in parts.items() if digest == MISSING):
        _warn_once(f"the {part} is among a backend's inputs, but does not exist; its kernels may go stale")
    for name in variables:
        if name in os.environ:  # hashed, because identities are stored and shown, and a variable may hold a secret
            parts[f"environment {name}"] = hashlib.sha256(os.fsencode(os.environ[name])).hexdigest()
    return parts


def path_digest(path: str) -> str:
    """Of a file's bytes, or of the names and bytes of all files under a folder."""
    if not os.path.isdir(path):
        return _file_digest(path)
    listing = [(os.path.relpath(file, path), _file_digest(file)) for file in _files_under(path)]
    return hashlib.sha256(repr(listing).encode()).hexdigest()


def _files_under(path: str) -> Iterator[str]:
    """Follows each link once, as a compiler would find the files behind it."""
    seen = set()
    for folder, inner, names in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if name != "__pycache__")
        yield from (os.path.join(folder, name) for name in sorted(names))


def _file_digest(path: str) -> str:
    if not os.path.isfile(path):
        return MISSING
    status = os.stat(path)
    signature = f"1 {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    try:
        if not _memos or status.st_size <= _CHEAP_BYTES or time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
            return _hash(path)
        return _remembered_hash(path, signature, _memos)
    except OSError:  # a program can be executable and not readable
        return signature


def _remembered_hash(path: str, signature: str, folder: str) -> str:
    from pathlib import Path  # every build imports this module, and few come here

    memo = Path(folder, hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest())
    with contextlib.suppress(OSError, ValueError):
        seen, digest = memo.read_text().split("\n")
        if seen == signature and len(digest) == 64:
            return digest
    digest = _hash(path)
    with contextlib.suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(f"{signature}\n{digest}")
        mode = memo.parent.parent.stat().st_mode & 0o2777  # as all that is in a cache, which users may share
        memo.chmod(mode & 0o666)
        memo.parent.chmod(mode)
    return digest


def _hash(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
