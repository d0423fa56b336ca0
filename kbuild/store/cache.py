"""The local cache: a file for each key. To a build, no fault in it is more than a miss."""

import contextlib
import errno
import fcntl
import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kbuild.store import entry as entries
from kbuild.store import files
from kbuild.store.entry import Entry, Label

MISS = "miss: "  # and the reason, as a counter's name
_LAYOUT = "v1"
_INDEX = "index"  # a line for each entry: its key, and then its kernel's name. It serves only to explain a miss
_LATEST = 8
_COUNTERS_BYTES = 32 << 10  # past this the lines are added up into one
_ABANDONED_SECONDS = 3600


class Stored(NamedTuple):
    used: float
    size: int
    key: str


def entry_name(key: str) -> str:
    """Its path within a cache."""
    return f"{_LAYOUT}/{key[0]}/{key}"


class Cache:
    def __init__(self, folder: str, limit: int) -> None:
        self.folder = folder
        self.limit = limit
        self.counts: Counter[str] = Counter()  # since the last `flush`
        self.trouble = ""  # why something could not be written
        self._root = f"{self.folder}/{_LAYOUT}"
        self._claims: int | None = None
        self._mode: int | None = None
        self._index: dict[str, list[str]] | None = None
        self._unlisted: list[str] = []  # lines for the index

    def get(self, key: str) -> Entry | None:
        path = self._path(key)
        try:
            blob = files.read(path)
        except OSError:
            return None
        entry = entries.decode(key, blob)
        if entry is None:
            self.counts["damaged"] += 1
            files.remove(path)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return entry

    def read(self, key: str) -> bytes | None:
        """The entry's bytes if they are there and sound. This does not count as a use. Raises `OSError`."""
        try:
            blob = files.read(self._path(key))
        except (FileNotFoundError, IsADirectoryError):
            return None
        return blob if entries.decode(key, blob) else None

    def put(self, key: str, blob: bytes, label: Label | None = None) -> bool:
        stored = self.write_file(f"{key[0]}/{key}", blob)
        self.counts["bytes"] += len(blob) if stored else 0
        if stored and label:
            self._unlisted.append(f"{key}{label.kernel}\n")
        return stored

    def labels_of(self, kernel: str) -> list[Label]:
        """Of the latest entries that earlier builds and imports left for a kernel of this name."""
        if self._index is None:
            self._index = defaultdict(list)
            for line in self.read_file(_INDEX).decode(errors="replace").split("\n"):
                self._index[line[64:]].append(line[:64])
        labels = []
        for key in filter(entries.KEY.fullmatch, self._index.get(kernel, [])[-_LATEST:]):
            with contextlib.suppress(OSError):
                entry = entries.decode(key, files.read(self._path(key)))
                labels += [entry.label] if entry and entry.label and not entry.refusal else []
        return labels[::-1]

    def discard(self, key: str) -> bool:
        """Whether the entry is gone."""
        files.remove(self._path(key))
        return not os.path.lexists(self._path(key))

    def _path(self, key: str) -> str:
        return f"{self.folder}/{entry_name(key)}"

    def read_file(self, name: str) -> bytes:
        try:
            return files.read(f"{self._root}/{name}")
        except OSError:
            return b""

    def write_file(self, name: str, data: bytes) -> bool:
        try:
            self.write_path(f"{self._root}/{name}", data)
        except OSError as error:
            self.trouble = f"the cache in {self.folder} could not be written: {error.strerror}"
            return False
        return True

    def write_path(self, path: str, data: bytes) -> None:
        """Raises `OSError`."""
        try:
            files.replace(path, data, self._folder_mode() & 0o666)
        except FileNotFoundError:
            self._make_folder(self._root)
            self._make_folder(os.path.dirname(path))
            files.replace(path, data, self._folder_mode() & 0o666)

    def _folder_mode(self) -> int:
        """What is in the cache gets its folder's permissions, so that users who share that share it all."""
        if self._mode is None:
            os.makedirs(self.folder, exist_ok=True)
            self._mode = os.stat(self.folder).st_mode & 0o2777
        return self._mode

    def _make_folder(self, path: str) -> None:
        with contextlib.suppress(FileExistsError):
            os.makedirs(path)
            os.chmod(path, self._folder_mode())

    def _open_shared(self, name: str, flags: int) -> int:
        mode = self._folder_mode() & 0o666
        self._make_folder(self._root)
        descriptor = os.open(f"{self._root}/{name}", flags | os.O_CREAT | os.O_NOFOLLOW, mode)
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, mode)
        return descriptor

    # A claim is a lock on one byte of one empty file, so each key has its own, and it ends with its process.

    def claim(self, key: str) -> bool:
        """False while another build is compiling this key."""
        try:
            if self._claims is None:
                self._claims = self._open_shared("claims", os.O_RDWR)
        except OSError:
            return True
        try:
            fcntl.lockf(self._claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(key[:7], 16))
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)
        return True

    def release(self, key: str) -> None:
        if self._claims is not None:
            with contextlib.suppress(OSError):
                fcntl.lockf(self._claims, fcntl.LOCK_UN, 1, int(key[:7], 16))

    def flush(self) -> None:
        """Ends a build's use of the cache: gives up its claims, records its counts, and keeps to the size limit."""
        with contextlib.suppress(OSError):
            claims, self._claims, self._mode = self._claims, None, None
            if claims is not None:
                os.close(claims)
        lines, self._unlisted, self._index = self._unlisted, [], None
        if lines:
            with contextlib.suppress(OSError), open(self._open_shared(_INDEX, os.O_WRONLY | os.O_APPEND), "ab") as file:
                file.write("".join(lines).encode(errors="replace"))
        counts, self.counts = +self.counts, Counter()
        if not counts:
            return
        with contextlib.suppress(OSError), open(self._open_shared("counters", os.O_WRONLY | os.O_APPEND), "ab") as file:
            file.write(b"\n" + json.dumps(counts).encode())
            file.flush()
            if file.tell() > _COUNTERS_BYTES:
                self.write_file("counters", json.dumps(self.totals()).encode())
        if counts["bytes"]:
            totals = self.totals()
            # Counters that were lost know nothing of the entries from before.
            if totals["bytes"] > self.limit or not totals["measured"]:
                with contextlib.suppress(OSError):
                    self.collect(self.limit, slack=0.1)

    def totals(self) -> Counter[str]:
        """Hits, misses by reason, and about how many bytes are stored."""
        totals: Counter[str] = Counter()
        for line in self.read_file("counters").splitlines():
            with contextlib.suppress(ValueError, TypeError, AttributeError, ArithmeticError):
                totals.update({name: int(count) for name, count in json.loads(line).items()})
        return totals

    def stored(self) -> Iterator[Stored]:
        for found, status in self._scan():
            if entries.KEY.fullmatch(found.name):
                yield Stored(status.st_mtime, status.st_size, found.name)

    def collect(self, limit: int, slack: float = 0.0) -> list[Stored]:
        """Removes the entries used longest ago until the rest fit, with a share of the limit to spare."""
        kept, evicted = [], []
        for found, status in self._scan():
            if entries.KEY.fullmatch(found.name):
                kept.append(Stored(status.st_mtime, status.st_size, found.name))
            elif found.name.endswith(".tmp") and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                files.remove(found.path)
        size = sum(item.size for item in kept)
        if size > limit:
            kept.sort(reverse=True)
            while kept and size > limit * (1 - slack):
                if self.discard((oldest := kept.pop()).key):
                    evicted.append(oldest)
                    size -= oldest.size
        if evicted:
            keys, lines = {item.key.encode() for item in kept}, self.read_file(_INDEX).splitlines(keepends=True)
            self.write_file(_INDEX, b"".join(line for line in dict.fromkeys(lines) if line[:64] in keys))
        totals = self.totals()
        counters = {**totals, "bytes": size, "measured": 1, "evicted": totals["evicted"] + len(evicted)}
        self.write_file("counters", json.dumps(counters).encode())
        return evicted

    def _scan(self) -> Iterator[tuple[os.DirEntry[str], os.stat_result]]:
        """Raises `OSError`, so that a cache that cannot be read is not taken for an empty one."""
        for shard in ("", *"0123456789abcdef"):
            with contextlib.suppress(FileNotFoundError), os.scandir(f"{self._root}/{shard}") as listing:
                for found in listing:
                    with contextlib.suppress(FileNotFoundError):
                        yield found, found.stat(follow_symlinks=False)
