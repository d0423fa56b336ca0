"""Verifies every description in a folder, for this host, as it is usually built and under each pin that fits."""

import argparse
import functools
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from kbuild.compiler.cpu import target
from kbuild.compiler.cpu.schedules import NAMES, TILINGS
from kbuild.compiler.passes.pins import Pins
from kbuild.compiler.pipeline import compile_graph
from kbuild.description import parse
from kbuild.runtime.loader import Kernel
from kbuild.verify import BY_THE_GRAPH, MEMORY_LIMIT, run, sample_inputs
from kbuild.verify.trials import findings_of, memory_needed


def outcomes(path, memory):
    description = parse(path.read_bytes())
    name, graph = description.name, description.graph
    if description.dynamic or graph is None:
        return ["not static"]
    if memory_needed(graph) > memory:
        return ["too large"]
    libraries = {}
    for schedule in ("", *NAMES, *TILINGS * any(op.name == "MatMul" for op in graph.ops)):
        libraries.setdefault(compile_graph(name, graph, target.host(), Pins(schedule))[".so"], schedule or "default")
    inputs = sample_inputs(graph)
    found = []
    for library, schedule in libraries.items():
        with Kernel(library, name) as kernel:
            findings = findings_of(graph, inputs, run(kernel, graph, inputs, threads=3), BY_THE_GRAPH)
        faults = [finding.fault for finding in findings if finding.fault]
        if faults:
            print(f"{path}: {schedule}: {faults[0]}", flush=True)
        found.append("wrong" if faults else f"right with {schedule}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--memory", type=int, default=MEMORY_LIMIT >> 20, help="for verifying one kernel, in MiB")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(2) as pool:
        paths, work = (
            sorted(arguments.corpus.rglob("*.info")),
            functools.partial(outcomes, memory=arguments.memory << 20),
        )
        counts = Counter(outcome for found in pool.map(work, paths, chunksize=8) for outcome in found)
    for outcome, count in counts.most_common():
        print(f"{count:6} {outcome}")
    sys.exit("wrong" in counts)


if __name__ == "__main__":
    main()
