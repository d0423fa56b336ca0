"""Finds the first call that `kbuild run --check` recorded in which a kernel is wrong or makes a NaN."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kbuild.commands.calls import Call, Fault, as_inputs, built, fault_of
from kbuild.commands.shrinking import shrink
from kbuild.commands.source_lines import SourceLine, source_lines
from kbuild.description import parse
from kbuild.engine.engine import Engine
from kbuild.errors import KbuildError
from kbuild.framework.recording import Recording
from kbuild.runtime.recorder import HEADER
from kbuild.settings import Settings


class Culprit(NamedTuple):
    call: Call
    number: int  # of the call, among its kernel's
    fault: Fault
    shrunk: Call
    lines: list[SourceLine]  # of the model, for the ops that are left in `shrunk`


class Checked(NamedTuple):
    calls: int
    kernels: int
    unchecked: int  # kernels that the program was given, and of which no call was saved whole
    culprit: Culprit | None


def check_recording(recording: Recording, settings: Settings) -> Checked:
    names = [path.stem for path in Path(recording.kernels).glob("*.info")]
    paths = (Path(path) for name in names for path in (*recording.call_paths(name), recording.nan_path(name)))
    saved = sorted((_header_of(path), path) for path in paths if path.is_file() and path.stat().st_size >= HEADER.size)
    checked: list[str] = []
    culprit = None
    for (*_, number), path in saved:
        stem = f"{recording.kernels}/{path.parent.name}"
        if not (call := _read_call(path, stem)):
            continue
        checked.append(stem)
        if fault := fault_of(call, {suffix: Path(stem + suffix).read_bytes() for suffix in (".json", ".so")}):
            shrunk = _shrunk(call, fault, settings)
            lines = source_lines(Path(recording.folder), call.description, shrunk.description.document["op_desc"])
            culprit = Culprit(call, number, fault, shrunk, lines)
            break
    return Checked(len(checked), len(set(checked)), len(names) - len(set(checked)), culprit)


def _header_of(path: Path) -> tuple[int, ...]:
    with open(path, "rb") as file:
        return HEADER.unpack(file.read(HEADER.size))


def _read_call(path: Path, stem: str) -> Call | None:
    description, data = parse(Path(f"{stem}.info").read_bytes()), np.fromfile(path, np.uint8)
    assert description.graph
    ends = list(itertools.accumulate((x.nbytes for x in description.graph.inputs), initial=HEADER.size))
    if data.size != ends[-1]:  # the program died, or the disk was full
        return None
    return Call(description, as_inputs(description, [data[a:b].copy() for a, b in itertools.pairwise(ends)]))


def _shrunk(call: Call, fault: Fault, settings: Settings) -> Call:
    def shows_fault(part: Call) -> bool:
        try:
            found = fault_of(part, built(part.description, engine))
        except KbuildError:
            return False
        return found is not None and found.kind == fault.kind

    with Engine(settings._replace(no_cache=True, remote_cache=None, cluster=None, verify=False)) as engine:
        return shrink(call, shows_fault)
