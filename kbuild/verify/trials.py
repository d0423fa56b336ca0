"""Decides whether a built kernel is right."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from kbuild.description import Description, Graph
from kbuild.reference.arrays import Array, carrier_type
from kbuild.reference.evaluation import Results, last_uses
from kbuild.runtime.loader import ContractError, Kernel, host_lacks
from kbuild.verify.checked_call import run
from kbuild.verify.compare import Finding, compare, expect, named
from kbuild.verify.deep import judge
from kbuild.verify.inputs import sample_inputs
from kbuild.verify.intervals.bounds import BY_THE_GRAPH, FAST, REARRANGED, Tolerance
from kbuild.verify.intervals.structured import term_count
from kbuild.verify.shapes import sample_graphs

MEMORY_LIMIT = 8 << 30
_SMALL_BYTES = 32 << 20  # below this, a second trial costs next to nothing
_LONG_SUM = 4096  # with more terms, one of them may be lost in the tolerance
_MOST_PRODUCTS_FOR_INTERVALS = 8  # each product widens them by about the root of its depth
_COMPARED_SHARE = 0.99  # of each result's elements, in one trial
_FURTHER_SEEDS = (3, 4, 5, 6)  # while rounding decides too much, as when it tips a ReLU in a backward pass


class Verdict(NamedTuple):
    status: Literal["verified", "wrong", "not verified"]
    reason: str = ""


def verify(description: Description, files: Mapping[str, bytes], memory_limit: int = MEMORY_LIMIT) -> Verdict:
    """`files` are a kernel's, by suffix. A kernel that overruns a buffer kills the process: call this in a worker."""
    metadata = json.loads(files[".json"])
    target = metadata["target"] if isinstance(metadata.get("target"), dict) else {}
    # A description for a device may have been built for the CPU instead.
    retargeted = target or f"{description.name}_kernel\0".encode() in files.get(".so", b"")
    if ".so" not in files or not (description.process == "cpu" or retargeted):
        return Verdict("not verified", "it is not a CPU kernel")
    if obstacle := host_lacks(files[".so"], target):
        return Verdict("not verified", obstacle)
    if description.graph is None:
        return Verdict("not verified", f"there is no reference for it: {description.unsupported}")
    graphs = sample_graphs(description) if description.dynamic else [description.graph]
    if not graphs:
        return Verdict("not verified", "no sizes were found that its unknown dimensions allow")
    if not target:
        graphs = [without_echoes(graph) for graph in graphs]
    if (needed := max(map(memory_needed, graphs))) > memory_limit:
        return Verdict("not verified", f"it is too large: it needs {needed >> 20:,} MiB of {memory_limit >> 20:,}")
    try:
        with Kernel(files[".so"], description.name, description.dynamic) as kernel:
            verdicts = [_try(kernel, graph, tolerance_of(metadata)) for graph in graphs]
            return min(verdicts, key=lambda verdict: ("wrong", "verified", "not verified").index(verdict.status))
    except ContractError as error:
        return Verdict("wrong", f"the kernel {error}")
    except (OSError, MemoryError) as error:
        return Verdict("not verified", f"it cannot run here: {error}")


def tolerance_of(metadata: Mapping[str, Any]) -> Tolerance:
    """By a kernel's `.json`. Only `native` states a target, and it was exact before it stated its numerics."""
    numerics = metadata.get("numerics", "exact" if metadata.get("target") else None)
    return BY_THE_GRAPH if numerics == "exact" else FAST if numerics == "fast" else REARRANGED


def check(
    kernel: Kernel, graph: Graph, inputs: Sequence[Array], threads: int = 3, tolerance: Tolerance = BY_THE_GRAPH
) -> Verdict:
    """One trial, on these inputs. Raises `ContractError`."""
    return _verdict([_trial(kernel, graph, inputs, tolerance, threads, misalign=True)])


