"""What `kbuild run --check` prints when the program has ended."""

import glob
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from kbuild.cli import drawing
from kbuild.cli.tables import printable
from kbuild.commands import calls
from kbuild.commands.checking import Checked, Culprit, check_recording
from kbuild.engine import origin
from kbuild.framework.hook.kbuild_steps import Verdict, read_verdicts
from kbuild.framework.recording import Recording
from kbuild.settings import Settings

_MOST_OPS_SHOWN, _MOST_LINES_SHOWN = 12, 3
_NOTHING = "no kernel was checked, since no call of one was recorded"


def report_check(recording: Recording, settings: Settings, setting_words: Sequence[str]) -> bool:
    """Gives whether all is well."""
    asker = origin.read(recording.kernels)
    checked = check_recording(recording, asker.applied_to(settings) if asker else settings)
    if checked.culprit:
        _show_culprit(checked.culprit, asker, setting_words)
    else:
        _say(_kernels_passed(checked))
    verdicts = read_verdicts(recording.folder)
    faults = [next((x for x in verdicts if x.kind == kind), None) for kind in ("differs", "NaN")]
    for fault in filter(None, faults):
        _say(f"step {fault.step} of {fault.graph} {fault.text}")
        if fault.kind == "NaN" and not checked.culprit:
            print("  no kernel that was watched made it, so look at the ops that were not fused", file=sys.stderr)
    if not faults[0]:
        _show_steps_passed(verdicts)
    return not (checked.culprit or any(faults))


def _say(text: str) -> None:
    print(f"kbuild: check: {printable(text)}", file=sys.stderr)


def _kernels_passed(checked: Checked) -> str:
    found = f"{checked.calls} calls of {checked.kernels} kernels are right" if checked.calls else _NOTHING
    return found + f"; {checked.unchecked} kernels were not called or could not be checked" * bool(checked.unchecked)


def _show_steps_passed(verdicts: list[Verdict]) -> None:
    if steps := sum(verdict.kind == "agrees" for verdict in verdicts):
        _say(f"{steps} steps end where the unfused ones do")
    for (graph, cause), count in Counter((x.graph, x.text) for x in verdicts if x.kind == "not judged").items():
        _say(f"{count} steps of {graph} were not compared with unfused ones, as {cause}")


def _show_culprit(culprit: Culprit, asker: origin.Origin | None, setting_words: Sequence[str]) -> None:
    call, number, fault, shrunk, source = culprit
    name, ops = call.description.name, len(shrunk.description.document["op_desc"])
    lines = [f"kbuild: check: call {number} of {name} {fault.text}"]
    lines += [printable(f"{x.file}:{x.number}: {x.text}") for x in source[:_MOST_LINES_SHOWN]]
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
