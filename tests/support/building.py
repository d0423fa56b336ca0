"""Runs `kbuild` as a user does, with a stand-in compiler whose behaviour each description dictates."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.describe import Sketch

KBUILD = [sys.executable, "-m", "kbuild"]
PLUG_INS = Path(__file__).with_name("plug_ins")


def description(name, constant=1.0, process="cpu", **top_level):
    sketch = Sketch(name, process, **top_level)
    return sketch.text(sketch.op("Add", sketch.input([8]), sketch.constant(constant)))


class Project:
    """A working folder with descriptions in `src`, kernels in `out`, and its own cache and temporary folder."""

    def __init__(self, root):
        self.root = root
        self.src, self.out, self.cache, self.tmp = (root / name for name in ("src", "out", "cache", "tmp"))
        self.src.mkdir()
        self.tmp.mkdir()
        self.env = os.environ | {
            "KBUILD_CACHE_DIR": str(self.cache),
            "TMPDIR": str(self.tmp),
            "PYTHONPATH": str(PLUG_INS),
            "PUPPET_CALLS": str(root / "calls"),
        }

    def describe(self, name, constant=1.0, process="cpu", folder=None, **acts):
        """`acts` says, for each puppet backend by name, what it is to do with this description."""
        path = (folder or self.src) / f"{name}.info"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(description(name, constant, process, **({"acts": acts} if acts else {})))
        return path

    def configure(self, text):
        (self.root / "kbuild.toml").write_text(text)

    def start(self, *words, launcher=(), **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*launcher, *KBUILD, *map(str, words)]
        return subprocess.Popen(command, **{"cwd": self.root, "env": self.env, **pipes, **options})

    def run(self, *words, **options):
        with self.start(*words, **options) as process:
            out, err = process.communicate(timeout=120)
        assert not any(line.startswith("Traceback") for line in err.splitlines()), err
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def kernels(self, *words, **options):
        """The kernels of the JSON report, by name."""
        done = self.run(*words, "--json", **options)
        assert done.stdout, done.stderr
        kernels = {kernel["name"]: kernel for kernel in json.loads(done.stdout)["kernels"]}
        assert done.returncode == any(kernel["status"] == "failed" for kernel in kernels.values()), done.stderr
        return kernels

    def build(self, *flags, backends="one", **options):
        return self.kernels("build", "src", "-o", "out", f"--backend={backends}", *flags, **options)

    def calls(self):
        """The `backend kernel` of each puppet's compile since the last call, in the order that they started."""
        path = self.root / "calls"
        lines = path.read_text().splitlines() if path.exists() else []
        if lines:  # else a puppet may have opened it, and be about to write
            path.unlink()
        return lines

    def published(self, folder=None):
        files = (folder or self.out).iterdir()
        return {path.name: path.read_bytes() for path in files if path.is_file() and path.suffix != ".info"}

    def forget_output(self):
        shutil.rmtree(self.out)

    def processes(self):
        """All that a run in this project started and that still live, however they were reparented."""
        found = []
        for process in psutil.process_iter():
            try:
                if process.environ().get("PUPPET_CALLS") == self.env["PUPPET_CALLS"]:
                    found.append(process)
            except (psutil.Error, OSError):
                continue
        return found


def statuses(kernels):
    return {name: kernel["status"] for name, kernel in kernels.items()}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.005)
    return value


def assert_whole(folder):
    """Every `.json` has its binary, as MindSpore checks it."""
    for path in folder.glob("*.json"):
        digest = hashlib.sha256(path.with_suffix(".so").read_bytes()).hexdigest()
        assert json.loads(path.read_bytes())["sha256"] == digest, path
