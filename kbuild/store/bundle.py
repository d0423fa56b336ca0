"""A cache's entries in one zip file, for machines with no network."""

import json
import os
import zipfile
import zlib
from typing import NamedTuple

from kbuild.errors import KbuildError
from kbuild.store import entry as entries
from kbuild.store import files
from kbuild.store.cache import Cache

VERSION = 1
MAX_ENTRY_BYTES = 256 << 20
_ABOUT = "kbuild-bundle.json"
_ENTRIES = "entries/"
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


class Imported(NamedTuple):
    added: int
    present: int
    refused: list[tuple[str, str]]  # a member, and why


def export(cache: Cache, path: str) -> int:
    """Returns how many entries were written. Damaged ones are left out."""
    staged = os.path.join(os.path.dirname(path), files.temporary_name())
    try:
        with zipfile.ZipFile(staged, "x", zipfile.ZIP_DEFLATED, compresslevel=1) as bundle:
            bundle.writestr(_ABOUT, json.dumps({"version": VERSION}))
            for stored in sorted(cache.stored()):  # so that an import keeps the order of use
                if blob := cache.read(stored.key):
                    bundle.writestr(_ENTRIES + stored.key, blob)
            count = len(bundle.infolist()) - 1
        os.rename(staged, path)
    except OSError as error:
        raise KbuildError(f"{path} cannot be written: {error.strerror}") from None
    finally:
        files.remove(staged)
    return count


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
            elif not entries.decode(key, blob := _read(bundle, member)):
                refused.append((member.filename, "is damaged"))
            elif cache.read(key):
                present += 1
            elif cache.put(key, blob):
                added += 1
            else:
                raise KbuildError(cache.trouble)
    return Imported(added, present, refused)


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
        cause = getattr(error, "strerror", None) or "is not a bundle from `kbuild cache export`, or is cut short"
        raise KbuildError(f"{path}: {cause}") from None
    if version != VERSION:
        raise KbuildError(f"{path}: is a bundle of version {version!r}, and needs a later kbuild")
    return bundle
