"""A cache's entries in one zip file, for machines with no network."""

import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kbuild.errors import KbuildError, SettingsError
from kbuild.store import entry as entries
from kbuild.store import files
from kbuild.store.cache import Cache
from kbuild.store.outputs import check_replaceable

VERSION = 1
MAX_ENTRY_BYTES = 256 << 20
_ABOUT = "kbuild-bundle.json"
_ENTRIES = "entries/"
_MOST_HEADER_BYTES = 128  # around a member's name and data; less than the smallest entry
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


class Imported(NamedTuple):
    added: int
    present: int
    refused: list[tuple[str, str]]  # a member, and why


def export(path: str, keys: Sequence[str], read: Callable[[str], bytes | None]) -> int:
    """Writes the entries that `read` gives for these keys, and returns how many. An import keeps their order."""
    check_replaceable(path, "a bundle")
    if os.path.isfile(path) and os.path.getsize(path) and not any(map(read, keys)):
        raise SettingsError(f"there is nothing to export, so {path} is not replaced; `cache import` reads a bundle")
    is_stream = os.path.exists(path) and not os.path.isfile(path)
    real = os.path.realpath(path)
    staged = os.path.join(os.path.dirname(real), files.temporary_name())
    try:
        with (
            open(path if is_stream else staged, "wb") as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bundle,
        ):
            bundle.writestr(_ABOUT, json.dumps({"version": VERSION}))
            for key in keys:
                if blob := read(key):
                    bundle.writestr(_ENTRIES + key, blob)
        if not is_stream:
            os.rename(staged, real)
    except OSError as error:
        if error.filename not in (None, path, staged):
            raise
        raise KbuildError(f"{path} cannot be written: {error.strerror}") from None
    finally:
        files.remove(staged)
    return len(bundle.infolist()) - 1


def import_into(cache: Cache, path: str) -> Imported:
    """Nothing is unpacked by its name: a member is taken only if it is named by a key and checks against it."""
    added, present, refused = 0, 0, []
    with _opened(path) as bundle:
        for member in bundle.infolist():
            if member.filename in (_ABOUT, _ENTRIES):
                continue
            key = member.filename.removeprefix(_ENTRIES)
            if not entries.KEY.fullmatch(key):
                refused.append((member.filename, "is not the name of an entry in the cache"))
            elif member.file_size > MAX_ENTRY_BYTES:
                refused.append((member.filename, f"is larger than the limit of {MAX_ENTRY_BYTES >> 20} MiB"))
            elif not (entry := entries.decode(key, blob := _read(bundle, member))):
                refused.append((member.filename, "is damaged"))
            elif cache.read(key):
                present += 1
            elif cache.put(key, blob, entry.label):
                added += 1
            else:
                raise KbuildError(cache.trouble)
    return Imported(added, present, refused)


def entries_in(path: str) -> Iterator[entries.Entry]:
    """Those that are sound."""
    with _opened(path) as bundle:
        for member in bundle.infolist():
            if entry := entries.decode(member.filename.removeprefix(_ENTRIES), _read(bundle, member)):
                yield entry


def _read(bundle: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    try:
        with bundle.open(member) as file:
            return file.read(min(member.file_size, MAX_ENTRY_BYTES))
    except _UNREADABLE:
        return b""


def _opened(path: str) -> zipfile.ZipFile:
    try:
        bundle = zipfile.ZipFile(path)
        version = json.loads(_read(bundle, bundle.getinfo(_ABOUT)))["version"]
    except (*_UNREADABLE, KeyError, TypeError) as error:
        cause = (
            getattr(error, "strerror", None) or "is not a bundle from `kbuild cache export`, or is damaged or cut short"
        )
        raise KbuildError(f"{path}: {cause}") from None
    if version != VERSION:
        raise KbuildError(f"{path}: is a bundle of version {version!r}, and needs a later kbuild")
    if _has_unlisted_members(bundle):
        raise KbuildError(f"{path}: is damaged: its list of contents lacks some of its entries")
    return bundle


def _has_unlisted_members(bundle: zipfile.ZipFile) -> bool:
    """A zip's list of contents has no checksum. Each member that it names must end about where the next begins."""
    members = sorted(bundle.infolist(), key=lambda member: member.header_offset)
    ends = [0, *(member.header_offset + len(member.filename) + member.compress_size for member in members)]
    starts = [*(member.header_offset for member in members), bundle.start_dir]
    return any(start - end > _MOST_HEADER_BYTES for start, end in zip(starts, ends))
