"""Times a cold build of CUDA descriptions by `native`, and by one batch of MindSpore's server with AKG and `nvcc`.

Each has two jobs. The server is already running and has already loaded AKG. kbuild starts from nothing, with an empty
cache. Both get the same descriptions: a seeded sample of those that `native` builds. What AKG fails costs it less time.
"""

import json
import os
import random
import tempfile
from pathlib import Path

from bench_build import JOBS, report
from corpus_sample import sample_arguments
from mindspore_server import Server

import kbuild.backends.vendor
from kbuild.backends.base import Job
from kbuild.backends.native import NativeBackend
from kbuild.description import parse

CAPABILITY = "8.0"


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
        report(theirs, Path(folder), "--backend=native", remark=f"; it built {built} of {len(documents)}")


if __name__ == "__main__":
    main()
