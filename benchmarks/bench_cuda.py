"""On a GPU: verifies `native`'s and AKG's kernels there, and times them beside a device copy of as many bytes.

It needs KBUILD_AKG_PYTHON and `nvcc`. Only descriptions that move over 1 MB are timed. This script has not been run
on a device yet.
"""

import argparse
import contextlib
import functools
import json
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import kbuild
from kbuild.description import parse
from kbuild.runtime.cuda_driver import DriverError, Gpu
from kbuild.verify import sample_inputs
from kbuild.verify.cuda_calls import launch_of
from kbuild.verify.floors import work_of

BACKENDS = ("native", "akg")
TURNS, LAUNCHES = 7, 20


def seconds_of(gpu, description, folder):
    """Of each backend's kernel and of the copy, which take turns."""
    graph, half = description.graph, work_of(description.graph).bytes // 2
    tensors = [*map(np.ascontiguousarray, sample_inputs(graph, stray=False))]
    tensors += [np.zeros(output.declared.nbytes, np.uint8) for output in graph.outputs]
    with contextlib.ExitStack() as held:
        addresses, works = held.enter_context(gpu.copies(tensors)), []
        for stem in (f"{folder}/{backend}/{description.name}" for backend in BACKENDS):
            facts = json.loads(Path(f"{stem}.json").read_bytes())
            rooms = [np.zeros(size, np.uint8) for size in facts.get("workspace", {}).get("size", ())]
            function = held.enter_context(gpu.function(Path(f"{stem}.ptx").read_bytes(), facts["kernelName"]))
            launch = launch_of(facts, [*addresses, *held.enter_context(gpu.copies(rooms))], ())
            works.append(functools.partial(gpu.launch, function, *launch))
        halves = held.enter_context(gpu.copies([np.zeros(half, np.uint8) for _ in range(2)]))
        works.append(functools.partial(gpu.copy, *halves, half))
        return list(map(min, zip(*([gpu.seconds(work, LAUNCHES) for work in works] for _ in range(TURNS)))))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="of CUDA descriptions")
    arguments = parser.parse_args()
    try:
        gpu = Gpu()
    except DriverError as error:
        sys.exit(f"this needs a GPU: {error}")
    texts = {}
    for document in (json.loads(path.read_bytes()) for path in sorted(arguments.folder.rglob("*.info"))):
        texts[document["op"]] = json.dumps(document | {"target_info": {"compute_capability": gpu.capability}}).encode()
    with tempfile.TemporaryDirectory() as folder:
        sound = set(texts)
        for backend in BACKENDS:
            report = kbuild.build(list(texts.values()), f"{folder}/{backend}", backend=backend, verify=True)
            print(backend, dict(Counter(f"{x.verdict or x.status} {x.verdict_reason[:40]}" for x in report.kernels)))
            sound &= {kernel.name for kernel in report.kernels if kernel.verdict == "verified"}
        described = (parse(texts[name]) for name in sorted(sound))
        times = [seconds_of(gpu, x, folder) for x in described if not x.dynamic and work_of(x.graph).bytes > 10**6]
    for label, ratios in (
        ("AKG's time over ours", [x[1] / x[0] for x in times]),
        ("ours over a copy's", [x[0] / x[2] for x in times]),
    ):
        low, *_, high = statistics.quantiles(ratios, n=10)
        print(
            f"{label}, {len(ratios)} kernels: {statistics.geometric_mean(ratios):.2f} (deciles {low:.2f} to {high:.2f})"
        )


if __name__ == "__main__":
    main()
