"""How the hook calls kbuild. A framework waits while this loads, so it imports next to nothing."""

from __future__ import annotations

import _socket
import os
import sys

SOCKET = "_KBUILD_SOCKET"  # the name of the warm process's abstract socket
SESSION = "_KBUILD_SESSION"  # JSON: the options of `kbuild run`, its folder, and the command that starts kbuild
PYTHON = "_KBUILD_PYTHON"  # the Python that imported MindSpore
PACKAGE = "_KBUILD_PACKAGE"  # the folder that it was imported from
REFUSALS = "_KBUILD_REFUSALS"  # in a frozen copy: the file in which the server tells the hook of refused ops
NO_PLAN = "no plan: "  # starts the note for a graph that is left to the pass; the rest completes "It ..."
EACH_SIZE = "each size: "  # starts the note for a graph that no plan serves at all sizes; the rest completes "It ..."
TRACES = "traces: "  # starts the note with JSON: how many ran compiled, how many eagerly, and the commonest cause
FROZEN = os.path.join(os.path.dirname(os.path.abspath(__file__)), "frozen.json")
_noted: set[str] = set()


def is_frozen() -> bool:
    """Whether this is a copy of the hook that `kbuild freeze` made, with no kbuild behind it."""
    return os.path.exists(FROZEN)


def call(words: list[str], descriptors: tuple[int, ...] = ()) -> bool:
    """Asks the warm process. False if there is none: ranks may outlive the `kbuild run` that started them."""
    if is_frozen():
        return False
    fields = [str(len(words)), *words, *(part for item in os.environ.items() for part in item)]
    message = b"\0".join(map(os.fsencode, fields))
    packed = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in (2, *descriptors))
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect("\0" + os.environ[SOCKET])
        if not is_own_user(connection):
            return False
        connection.sendmsg([message[:1]], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)])
        connection.sendall(message[1:])
        connection.shutdown(_socket.SHUT_WR)
        return bool(connection.recv(1))
    except OSError:
        return False
    finally:
        connection.close()


def fetch(words: list[str], request: bytes | None = None) -> bytes:
    """What kbuild writes to the last descriptor that follows these words. It reads any request from the first."""
    import subprocess

    reader, writer = os.pipe()
    with open(reader, "rb") as answer, open(os.memfd_create("kbuild-request"), "w+b") as asked:
        asked.write(request or b"")
        asked.seek(0)
        try:
            was_taken = call(words, (writer,) if request is None else (asked.fileno(), writer))
        finally:
            os.close(writer)
        if was_taken:
            return answer.read()
        command = cold_command([*words, *["0"] * (request is not None), "1"])
        return subprocess.run(command, stdin=asked, stdout=subprocess.PIPE).stdout


def note(fact: str) -> None:
    """Tells the session of something that its last line may mention."""
    if fact not in _noted:
        _noted.add(fact)
        call(["note", fact])


def refused_ops() -> list[str]:
    """The ops for which this process was denied kernels so far, in order and with repeats."""
    if not is_frozen():
        return fetch(["refused", str(os.getpid())]).decode().split()
    with open(os.environ[REFUSALS]) as file:
        return file.read().split()


def decode(message: bytes) -> tuple[list[str], dict[str, str]]:
    """The words and the environment of a call."""
    count, *fields = map(os.fsdecode, message.split(b"\0"))
    words, variables = fields[: int(count)], fields[int(count) :]
    return words, dict(zip(variables[::2], variables[1::2]))


def is_own_user(connection: _socket.socket) -> bool:
    """An abstract socket has no permissions of its own."""
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)  # pid, uid, gid
    return int.from_bytes(credentials[4:8], sys.byteorder) == os.geteuid()


def cold_command(words: list[str]) -> list[str]:
    """Does what `call` would have done, in a new process."""
    import json

    return [*json.loads(os.environ[SESSION])["command"], "run", "--called", "--", *words]


def serve(role: str) -> None:
    """Stands where MindSpore's server would, and hands its pipes to kbuild."""
    if is_frozen():
        _serve_nothing(int(sys.argv[1]), int(sys.argv[2]))
        return
    words = [role, str(os.getppid())]
    if call(words, (int(sys.argv[1]), int(sys.argv[2]))):
        os._exit(0)
    command = cold_command([*words, *sys.argv[1:3]])
    os.execv(command[0], command)


def _serve_nothing(messages: int, replies: int) -> None:
    """Says that each batch is done. MindSpore finds no kernel, and runs its ops one by one.

    Where kbuild refused that kernel in the run that was frozen, the hook hears of it, and goes on as it did then.
    """
    import json

    with open(FROZEN, "rb") as file:
        refused: dict[str, list[str]] = json.load(file)["refused"]
    is_lacking = False
    with open(messages, "rb") as lines, open(os.environ[REFUSALS], "a") as refusals:
        for message in map(bytes.strip, lines):
            if b'"op_desc"' in message:
                ops = refused.get(json.loads(message)["op"], [])
                print(*ops, file=refusals, flush=True)
                is_lacking |= not ops
            if message == b"AKG/WAIT" and is_lacking:
                cause = "the frozen folder lacks kernels that this program needs, so their ops run unfused"
                print(f"kbuild: warning: {cause}", file=sys.stderr)
                is_lacking = False
            os.write(replies, b"[~]True\n" if message == b"AKG/WAIT" else b"[~]ACK\n")
            if message in (b"", b"FINISH"):
                return
