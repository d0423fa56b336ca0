"""`kbuild tune`."""

import json
import math
import sys
from argparse import ArgumentParser, Namespace

from kbuild import machine
from kbuild.cli.bench import MOST_THREADS, show_time
from kbuild.cli.options import add_dims, add_settings, dims_from, settings_from
from kbuild.cli.tables import printable
from kbuild.commands.tune import Tuned, tune
from kbuild.errors import SettingsError


def configure(parser: ArgumentParser) -> None:
    parser.set_defaults(intermixed=True)
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a description, a model, or a folder to search for *.info"
    )
    parser.add_argument("--seconds", type=float, default=60, help="to spend on all of them (default: 60)")
    parser.add_argument("--threads", type=int, metavar="N", help="for each kernel (default: every core, as in a run)")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    add_dims(parser)
    add_settings(parser, "cpu", "fast_math", "cache_dir", "log_level")


def run(arguments: Namespace) -> int:
    threads = machine.usable_cores() if arguments.threads is None else arguments.threads
    if not 1 <= threads <= MOST_THREADS:
        raise SettingsError(f"--threads must be from 1 to {MOST_THREADS}, not {threads}")
    if not 0 < arguments.seconds < math.inf:
        raise SettingsError(f"--seconds must be more than 0, not {arguments.seconds:g}")
    found = []
    for tuned in tune(
        arguments.paths, settings_from(arguments), arguments.seconds, threads, dims_from(arguments), _progress
    ):
        found.append(tuned)
        if not arguments.json:
            print(printable(f"{tuned.name}: {_summary(tuned)}"), flush=True)
    if arguments.json:
        print(json.dumps({"threads": threads, "kernels": [tuned._asdict() for tuned in found]}))
    return 1 if not found or any(tuned.error for tuned in found) else 0


def _progress(text: str) -> None:
    print(f"kbuild: {printable(text)}", file=sys.stderr, flush=True)


def _summary(tuned: Tuned) -> str:
    if tuned.error:
        return tuned.error.splitlines()[0]
    if tuned.seconds is None:
        return "too short to tune, or no time was left"
    if not tuned.trials:
        return f"{show_time(tuned.seconds)}; it has no other tiling, or a trial needs more --seconds"
    faster = sum(map(bool, tuned.pins.values()))
    trials = f"{tuned.trials} trial{'s' * (tuned.trials != 1)}"
    gain = f"{faster} stages have another tiling, and it is {tuned.speedup:.2f} times as fast"
    return f"{show_time(tuned.seconds)}; after {trials}, {gain if faster else 'no other tiling is faster'}"
