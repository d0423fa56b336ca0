"""One `kbuild run`: a warm process that forks to answer each call of the hook, and the variables that lead to it."""

import contextlib
import functools
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from kbuild import machine
from kbuild.framework.hook import kbuild_link as link
from kbuild.framework.tally import Tally
from kbuild.settings import Settings

HOOK_FOLDER = os.path.dirname(os.path.abspath(link.__file__))
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(HOOK_FOLDER)))
_START = "import sys; root = sys.argv.pop(1); root in sys.path or sys.path.insert(0, root); import kbuild.__main__"
# Runs this kbuild clear of the user's PYTHONPATH, and so of their sitecustomize.
OWN_COMMAND = (sys.executable, "-E", "-P", "-c", _START, _ROOT)
_LOADED_LATE = (
    "filelock",
    "kbuild.engine.local.pool",
    "multiprocess.connection",
    "multiprocess.popen_fork",
    "kbuild.framework.inspection",
    "kbuild.framework.server",
    "kbuild.framework.planning",
)

Answer = Callable[[list[str], Tally], object]


class Session:
    def __init__(self, settings: Settings, options: Mapping[str, Any], answer: Answer) -> None:
        """`options` are what `answer` finds in the session's variable. It is called in a process of its own."""
        self.tally = Tally()
        name = f"kbuild-run-{os.urandom(12).hex()}"
        described = {**options, "folder": os.getcwd(), "cores": machine.usable_cores(), "command": OWN_COMMAND}
        self.variables = {link.SOCKET: name, link.SESSION: json.dumps(described)}
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("\0" + name)
            listener.listen(socket.SOMAXCONN)
            lifeline, self._lifeline = os.pipe()
            self._host = os.fork()
            if not self._host:
                os.close(self._lifeline)
                _then_exit(lambda: self._listen(listener, lifeline, settings, answer))
            os.close(lifeline)

    def close(self) -> None:
        """Servers go on for as long as their frameworks do."""
        os.kill(self._host, signal.SIGKILL)
        os.waitpid(self._host, 0)
        os.close(self._lifeline)

    def _listen(self, listener: socket.socket, lifeline: int, settings: Settings, answer: Answer) -> None:
        for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):  # they are for the program
            signal.signal(number, signal.SIG_IGN)
        with open(os.devnull, "r+b") as nothing:
            os.dup2(nothing.fileno(), 0)
            os.dup2(nothing.fileno(), 1)
        with contextlib.suppress(Exception):  # a real kernel will meet the same fault, and report it
            _warm(settings)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while lifeline not in select.select([listener.fileno(), lifeline], [], [])[0]:
            with listener.accept()[0] as connection:
                if link.is_own_user(connection) and not os.fork():
                    listener.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _then_exit(lambda: self._take_call(connection, answer))

    def _take_call(self, connection: socket.socket, answer: Answer) -> None:
        """Takes on the caller's standard error and environment, as if it had started this process."""
        start, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
        words, environment = link.decode(start + connection.makefile("rb").read())
        os.dup2(descriptors[0], 2)
        os.close(descriptors[0])
        os.environ.clear()
        os.environ.update(environment)
        if passed := descriptors[1:]:  # the caller is done once it has handed these over
            connection.sendall(b".")
            connection.close()
        answer([*words, *map(str, passed)], self.tally)
        if not passed:
            connection.sendall(b".")


@functools.cache
def runtime_library() -> bytes:
    from kbuild.runtime.services import library

    return library()


def _warm(settings: Settings) -> None:
    """Does what a first kernel would wait for, while the program is still importing MindSpore."""
    from kbuild.backends.base import Job
    from kbuild.backends.registry import Registry
    from kbuild.description import parse
    from kbuild.framework.sample import sample_description

    native = Registry(settings.backends)["native"]
    native.identity()
    native.prepare()
    native.compile(Job(parse(sample_description("cpu"))))
    runtime_library()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # a process that forks must have no threads
    for module in (*_LOADED_LATE, *["kbuild.verify"] * settings.verify):
        importlib.import_module(module)
    gc.freeze()


def _then_exit(work: Callable[[], None]) -> NoReturn:
    """A forked process must never return into its parent's code."""
    try:
        work()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