def without_echoes(graph: Graph) -> Graph:
    """AKG never fills an `Assign`'s result."""
    outputs = (output._replace(source=None) if n in graph.echoes else output for n, output in enumerate(graph.outputs))
    return graph._replace(outputs=tuple(outputs))


def _argument_bytes(graph: Graph) -> int:
    return sum(x.nbytes for x in graph.inputs) + sum(output.declared.nbytes for output in graph.outputs)


def memory_needed(graph: Graph) -> int:
    """An estimate: two copies of the arguments, both bounds of every live tensor, and one op's scratch."""
    last, live, total, peak = last_uses(graph), {}, 0, 0
    for position, op in enumerate(graph.ops):
        for x in (*op.inputs, op.output):
            if x.id not in live:
                live[x.id] = 2 * x.size * carrier_type(x.dtype).itemsize
                total += live[x.id]
        peak = max(peak, total + 16 * max(x.size for x in (*op.inputs, op.output)))
        total -= sum(live.pop(x.id, 0) for x in (*op.inputs, op.output) if last.get(x.id, position) == position)
    return 2 * _argument_bytes(graph) + peak


def _try(kernel: Kernel, graph: Graph, tolerance: Tolerance) -> Verdict:
    def trial(seed: int, threads: int, misalign: bool, sparse: bool = False) -> list[Finding]:
        inputs = sample_inputs(graph, seed, stray=tolerance != REARRANGED, sparse=sparse)
        return _trial(kernel, graph, inputs, tolerance, threads, misalign)

    trials = [trial(seed=0, threads=3, misalign=True)]
    if memory_needed(graph) < _SMALL_BYTES:
        trials.append(trial(seed=1, threads=1, misalign=False))
    if any(term_count(op) > _LONG_SUM and op.output.dtype.kind == "f" for op in graph.ops) and not _is_deep(graph):
        # Only to find faults: zeros agree too easily.
        trials.append([x._replace(is_finite=False) for x in trial(seed=2, threads=2, misalign=False, sparse=True)])
    for seed in _FURTHER_SEEDS:
        if _verdict(trials).status != "not verified":
            break
        trials.append(trial(seed, threads=2, misalign=False))
    return _verdict(trials)


def _is_deep(graph: Graph) -> bool:
    return sum(op.name == "MatMul" for op in graph.ops) > _MOST_PRODUCTS_FOR_INTERVALS


def _trial(
    kernel: Kernel, graph: Graph, inputs: Sequence[Array], tolerance: Tolerance, threads: int, misalign: bool
) -> list[Finding]:
    return findings_of(graph, inputs, run(kernel, graph, inputs, threads, misalign), tolerance)


def findings_of(graph: Graph, inputs: Sequence[Array], actual: Results[Array], tolerance: Tolerance) -> list[Finding]:
    """Compares the results of one call, whoever made it."""
    if _is_deep(graph):
        findings = [Finding(name, x.size, np.ones(x.shape, bool)) for name, x, _ in named(graph, actual)]
    else:
        findings = compare(graph, expect(graph, inputs, tolerance), actual, tolerance)
    if any(finding.fault for finding in findings) or all(finding.loose is None for finding in findings):
        return findings
    return judge(graph, inputs, actual, findings, tolerance)


def _verdict(trials: list[list[Finding]]) -> Verdict:
    if fault := next((finding.fault for trial in trials for finding in trial if finding.fault), None):
        return Verdict("wrong", fault)
    for findings in zip(*trials):
        name, size, finite = findings[0].name, findings[0].size, [x for x in findings if x.is_finite]
        if size and not finite:
            return Verdict("not verified", f"{name} is NaN or infinite throughout, on every set of inputs")
        if size and (compared := max(finding.compared for finding in finite)) < _COMPARED_SHARE * size:
            return Verdict("not verified", f"rounding decides {size - compared:,} of the {size:,} elements of {name}")
    return Verdict("verified")
