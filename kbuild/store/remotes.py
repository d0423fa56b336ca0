"""The kinds of shared store. Each has the local cache's layout, so one can be copied into another."""

import asyncio
import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import fsspec

from kbuild.store.cache import Cache, entry_name
from kbuild.store.shared import Place

AT_ONCE = 64  # requests
_FOLDER_THREADS = 16
_THROTTLING = ("SlowDown", "ServiceUnavailable", "TooManyRequests", "RequestLimitExceeded", "Throttling", "429", "503")
_ADVICE = {
    "NoCredentialsError": "there are no AWS credentials; set them, or give --remote-anonymous",
    "EndpointConnectionError": "its server cannot be reached",
    "AccessDenied": "access is denied; reading takes s3:GetObject and s3:ListBucket, and writing s3:PutObject",
    "NoSuchBucket": "there is no such bucket",
}


class Remote(Protocol):
    async def read(self, key: str) -> bytes | None:
        """None if the store does not have it."""

    async def write(self, key: str, blob: bytes) -> None: ...


def open_remote(place: Place) -> Remote:
    return _Bucket(place) if place.protocol == "s3" else _Folder(place)


def explain(error: BaseException) -> str:
    """Never a server's or a library's own text, which may repeat a credential."""
    if code := _s3_code(error):
        return _ADVICE.get(code, code)
    if type(error).__module__ == "builtins" and isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return _ADVICE.get(type(error).__name__, type(error).__name__)


def is_throttling(error: BaseException) -> bool:
    return _s3_code(error) in _THROTTLING


def _s3_code(error: BaseException) -> str:
    response = getattr(error.__cause__, "response", None) or {}
    code = str(response.get("Error", {}).get("Code", ""))
    return code if re.fullmatch(r"[A-Z][a-z]\w{1,40}|\d{3}", code) else ""


class _Folder:
    def __init__(self, place: Place) -> None:
        self._files = fsspec.filesystem("file")
        self._place = place
        self._threads = ThreadPoolExecutor(_FOLDER_THREADS)

    async def read(self, key: str) -> bytes | None:
        return await asyncio.wrap_future(self._threads.submit(self._read, key))

    async def write(self, key: str, blob: bytes) -> None:
        # fsspec would write in place. This renames, and gives each file the folder's permissions.
        folder, path = Cache(self._place.path, 0), f"{self._place.path}/{entry_name(key)}"
        await asyncio.wrap_future(self._threads.submit(folder.write_path, path, blob))

    def _read(self, key: str) -> bytes | None:
        try:
            return bytes(self._files.cat_file(f"{self._place.path}/{entry_name(key)}"))
        except FileNotFoundError:
            if self._place.read_only:  # nobody here will make the folder, so its absence is a fault
                self._files.info(self._place.path)
            return None


class _Bucket:
    def __init__(self, place: Place) -> None:
        from aiobotocore.session import AioSession

        config = {"max_pool_connections": 2 * AT_ONCE, "retries": {"mode": "standard", "total_max_attempts": 2}}
        # The client's own work for each request is what limits a fetch, so it is spared what nobody reads.
        config |= {"user_agent": "kbuild", "parameter_validation": False}
        config |= dict.fromkeys(("request_checksum_calculation", "response_checksum_validation"), "when_required")
        session = AioSession()
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        # With any concurrency for one object, s3fs asks for its size first, which doubles the requests.
        self._files = fsspec.filesystem(
            "s3", asynchronous=True, anon=place.anonymous, session=session, config_kwargs=config, max_concurrency=1
        )
        self._files.retries = 1  # attempts, around botocore's own
        self._path = place.path

    async def read(self, key: str) -> bytes | None:
        try:
            return bytes(await self._files._cat_file(f"{self._path}/{entry_name(key)}"))
        except FileNotFoundError as error:
            if _s3_code(error) in ("NoSuchKey", "404"):
                return None
            raise

    async def write(self, key: str, blob: bytes) -> None:
        await self._files._pipe_file(f"{self._path}/{entry_name(key)}", blob)
