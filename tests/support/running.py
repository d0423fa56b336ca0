"""Runs MindSpore programs under `kbuild run`."""

import json
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests/framework/programs.py"
HABITS = ROOT / "tests/framework/habits.py"
PLANNED = ROOT / "tests/framework/planned.py"
EAGER, LENGTHS = ROOT / "tests/framework/eager.py", ROOT / "tests/framework/lengths.py"
THROUGH_THE_PASS = {"MS_DEV_GRAPH_KERNEL_FLAGS": "--opt_level=1"}  # any flag for the pass asks for it
WITH_ADAM_FAULT = {"MS_DEV_GRAPH_KERNEL_FLAGS": "--enable_expand_ops=Adam"}  # the pass may then run it twice
TRAIN, EVERYDAY = ROOT / "examples/models/train.py", ROOT / "examples/everyday/train.py"


def run(project, *words):
    """Each line that the program printed, kbuild's counts, and standard error."""
    with project.start("run", *words) as process:
        out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return [json.loads(line) for line in out.splitlines()], counts(err), err


def plainly(folder, *command):
    """Each line that the program prints without kbuild."""
    return [json.loads(line) for line in subprocess.check_output(command, cwd=folder).splitlines()]


def assert_the_same(fused, unfused, closeness=2e-4):
    for ours, theirs in zip(fused, unfused, strict=True):
        for name, found in theirs.items():
            close = [x if isinstance(x, str) else pytest.approx(x, closeness, 1e-5, nan_ok=True) for x in found]
            assert ours[name] == close, name


def counts(printed):
    last = printed.splitlines()[-1]
    return {what: int(count) for count, what in re.findall(r"(\d+) (built|cached|already in place|failed)", last)}


def backends(folder):
    """Who built each kernel that MindSpore asked for."""
    facts = (json.loads(info.with_suffix(".json").read_bytes()) for info in folder.glob("akg_kernel_meta/*.info"))
    return ["native" if "target" in one else "akg" for one in facts]
