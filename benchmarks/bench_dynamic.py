"""Times kernels whose first dimension is unknown against the static ones, on a seeded sample of descriptions.

Both run at the description's own sizes, in turns. A ratio is the dynamic kernel's time over the static one's.
"""

import argparse
import json
import random
import statistics
import time
from pathlib import Path

from kbuild.backends.base import Job
from kbuild.backends.external import document_for
from kbuild.backends.native import NativeBackend
from kbuild.description import parse
from kbuild.description.usual_sizes import cases_of, unknown_inputs
from kbuild.runtime.loader import Kernel
from kbuild.verify import check, sample_inputs
from kbuild.verify.floors import work_of
from kbuild.verify.timing import time_kernels

NATIVE = NativeBackend("native", {})
SHORT_SECONDS = 1e-6


def with_unknown_first_dimension(static):
    """That of the largest input, in every tensor that starts with it. None if the ops fix it, or cannot take that."""
    document = json.loads(json.dumps(static.document))
    first = max(static.graph.inputs, key=lambda x: x.size).shape[0]
    for owner in (document, *document["op_desc"]):
        for tensor in (tensor for group in (*(owner["input_desc"] or ()), owner["output_desc"]) for tensor in group):
            if "value" not in tensor and tensor["shape"][:1] == [first]:
                tensor["shape"][0] = -1
    dynamic = parse(json.dumps(document).encode())
    return dynamic if first > 1 and dynamic.graph and unknown_inputs(cases_of(dynamic)[0].graph) else None


def built(description):
    started = time.perf_counter()
    return NATIVE.compile(Job(description)).files[".so"], time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder of descriptions")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    paths = sorted(arguments.corpus.rglob("*.info"))
    random.Random(arguments.seed).shuffle(paths)
    rows = []
    for original in (parse(path.read_bytes()) for path in paths):
        if len(rows) == arguments.count:
            break
        if original.dynamic or not original.graph or not original.graph.inputs or work_of(original.graph).bytes >> 27:
            continue
        static = parse(json.dumps(document_for(Job(original, retarget=True))).encode())
        if NATIVE.refusal(Job(static)) or not (dynamic := with_unknown_first_dimension(static)):
            continue
        (fixed, fixed_build), (sized, sized_build) = built(static), built(dynamic)
        with Kernel(sized, static.name, dynamic=True) as kernel:
            verdict = check(kernel, static.graph, sample_inputs(static.graph))
        assert verdict.status != "wrong", (static.name, verdict.reason)
        times = [time_kernels(static, [fixed], threads, [sized]).seconds for threads in (1, 2)]
        rows.append(([theirs / ours for ours, theirs in times] + [sized_build / fixed_build], times[0][0], static))
    longer = [row for row in rows if row[1] >= SHORT_SECONDS]
    for some, kind in ((rows, "all"), (longer, "a microsecond or more")):
        print(f"{kind}: {len(some)} kernels")
        for position, title in enumerate(("one thread", "two threads", "the compile")):
            ratios = [row[0][position] for row in some]
            low, *_, high = statistics.quantiles(ratios, n=10)
            print(f"  {title}: {statistics.geometric_mean(ratios):.3f} ({low:.2f} to {high:.2f} for eight in ten)")
    extra = [(row[0][0] - 1) * row[1] for row in rows if row[1] < SHORT_SECONDS]
    print(f"the shorter ones take a median of {statistics.median(extra) * 1e9:.0f} ns more; the worst of the others:")
    for ratios, seconds, static in sorted(longer, key=lambda row: -max(row[0][:2]))[:12]:
        shape = list(max(static.graph.inputs, key=lambda x: x.size).shape)
        print(f"  {ratios[0]:.2f} {ratios[1]:.2f} {seconds * 1e6:9.2f} us  {shape} {static.name[:70]}")


if __name__ == "__main__":
    main()
