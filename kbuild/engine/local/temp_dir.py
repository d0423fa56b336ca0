"""A pool's temporary folder."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time


def _prefix() -> str:
    """Names this host: on NFS, another host cannot see a folder's lock."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"kbuild-scratch-{file.read(8)}-"
    except OSError:
        return f"kbuild-scratch-{os.urandom(4).hex()}-"


class TempDir:
    """Locked while its pool lives, so that a later pool can tell and remove one whose owner was killed."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix=_prefix())
        self._lock = os.open(self.path, os.O_RDONLY)
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)
        parent, prefix = os.path.dirname(self.path), _prefix()
        with contextlib.suppress(OSError):
            for name in os.listdir(parent):
                if name.startswith(prefix):
                    _remove_if_abandoned(os.path.join(parent, name))


def _remove_if_abandoned(path: str) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            status = os.fstat(descriptor)
            # An empty, new one may be about to be locked.
            if status.st_uid == os.getuid() and (os.listdir(descriptor) or time.time() - status.st_mtime > 60):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path, ignore_errors=True)
        finally:
            os.close(descriptor)
