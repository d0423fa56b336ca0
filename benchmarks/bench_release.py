"""Compares this checkout with another of kbuild's, on a seeded sample of descriptions: cold builds, and the kernels.

The two take turns. A ratio is this checkout's time over the other's, as the median of five builds or three timings.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kbuild.backends.base import Job
from kbuild.backends.external import document_for
from kbuild.description import parse
from kbuild.verify.floors import work_of
from kbuild.verify.timing import time_kernels

HERE = Path(__file__).resolve().parents[1]


def cold_build(checkout, sample, output):
    started, command = time.perf_counter(), [sys.executable, "-m", "kbuild", "build", sample, "-o", output]
    subprocess.run([*command, "--cache-dir", f"{output}-cache"], cwd=checkout, check=True, capture_output=True)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder of descriptions")
    parser.add_argument("other", type=Path, help="a checkout of kbuild")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    paths = sorted(arguments.corpus.rglob("*.info"))
    random.Random(0).shuffle(paths)
    sample = {}
    for original in (parse(path.read_bytes()) for path in paths):
        if len(sample) == arguments.count:
            break
        if original.graph and not original.dynamic and work_of(original.graph).bytes < 1 << 27:
            sample[original.name] = json.dumps(document_for(Job(original, retarget=True))).encode()
    with tempfile.TemporaryDirectory() as scratch:
        os.mkdir(f"{scratch}/sample")
        for name, text in sample.items():
            Path(scratch, "sample", f"{name}.info").write_bytes(text)
        sides = list(enumerate((HERE, arguments.other)))
        runs = [[cold_build(x, f"{scratch}/sample", f"{scratch}/{side}-{n}") for side, x in sides] for n in range(5)]
        builds = sorted(ours / theirs for ours, theirs in runs)
        print(f"a cold build of {len(sample)}: {builds[2]:.2f} ({builds[0]:.2f} to {builds[-1]:.2f})", flush=True)
        ratios = {}
        for name, text in sample.items():
            libraries = [Path(scratch, f"{side}-0", f"{name}.so").read_bytes() for side, _ in sides]
            turns = [time_kernels(parse(text), libraries, arguments.threads).seconds for _ in range(3)]
            ratios[name] = statistics.median((ours / theirs, ours) for ours, theirs in turns)
    slow = {name: pair for name, pair in ratios.items() if pair[0] > 1.25}
    mean = statistics.geometric_mean(ratio for ratio, _ in ratios.values())
    print(f"the kernels: {mean:.3f} as a geometric mean; {len(slow)} are over 1.25")
    for name, (ratio, seconds) in sorted(ratios.items(), key=lambda item: item[1], reverse=True)[: max(12, len(slow))]:
        print(f"  {ratio:.2f}  {seconds * 1e6:9.2f} us  {name}")


if __name__ == "__main__":
    main()
