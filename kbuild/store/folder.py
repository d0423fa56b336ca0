"""An output folder, such as `kernel_meta`. A reader, who takes no lock, never sees half a kernel in it."""

import contextlib
import hashlib
import os
import signal
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kbuild import log
from kbuild.store import files
from kbuild.store.manifest import Manifest, Record
from kbuild.store.outputs import foreign_file

OWN_FOLDER = ".kbuild"


class ForeignFileError(Exception):
    """A file of the user's has a name that a kernel needs."""


def has_manifest(folder: str) -> bool:
    return os.path.isfile(f"{folder}/{OWN_FOLDER}/manifest")


def _digest(contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(b"%d %b" % (len(data), data) for data in contents)).hexdigest()[:32]


class Folder:
    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self._own = f"{self.path}/{OWN_FOLDER}"
        self.manifest = Manifest(f"{self._own}/manifest")
        self.manifest.refresh()
        self._added: list[Record] = []
        self._gone: list[str] = []

    def create(self) -> None:
        """Raises `OSError` if the folder cannot be made or written."""
        os.makedirs(self.path, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._own)
            os.chmod(self._own, os.stat(self.path).st_mode & 0o2777)

    def files_stamp(self, name: str, suffixes: Iterable[str]) -> str:
        """Empty if a file is missing."""
        stem, total = f"{self.path}/{name}", 0
        try:
            for suffix in suffixes:
                total += files.stamp(os.stat(stem + suffix))
        except OSError:
            return ""
        return str(total)

    def intact_stamp(self, record: Record) -> str:
        """The stamp of a kernel's files if they are as they were published, else an empty string."""
        suffixes = record.suffixes.split("/")
        stamp = self.files_stamp(record.name, suffixes)
        if stamp and stamp != record.files_stamp:
            try:
                found = _digest(files.read(f"{self.path}/{record.name}{suffix}") for suffix in suffixes)
            except OSError:
                return ""
            return stamp if found == record.files_digest else ""
        return stamp

    @contextlib.contextmanager
    def changing(self, recipes: dict[str, dict[str, Any]]) -> Iterator[None]:
        """`publish`, `amend` and `withdraw` are called inside this. Raises `OSError`."""
        self.create()
        with files.locked(f"{self._own}/lock") as alone:
            if alone:
                for name in os.listdir(self._own):
                    if name.endswith(".tmp"):  # of a build that was killed
                        files.remove(f"{self._own}/{name}")
            self.manifest.refresh()
            # An interrupt waits, so that the files and the manifest agree.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
            try:
                yield
            finally:
                added, gone, self._added, self._gone = self._added, self._gone, [], []
                try:
                    self.manifest.add(added, recipes, gone)
                except OSError as error:
                    log.warning(f"{self.manifest.path} could not be written: {error.strerror}")
                finally:
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def publish(self, record: Record, contents: Mapping[str, bytes]) -> None:
        """Raises `ForeignFileError` and `OSError`. If that is for lack of room, the old kernel is still whole."""
        stem = f"{self.path}/{record.name}"
        old = self.manifest.records.get(record.name)
        leftovers = [suffix for suffix in (old.suffixes.split("/") if old else ()) if suffix not in contents]
        present = os.access(f"{stem}.json", os.F_OK)
        if not (present and self.holds(record.name, contents)):
            if not (old and self.intact_stamp(old)) and (path := foreign_file(stem, contents, old is not None)):
                raise ForeignFileError(
                    f"{path} is not a kernel's file, so it is not replaced; build into another folder"
                )
            self._replace(stem, contents, [".json", *contents] if present else [])
        for suffix in leftovers:
            files.remove(stem + suffix)
        stamp, digest = self.files_stamp(record.name, contents), _digest(contents.values())
        self.amend(record._replace(suffixes="/".join(contents), files_stamp=stamp, files_digest=digest))

    def amend(self, record: Record) -> None:
        self._added.append(record)

    def withdraw(self, name: str) -> None:
        """Removes a kernel that kbuild put here."""
        if record := self.manifest.records.get(name):
            for suffix in (".json", *record.suffixes.split("/")):
                files.remove(f"{self.path}/{name}{suffix}")
            self._gone.append(name)

    def holds(self, name: str, contents: Mapping[str, bytes]) -> bool:
        stem = f"{self.path}/{name}"
        try:
            return all(files.read(stem + suffix, len(data) + 1) == data for suffix, data in contents.items())
        except OSError:
            return False

    def _replace(self, stem: str, contents: Mapping[str, bytes], old: list[str]) -> None:
        staged = {}
        try:
            for suffix in sorted(contents, key=lambda suffix: suffix == ".json"):
                staged[suffix] = f"{self._own}/{files.temporary_name()}"
                files.create(staged[suffix], contents[suffix])
            # The binaries go too, because ext4 waits for the disk when a rename replaces a file.
            for suffix in dict.fromkeys(old):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(stem + suffix)
            for suffix, path in staged.items():
                os.rename(path, stem + suffix)
        except BaseException:
            for path in staged.values():
                files.remove(path)
            raise

    def log_path(self, name: str) -> str:
        return f"{self._own}/logs/{name}.log"

    def write_log(self, name: str, text: str) -> str | None:
        path = self.log_path(name)
        try:
            self.create()
            os.makedirs(os.path.dirname(path), exist_ok=True)
            files.replace(path, text.encode(errors="replace"))
        except OSError:
            return None
        return path
