"""Times a cold build of CUDA descriptions by `native`, and by one batch of MindSpore's server with AKG and `nvcc`.

Each has two jobs. The server is already running and has already loaded AKG. kbuild starts from nothing, with an empty
cache. Both get the same descriptions: a seeded sample of those that `native` builds. What AKG fails costs it less time.
"""

import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from corpus_sample import KBUILD, sample_arguments
from mindspore_server import Server

import kbuild.backends.vendor
from kbuild.backends.base import Job
from kbuild.backends.native import NativeBackend
from kbuild.description import parse

JOBS, CAPABILITY = 2, "8.0"


def sample(arguments):
    paths, native, found = sorted(arguments.corpus.rglob("*.info")), NativeBackend("native", {}), {}
    random.Random(arguments.seed).shuffle(paths)
    for document in (json.loads(path.read_bytes()) for path in paths):
        document.pop("compute_capability", None)
        document["target_info"] = {"compute_capability": CAPABILITY}
        if not native.refusal(Job(parse(json.dumps(document).encode()))):
            found[document["op"]] = document
        if len(found) == arguments.count:
            break
    return list(found.values())


def cold_build(folder, run):
    command = [
        *KBUILD,
        "build",
        "sample",
        "--backend=native",
        f"-j{JOBS}",
        "-o",
        f"out{run}",
        f"--cache-dir=cache{run}",
    ]
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


def main():
    arguments = sample_arguments(__doc__).parse_args()
    documents = sample(arguments)
    # What AKG needs to find its library, and to get past a recent `nvcc`.
    (plugins,) = Path(arguments.mindspore).parents[1].glob("lib/python*/site-packages/mindspore/lib/plugin/gpu11.6")
    prelude = Path(kbuild.backends.vendor.__file__).with_name("nvcc_prelude.h")
    os.environ |= dict.fromkeys(("LD_LIBRARY_PATH", "TVM_LIBRARY_PATH"), str(plugins))
    os.environ["NVCC_PREPEND_FLAGS"] = f"-include {prelude}"
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(f"{folder}/sample")
        for document in documents:
            Path(folder, "sample", f"{document['op']}.info").write_text(json.dumps(document))
        with Server(arguments.mindspore, folder, JOBS, seconds=3600) as server:
            server.build([documents[0] | {"op": "Fused_warm_up"}])
            theirs = server.build(documents, may_fail=True)
        built = len(list(Path(folder).glob("akg_kernel_meta/*.ptx"))) - 1
        runs = [cold_build(folder, run) for run in range(7)]
    ours = statistics.median(runs)
    print(f"MindSpore's server  {theirs:6.2f} s; it built {built} of {len(documents)}")
    print(f"kbuild              {ours:6.2f} s (the median of {len(runs)}; {min(runs):.2f} to {max(runs):.2f})")
    print(f"ratio               {theirs / ours:6.1f}")


if __name__ == "__main__":
    main()
