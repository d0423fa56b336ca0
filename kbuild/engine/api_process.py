"""The process that `kbuild.build` runs the engine in, clear of the caller's threads, signals and `__main__`."""

import contextlib
import os
import pickle
import signal
import sys
from typing import Any

from kbuild.child_process import signal_on_hangup
from kbuild.engine import origin
from kbuild.engine.engine import Engine
from kbuild.engine.report import Report
from kbuild.errors import KbuildError
from kbuild.settings import load_settings


def main() -> None:
    """Reads one call from standard input, and writes each kernel's result, then the report or an error."""
    request, options, config, wants_kernels = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open(os.dup(1), "wb") as replies:
        os.dup2(2, 1)

        def reply(message: Any, *_: int) -> None:
            pickle.dump(message, replies)
            replies.flush()

        # The caller hangs up as soon as it has the last reply, and at any moment if it is interrupted.
        with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
            signal_on_hangup(0, os.getpid(), signal.SIGTERM)
            last: Report | KbuildError
            try:
                settings = origin.recall(request.output, load_settings(options, config, spell=repr))
                with Engine(settings) as engine:
                    last = engine.build(request, reply if wants_kernels else None)
                last = last._replace(warnings=[*settings.warnings, *last.warnings])
            except KbuildError as error:
                last = error
            except Exception as error:
                import traceback

                last = KbuildError(f"the build could not run: {error!r}")
                last.add_note(traceback.format_exc())
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            reply(last)
        os._exit(0)
