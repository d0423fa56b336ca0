"""MindSpore's own build server, driven over its wire protocol, as a peer for benchmarks."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

_FIND = "import importlib.util; print(importlib.util.find_spec('mindspore').submodule_search_locations[0])"


class Server:
    """Is started, and has answered, before any batch is timed. Kernels go to `akg_kernel_meta` in `folder`."""

    def __init__(self, python, folder, processes, seconds=300):
        package = Path(subprocess.check_output([python, "-c", _FIND], text=True).strip())
        self._folder, self._processes = Path(folder), processes
        (self._folder / "akg_kernel_meta").mkdir()
        (theirs_in, ours_out), (ours_in, theirs_out) = os.pipe(), os.pipe()
        script = package / "_extends/remote/kernel_build_server_akg.py"
        with open(self._folder / "server.log", "w") as log:
            command = [python, script, str(theirs_in), str(theirs_out)]
            self._process = subprocess.Popen(
                command, cwd=folder, pass_fds=(theirs_in, theirs_out), stdout=log, stderr=log
            )
        os.close(theirs_in)
        os.close(theirs_out)
        self._requests, self._replies = os.fdopen(ours_out, "w"), os.fdopen(ours_in)
        self._say("AKG/START", str(processes), str(seconds), "default", "AKG/ATTR", '{"compile_cache":"./"}')

    def build(self, documents, may_fail=False):
        """The seconds that one batch takes. Exits if a kernel is not built, unless it `may_fail`."""
        started = time.perf_counter()
        self._say("AKG/DATA", *map(json.dumps, documents), "AKG/WAIT")
        seconds = time.perf_counter() - started
        missing = [d["op"] for d in documents if not (self._folder / f"akg_kernel_meta/{d['op']}.json").exists()]
        if missing and not may_fail:
            sys.exit(f"MindSpore's server did not build {missing[0]}")
        return seconds

    def _say(self, *messages):
        for message in messages:
            print(message, file=self._requests, flush=True)
            if self._replies.readline().strip() not in ("[~]ACK", "[~]True"):
                sys.exit(f"MindSpore's server failed:\n{(self._folder / 'server.log').read_text()[-2000:]}")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._requests.close()
        self._process.wait()
        self._replies.close()
