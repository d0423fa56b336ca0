"""A second Python process, for code that must not share a process with its caller.

The pool forks, so it cannot live beside the threads of Dask or fsspec. The two ends exchange pickled messages.
"""

import contextlib
import fcntl
import gc
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

_LENGTH = struct.Struct("<Q")
_CHUNK_BYTES = 1 << 18
_START = "import sys, importlib; _, name, *sys.path[:] = sys.argv; importlib.import_module(name).main()"


class Channel:
    """Messages over a socket. Sending never waits: what does not fit goes out during later calls."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.unsent = bytearray()
        self._arrived = bytearray()

    def send(self, message: Any) -> None:
        self.unsent += frame(message)
        self._push()

    def receive(self, seconds: float, others: Iterable[int] = ()) -> list[Any]:
        """Waits up to `seconds` for news here or on other descriptors, and may return with none. Raises `EOFError`."""
        poll = select.poll()
        for descriptor in others:
            poll.register(descriptor, select.POLLIN)
        poll.register(self.socket, select.POLLIN | (select.POLLOUT if self.unsent else 0))
        poll.poll(seconds * 1000)
        self._push()
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while chunk := self.socket.recv(_CHUNK_BYTES):
                self._arrived += chunk
            if not (last := list(self._whole_messages())):
                raise EOFError
            return last
        return list(self._whole_messages())

    def _push(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):  # `receive` reports an end
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent, socket.MSG_NOSIGNAL)]

    def _whole_messages(self) -> Iterator[Any]:
        while len(self._arrived) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._arrived)[0]
            if len(self._arrived) < end:
                return
            yield pickle.loads(self._arrived[_LENGTH.size : end])
            del self._arrived[:end]


class ChildProcess(Channel):
    """Runs a module's `main()`, which has the other end as its standard input and is to leave when that closes."""

    def __init__(self, module: str) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        flags = ["-P", *["-E"] * sys.flags.ignore_environment]
        command = [sys.executable, *flags, "-c", _START, module, *map(str, sys.path)]
        # Its libraries' logs are dropped, as they may hold credentials. Ctrl-C reaches only its caller.
        with theirs:
            self.process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0
            )

    def kill(self) -> None:
        self.socket.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a dead mount can hold even a killed process
            self.process.wait(0.5)


def frame(message: Any) -> bytes:
    data = pickle.dumps(message)
    return _LENGTH.pack(len(data)) + data


class Stream:
    """One end of a channel, for an event loop."""

    def __init__(self, reader: Any, writer: Any) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, connection: socket.socket) -> "Stream":
        import asyncio

        return cls(*await asyncio.open_connection(sock=connection, limit=_CHUNK_BYTES))

    def send(self, message: Any) -> None:
        self._writer.write(frame(message))

    async def receive(self) -> Any:
        """Raises `EOFError`."""
        try:
            (size,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return pickle.loads(await self._reader.readexactly(size))
        except ConnectionError:
            raise EOFError from None

    def close(self) -> None:
        self._writer.close()


def serve_caller(serve: Callable[[Stream], Awaitable[None]]) -> None:
    """The `main()` of a child process that has an event loop."""
    import asyncio

    gc.set_threshold(50_000, 20, 20)  # what the libraries loaded would be looked through again and again

    async def run() -> None:
        try:
            await serve(await Stream.over(socket.socket(fileno=0)))
        finally:
            os._exit(0)  # without waiting for threads or connections, which may be stuck

    asyncio.run(run())


def require(*modules: str) -> None:
    """Raises `ImportError` unless a child process could import these. They are not loaded here."""
    from importlib.util import find_spec

    for module in modules:
        if find_spec(module) is None:
            raise ImportError(f"No module named {module!r}")


def signal_on_hangup(pipe: int, target: int, number: int) -> None:
    """Has the kernel signal a process (or, if negative, a group) when the pipe's writer goes, however it goes."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, target)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, number)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        if not os.read(pipe, 1):
            os.kill(target, number)
