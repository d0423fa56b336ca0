"""Times a cold build by the whole `kbuild build` command, and by one batch of MindSpore's server. Each has two jobs.

The server is already running and has already loaded AKG. kbuild starts from nothing, with an empty cache.
"""

import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from corpus_sample import KBUILD, sample_arguments, write_sample
from mindspore_server import Server

JOBS = 2


def cold_build(sample, folder, flags):
    started = time.perf_counter()
    command = [*KBUILD, "build", sample, f"-j{JOBS}", "-o", folder / "kernel_meta", "--cache-dir", folder / "cache"]
    subprocess.run([*command, *flags], check=True, capture_output=True)
    return time.perf_counter() - started


def report(theirs, scratch, *flags, remark=""):
    """Times kbuild on `scratch/sample`, and prints that beside the server's seconds."""
    runs = [cold_build(scratch / "sample", scratch / str(run), flags) for run in range(7)]
    ours = statistics.median(runs)
    print(f"MindSpore's server  {theirs:6.2f} s{remark}")
    print(f"kbuild              {ours:6.2f} s (the median of {len(runs)}; {min(runs):.2f} to {max(runs):.2f})")
    print(f"ratio               {theirs / ours:6.1f}")


def main():
    arguments = sample_arguments(__doc__).parse_args()
    os.environ["KBUILD_AKG_PYTHON"] = arguments.mindspore
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        documents = [json.loads(path.read_bytes()) for path in write_sample(arguments, scratch / "sample")]
        del os.environ["KBUILD_AKG_PYTHON"]
        with Server(arguments.mindspore, scratch, JOBS) as server:
            server.build([documents[0] | {"op": "Fused_warm_up"}])
            theirs = server.build(documents)
        report(theirs, scratch)


if __name__ == "__main__":
    main()
