"""The `kbuild` command. Each command is a module with `configure(parser)` and `run(arguments) -> exit code`."""

import contextlib
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from kbuild.errors import KbuildError, SettingsError

# A command's module has its name, with "_" for "-". Only the one that runs is imported.
COMMANDS = {
    "build": "build descriptions into kernels",
    "gen-op-info": "write an Ascend op package's registrations and entry file",
    "rebuild": "bring a folder of kernels up to date, in place",
    "explain": "show a kernel's graph, stages and candidates, or list a folder's kernels",
    "cache": "look after the local cache: stats, list, verify, gc, export FILE, import FILE",
    "bench": "time each kernel, beside its floor and another backend's",
    "tune": "measure other tilings for some kernels, and keep the fastest for this CPU",
    "check": "validate descriptions, and say which backends take each",
    "run": "run a MindSpore program with kbuild as its build server",
    "replay": "repeat a kernel's call that `run --check` saved, and compare it with the reference",
    "freeze": "make a folder of kernels serve a program where kbuild is not installed",
    "serve": "speak MindSpore's build-server protocol on two descriptors",
    "doctor": "try each backend, and say what those that fail lack",
}


def main() -> NoReturn:
    gc.set_threshold(100_000, 20, 20)  # almost all that a build allocates is freed by its count, or is still in use
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a pipe would take a closed standard stream's number
        os.set_inheritable(spare, True)
    os.close(spare)
    for stream in (sys.stdout, sys.stderr):
        if stream:
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        code = execute(sys.argv[1:])
        print(end="", flush=True)
    except BrokenPipeError:
        code = 128 + signal.SIGPIPE
    except OSError as error:
        code = 1
        with contextlib.suppress(OSError):  # standard error may be what is full
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
            print(f"kbuild: error: {cause}", file=sys.stderr)
    except KeyboardInterrupt as interrupt:
        code = 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
        print("\nkbuild: interrupted", file=sys.stderr)
    os._exit(code)  # every file is closed by now, and tearing the interpreter down takes as long as ten kernels


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)


def execute(words: Sequence[str]) -> int:
    import argparse

    if words and words[0] in COMMANDS:
        command = importlib.import_module(f"kbuild.cli.{words[0].replace('-', '_')}")
        parser = argparse.ArgumentParser(f"kbuild {words[0]}", description=COMMANDS[words[0]], allow_abbrev=False)
        command.configure(parser)
        # A command may set `intermixed`, to take paths on both sides of a flag.
        parse = parser.parse_intermixed_args if parser.get_default("intermixed") else parser.parse_args
        try:
            return int(command.run(parse(words[1:])))
        except KbuildError as error:
            print(f"kbuild: error: {error}", file=sys.stderr)
            return 2 if isinstance(error, SettingsError) else 1
    from kbuild.release import VERSION

    parser = argparse.ArgumentParser("kbuild", description="Builds the kernels of MindSpore's graph-kernel pass.")
    parser.add_argument("--version", action="version", version=f"kbuild {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(words)
    return 2  # not reached: any command was run above, and argparse has exited on anything else
