"""Decides whether a built kernel is right."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from kbuild.description import Description, Graph
from kbuild.reference.arrays import Array, carrier_type
from kbuild.reference.evaluation import Results, last_uses, status_of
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

# Takes the inputs, a number of threads and whether to misalign. On a GPU, the number seeds the order of the threads.
Call = Callable[[Graph, Sequence[Array], int, bool], Results[Array]]


class Verdict(NamedTuple):
    status: Literal["verified", "wrong", "not verified"]
    reason: str = ""


class _NoInputsError(Exception):
    pass


def verify(description: Description, files: Mapping[str, bytes], memory_limit: int = MEMORY_LIMIT) -> Verdict:
    """`files` are a kernel's, by suffix. A kernel that overruns a buffer kills the process: call this in a worker."""
    metadata = json.loads(files[".json"])
    target = metadata["target"] if isinstance(metadata.get("target"), dict) else {}
    # A description for a device may have been built for the CPU instead.
    retargeted = target or f"{description.name}_kernel\0".encode() in files.get(".so", b"")
    is_for_gpu = ".ptx" in files and description.process == "cuda"
    if not is_for_gpu and (".so" not in files or not (description.process == "cpu" or retargeted)):
        return Verdict("not verified", "it is not a CPU kernel")
    if not is_for_gpu and (obstacle := host_lacks(files[".so"], target)):
        return Verdict("not verified", obstacle)
    if description.graph is None:
        return Verdict("not verified", f"there is no reference for it: {description.unsupported}")
    graphs = sample_graphs(description) if description.dynamic else [description.graph]
    if not graphs:
        return Verdict("not verified", "no sizes were found that its unknown dimensions allow")
    if is_for_gpu or not target:
        graphs = [graph.without_assign_results() for graph in graphs]
    if (needed := max(map(memory_needed, graphs))) > memory_limit:
        return Verdict("not verified", f"it is too large: it needs {needed >> 20:,} MiB of {memory_limit >> 20:,}")
    tolerance = tolerance_of(metadata)
    try:
        if is_for_gpu:
            from kbuild.verify.cuda_calls import CudaKernel

            on_gpu = CudaKernel(description, files)
            verdict = _try_all(lambda graph, x, seed, _: on_gpu.run(graph, x, seed), graphs, tolerance, False)
            return verdict._replace(reason=verdict.reason or on_gpu.caveat)
        with Kernel(files[".so"], description.name, description.dynamic) as kernel:
            return _try_all(functools.partial(run, kernel), graphs, tolerance, bool(kernel.checked))
    except ContractError as error:
        return Verdict("wrong", f"the kernel {error}")
    except _NoInputsError:
        return Verdict("not verified", "no inputs were found that keep its indices in range")
    except (OSError, MemoryError) as error:
        return Verdict("not verified", f"it cannot run here: {error}")


def tolerance_of(metadata: Mapping[str, Any]) -> Tolerance:
    """By a kernel's `.json`. Only `native` states its numerics."""
    numerics = metadata.get("numerics")
    return BY_THE_GRAPH if numerics == "exact" else FAST if numerics == "fast" else REARRANGED


def check(
    kernel: Kernel, graph: Graph, inputs: Sequence[Array], threads: int = 3, tolerance: Tolerance = BY_THE_GRAPH
) -> Verdict:
    """One trial, on these inputs. Raises `ContractError`."""
    return _verdict([findings_of(graph, inputs, run(kernel, graph, inputs, threads), tolerance)])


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


def _try_all(call: Call, graphs: Sequence[Graph], tolerance: Tolerance, may_fail: bool) -> Verdict:
    """`may_fail` says whether the kernel can be given an index out of range."""
    verdicts = [_try(call, graph, tolerance, may_fail) for graph in graphs]
    return min(verdicts, key=lambda verdict: ("wrong", "verified", "not verified").index(verdict.status))


def _try(call: Call, graph: Graph, tolerance: Tolerance, may_fail: bool) -> Verdict:
    def trial(seed: int, threads: int, misalign: bool, sparse: bool = False) -> list[Finding]:
        inputs = sample_inputs(graph, seed, stray=tolerance != REARRANGED, sparse=sparse)
        # A call that fails still computes its outputs, but shows nothing of what it would write into its inputs.
        if (graph.writes or not may_fail) and status_of(graph, inputs):
            if may_fail:
                call(graph, inputs, threads, misalign)
            if status_of(graph, inputs := sample_inputs(graph, seed, stray=False, sparse=sparse)):
                raise _NoInputsError
        return findings_of(graph, inputs, call(graph, inputs, threads, misalign), tolerance)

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
