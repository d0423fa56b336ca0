"""`kbuild replay`, and what `kbuild run --check` prints."""

import glob
import shlex
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from kbuild.cli import drawing
from kbuild.cli.options import add_settings, settings_from
from kbuild.cli.tables import printable
from kbuild.commands import calls
from kbuild.commands.checking import check_recording
from kbuild.engine.engine import Engine
from kbuild.framework import origin
from kbuild.framework.recording import Recording
from kbuild.settings import Settings

_MOST_OPS_SHOWN = 12
_NOTHING = "nothing was checked, since no call of a kernel was recorded"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a call that `kbuild run --check` saved")
    add_settings(parser)


def run(arguments: Namespace) -> int:
    settings, call = origin.recall(arguments.folder, settings_from(arguments)), calls.load(Path(arguments.folder))
    with Engine(settings._replace(verify=False)) as engine:
        fault = calls.fault_of(call, calls.built(call.description, engine))
    print(call.description.name, fault.text if fault else "agrees with the reference")
    if fault and call.description.layer:
        print(f"  layer: {printable(call.description.layer)}")
    return 1 if fault else 0


def report_check(recording: Recording, settings: Settings, setting_words: Sequence[str]) -> bool:
    """Gives whether all is well."""
    asker = origin.read(recording.kernels)
    checked = check_recording(recording, asker.applied_to(settings) if asker else settings)
    if not checked.culprit:
        found = f"{checked.calls} calls of {checked.kernels} kernels are right" if checked.calls else _NOTHING
        rest = f"; {checked.unchecked} kernels were not called or could not be checked" * bool(checked.unchecked)
        print(f"kbuild: check: {found}{rest}", file=sys.stderr)
        return True
    call, number, fault, shrunk = checked.culprit
    name, ops = call.description.name, len(shrunk.description.document["op_desc"])
    lines = [f"kbuild: check: call {number} of {name} {fault.text}"]
    lines += [f"layer: {printable(layer)}" for layer in [shrunk.description.layer or call.description.layer] if layer]
    lines += [f"{ops} of its {len(call.description.document['op_desc'])} ops show it:"]
    lines += [f"  {line}" for line in drawing.as_lines(shrunk.description)] if ops <= _MOST_OPS_SHOWN else []
    print("\n  ".join(lines), file=sys.stderr)
    folder = Path(tempfile.mkdtemp(prefix="kbuild-check-", dir=".")).name
    for label, one in (("whole", call), ("shrunk", shrunk)):
        calls.save(one, Path(folder, label))
        if asker:
            asker.remember(f"{folder}/{label}")
        print(f"  repeat: {shlex.join(['kbuild', 'replay', f'{folder}/{label}', *setting_words])}", file=sys.stderr)
    if fault.kind == "differs":
        print(f"  to leave it to MindSpore: {shlex.join(['--unfused', glob.escape(name)])}", file=sys.stderr)
    return False
