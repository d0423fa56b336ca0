"""Whole files, with as few system calls as will do."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from kbuild import log

_LOCK_SECONDS = 10


def read(path: str, limit: int = -1) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall() if limit < 0 else file.read(limit)


def create(path: str, data: bytes, mode: int | None = None) -> None:
    """Writes a file that must not exist yet, and leaves none if it fails. `mode` overrides the umask."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        try:
            if mode is not None:
                os.fchmod(descriptor, mode)
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        finally:
            os.close(descriptor)
    except BaseException:
        remove(path)
        raise


def replace(path: str, data: bytes, mode: int | None = None) -> None:
    """A reader sees the old contents or the new."""
    staged = os.path.join(os.path.dirname(path), temporary_name())
    create(staged, data, mode)
    try:
        os.rename(staged, path)
    except BaseException:
        remove(staged)
        raise


def temporary_name() -> str:
    return f"{os.urandom(8).hex()}.tmp"


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def stamp(status: os.stat_result) -> int:
    """Changes when the file does. The change time cannot be set back, as the modification time can."""
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def is_settled(status: os.stat_result) -> bool:
    """False for a file so new that a second write, in the same tick of its file system's clock, would not show."""
    tick = 20_000_000 if status.st_ctime_ns % 1_000_000_000 else 2_000_000_000
    return abs(time.time_ns() - status.st_ctime_ns) > tick


@contextlib.contextmanager
def locked(path: str) -> Iterator[bool]:
    """Holds the lock if it can be had in a few seconds, and says whether it does."""
    with contextlib.ExitStack() as held:
        try:
            _lock(path, held)
            is_held = True
        except (OSError, NotImplementedError) as error:
            log.debug(f"going on without the lock {path}: {error}")
            is_held = False
        yield is_held


def _lock(path: str, held: contextlib.ExitStack) -> None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    held.callback(os.close, descriptor)
    try:
        # The same lock that filelock takes. Loading that costs as much as ten kernels, so it is only for waiting.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        import filelock

        held.enter_context(filelock.FileLock(path).acquire(_LOCK_SECONDS, poll_interval=0.002))
