"""MindSpore's wire protocol: one message a line, and one reply to each."""

import json
import os
import select
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild import log
from kbuild.description import MAX_BYTES
from kbuild.errors import KbuildError

_IDLE_SECONDS = 3.0
_LONGEST_WAIT = 10**9


class Order(NamedTuple):
    """One batch, as the framework asked for it."""

    descriptions: Sequence[bytes] = ()
    attrs: Mapping[str, Any] | None = None
    processes: int | None = None
    seconds: int | None = None


class Wire:
    def __init__(self, messages: int, replies: int, on_idle: Callable[[], None]) -> None:
        self._messages, self._replies, self._on_idle = messages, replies, on_idle
        self._unread = bytearray()
        self._poll = select.poll()
        self._poll.register(messages, select.POLLIN)

    def receive(self) -> bytes:
        """Raises `EOFError` when the framework has taken its leave."""
        message = self._line().removesuffix(b"\r")
        if message in (b"", b"FINISH"):
            self.reply("ACK")
            raise EOFError
        return message

    def reply(self, word: str) -> None:
        try:
            os.write(self._replies, f"[~]{word}\n".encode())
        except BrokenPipeError:
            raise EOFError from None

    def _line(self) -> bytes:
        searched = 0
        while (end := self._unread.find(b"\n", searched)) < 0:
            del self._unread[MAX_BYTES + 2 :]  # what is kept is enough to be refused as too large
            searched = len(self._unread)
            if not self._poll.poll(_IDLE_SECONDS * 1000):
                self._on_idle()
                self._poll.poll()
            data = os.read(self._messages, 1 << 16)
            if not data and not self._unread:
                raise EOFError
            self._unread += data or b"\n"
        line = bytes(self._unread[:end])
        del self._unread[: end + 1]
        return line


def converse(wire: Wire, build: Callable[[Order], None]) -> None:
    """Returns when the framework leaves. Raises `KbuildError` if it breaks the protocol."""
    order = Order()
    pending: list[bytes] = []
    try:
        while True:
            message = wire.receive()
            if message not in (b"AKG/START", b"AKG/ATTR", b"AKG/DATA"):
                wire.reply("ERR")
                raise KbuildError(f"{_shown(message)} is not a message of MindSpore's protocol")
            wire.reply("ACK")
            if message == b"AKG/START":
                processes, seconds, _platform = (_acknowledged(wire) for _ in range(3))
                order = Order((), order.attrs, _number(processes, "process count"), _number(seconds, "time to wait"))
                pending = []
            elif message == b"AKG/ATTR":
                order = order._replace(attrs=_attrs(_acknowledged(wire)))
            elif _receive_descriptions(wire, pending):
                build(order._replace(descriptions=pending))
                pending = []
                wire.reply("True")
    except EOFError:
        return


def _acknowledged(wire: Wire) -> bytes:
    message = wire.receive()
    wire.reply("ACK")
    return message


def _receive_descriptions(wire: Wire, pending: list[bytes]) -> bool:
    """Whether the framework now waits for them."""
    while (message := wire.receive()).startswith(b"{"):
        pending.append(message)
        wire.reply("ACK")
    if message != b"AKG/WAIT":
        log.warning(f"a batch ends unbuilt: {_shown(message)} is neither a description nor AKG/WAIT")
        wire.reply("ERR")
    return message == b"AKG/WAIT"


def _number(message: bytes, meaning: str) -> int:
    try:
        return min(max(int(message), 1), _LONGEST_WAIT)
    except ValueError:
        raise KbuildError(f"AKG/START's {meaning} must be a whole number, not {_shown(message)}") from None


def _attrs(message: bytes) -> Mapping[str, Any] | None:
    try:
        attrs = json.loads(message)
        if isinstance(attrs, dict) and isinstance(attrs.get("compile_cache", ""), str):
            return attrs
    except (ValueError, RecursionError):
        pass
    log.warning(f"the attributes {_shown(message)} are ignored: they must be a JSON object, with compile_cache a path")
    return None


def _shown(message: bytes) -> str:
    return repr(message[:80].decode(errors="replace"))
