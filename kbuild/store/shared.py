"""The cache that a team shares, as the engine sees it. The transfers happen in a child process."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kbuild import child_process
from kbuild.errors import SettingsError
from kbuild.settings import Settings

_REST_SECONDS = 300  # a store that has failed is left alone for this long, so that a server's next batch is not held up
_SILENT_SECONDS = 60  # the child process reports many times a second while it is waited for
_BUCKET = re.compile(r"[\w.-]+(/[^?#]*)?")


class Place(NamedTuple):
    """Where the store is, and how it may be used."""

    protocol: str  # file or s3
    path: str
    read_only: bool
    anonymous: bool
    patience: float

    def __str__(self) -> str:
        return self.path if self.protocol == "file" else f"s3://{self.path}"


class Reply(NamedTuple):
    found: dict[str, bytes]
    trouble: str  # the first thing that went wrong
    is_lost: bool  # there is no use in asking it again


def connect(settings: Settings, registry: object) -> "SharedStore":
    protocol, path = _locate(str(settings.remote_cache))
    child_process.require("s3fs" if protocol == "s3" else "fsspec")
    place = Place(protocol, path, settings.remote_read_only, settings.remote_anonymous, settings.remote_timeout)
    return SharedStore(place)


def _locate(url: str) -> tuple[str, str]:
    """The messages leave the URL out: it may hold a password."""
    protocol, path = url.strip().split("://", 1) if "://" in url else ("file", url)
    if protocol.lower() == "file" and path:
        return "file", os.path.abspath(os.path.expanduser(path))
    if protocol.lower() != "s3":
        raise SettingsError(
            "--remote-cache must be a folder or s3://BUCKET/PREFIX; an S3 server's own address goes in AWS_ENDPOINT_URL"
        )
    if not _BUCKET.fullmatch(path):
        raise SettingsError(
            "--remote-cache must be s3://BUCKET/PREFIX and no more; credentials and the server's address come from "
            "the AWS settings, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL"
        )
    return "s3", "/".join(filter(None, path.split("/")))


class SharedStore:
    """A `SharedCache`."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._child: child_process.ChildProcess | None = None
        self._resting_until = 0.0
        self._has_written = self._has_warned = False
        self._trouble = ""

    def fetch(self, keys: Sequence[str]) -> Mapping[str, bytes]:
        return self._exchange(("fetch", keys), wait=True)

    def store(self, key: str, blob: bytes) -> None:
        if not self._place.read_only:
            self._has_written = True
            self._exchange(("store", key, blob), wait=False)

    def flush(self) -> Sequence[str]:
        if self._child and self._has_written:
            self._exchange(("flush",), wait=True)
        self._has_written = False
        if not self._trouble or self._has_warned:
            return []
        self._has_warned = True
        return [f"the shared cache {self._place} {self._trouble}"]

    def close(self) -> None:
        """A later call starts again."""
        running, self._child = self._child, None
        if running:
            running.kill()

    def _exchange(self, request: tuple[Any, ...], wait: bool) -> dict[str, bytes]:
        if time.monotonic() < self._resting_until:
            return {}
        try:
            if self._child is None:
                self._child = child_process.ChildProcess("kbuild.store.transfers")
                self._child.send(self._place)
            self._child.send(request)
            if not wait:
                return {}
            reply = _await_reply(self._child)
        except (EOFError, OSError):
            reply = Reply({}, "could not be used: the process that talks to it has ended or is stuck", True)
        except BaseException:  # an interrupt, which may have cut a message in two
            self.close()
            raise
        self._trouble = self._trouble or reply.trouble
        if reply.is_lost:
            self._resting_until = time.monotonic() + _REST_SECONDS
            self.close()
        return reply.found


def _await_reply(channel: child_process.Channel) -> Reply:
    heard = time.monotonic()
    while time.monotonic() - heard < _SILENT_SECONDS:
        for message in channel.receive(1):
            if isinstance(message, Reply):
                return message
            heard = time.monotonic()
    raise TimeoutError
