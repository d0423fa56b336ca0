"""Runs the commands that the manual's pages show."""

import fnmatch
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.running import ROOT

_NO_POWERS = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.getuid() == 0)  # so that read-only holds


def blocks(page, language, heading=""):
    """The code blocks of a page, or of the section under this heading."""
    text = (ROOT / "docs" / page).read_text()
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


def machine(folder, python, has_kbuild=True):
    """The environment of a user with a home of their own, whose `python` has MindSpore."""
    folder.mkdir(parents=True)
    (folder.parent / "bin").mkdir()
    if has_kbuild:
        (folder.parent / "bin/kbuild").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m kbuild "$@"\n')
        (folder.parent / "bin/kbuild").chmod(0o755)
    path = os.pathsep.join(map(str, (folder.parent / "bin", Path(python).parent, "/usr/bin", "/bin")))
    return {"HOME": str(folder.parent), "PATH": path, "OPENBLAS_NUM_THREADS": "1"}


def follow(transcripts, folder, environment):
    """Each line that a transcript shows must be printed, but for seconds and spacing. Gives all that was printed."""
    printed = []
    for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(transcripts), re.MULTILINE):
        done = subprocess.run(
            [*_NO_POWERS, "sh", "-c", command], cwd=folder, env=environment, capture_output=True, text=True
        )
        lines = [" ".join(line.split()) for line in (done.stdout + done.stderr).splitlines()]
        assert done.returncode == 0, (command, lines)
        for line in (" ".join(line.split()) for line in shown.splitlines() if line != "..."):
            assert fnmatch.filter(lines, re.sub(r"in [\d.]+ s", "in * s", line)), (command, line, lines)
        printed += lines
    return printed


def set_writable(folder, is_writable):
    subprocess.run(["chmod", "-R", "u+w" if is_writable else "a-w", folder], check=True)
