"""The process that `kbuild.build` runs the engine in, clear of the caller's threads, signals and `__main__`."""

import os
import pickle
import signal
import sys
from typing import Any

from kbuild.engine.engine import Engine
from kbuild.engine.lifeline import signal_on_hangup
from kbuild.errors import KbuildError
from kbuild.settings import load_settings


def main() -> None:
    """Reads one call from standard input, and writes each kernel's result, then the report or an error."""
    request, flags, config, wants_kernels = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open(os.dup(1), "wb") as replies:
        os.dup2(2, 1)

        def reply(message: Any, *_: int) -> None:
            pickle.dump(message, replies)
            replies.flush()

        try:
            signal_on_hangup(0, os.getpid(), signal.SIGTERM)
            with Engine(load_settings(flags, config)) as engine:
                report = engine.build(request, reply if wants_kernels else None)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            reply(report)
        except KbuildError as error:
            reply(error)
        except (KeyboardInterrupt, BrokenPipeError):
            pass
        os._exit(0)
