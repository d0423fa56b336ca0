"""`kbuild serve`."""

import contextlib
import os
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from kbuild.cli.display import failure_text
from kbuild.cli.options import add_settings, setting_words, settings_from
from kbuild.engine.report import KernelResult
from kbuild.errors import SettingsError
from kbuild.framework.server import Server
from kbuild.framework.tally import Tally


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("messages", type=int, metavar="FDIN", help="the open descriptor to read messages from")
    parser.add_argument("replies", type=int, metavar="FDOUT", help="the open descriptor to write replies to")
    add_settings(parser)


def run(arguments: Namespace) -> int:
    for descriptor in (arguments.messages, arguments.replies):
        if not os.path.lexists(f"/proc/self/fd/{descriptor}"):
            raise SettingsError(f"descriptor {descriptor} is not open; the framework must pass it to this process")
    parent, words = os.getppid(), setting_words(arguments)
    theirs = f"/proc/{parent}/cwd"
    follow = os.path.exists(theirs) and os.path.samefile(theirs, ".")  # else it was put in a folder on purpose
    server = Server(settings_from(arguments), parent, follow, Tally(), lambda kernel: show_failure(kernel, words))
    server.serve(arguments.messages, arguments.replies)
    return 0


def show_failure(kernel: KernelResult, words: Sequence[str]) -> None:
    text = f"kbuild: {failure_text(kernel)}"
    if os.path.isfile(kernel.source):
        command = ["kbuild", "build", kernel.source, "-o", os.path.dirname(kernel.source), *words]
        text += f"\n  repeat: {shlex.join(command)}"
    with contextlib.suppress(OSError):  # a closed terminal must not cost the other kernels
        print(text, file=sys.stderr, flush=True)
