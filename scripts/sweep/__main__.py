"""Compares MindSpore on kbuild's kernels with unfused MindSpore, over ops, layers, gradients, types and edge values.

python scripts/sweep --python PYTHON_WITH_MINDSPORE [--quick] [--flags kbuild,default] [--part 1/8] [--match TEXT]
"""

import argparse
import itertools
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from cases import all_cases, quick_cases
from known import known_cause

# Not Argmax, Argmin or HShrink: told to fuse those, MindSpore raises, or sends a description that lacks an operand.
_CLUSTERED = """ACos Acosh Asin Asinh Atan Atan2 BatchMatMul BroadcastTo Conv2D Cos Div Erf Expm1 Floor
FloorDiv FloorMod Gather GatherNd Greater GreaterEqual IsFinite IsInf IsNan Less LessEqual LogicalAnd LogicalNot
LogicalOr MatMul Mod NotEqual OneHot ReduceMax ReduceMin ReduceSum Round Select Sign Sin StridedSlice Tanh
TensorScatterAdd Transpose UnsortedSegmentSum CumSum"""
_EXPANDED = """AdamWeightDecay BiasAdd BiasAddGrad ClipByNorm Elu ExpandDims FastGeLU FastGeLUGrad GeLU GeLUGrad
HSigmoid HSwish LayerNorm LayerNormGrad LogSoftmax LogSoftmaxGrad ReduceMean ReLU ReluGrad RsqrtGrad Sigmoid SigmoidGrad
SigmoidCrossEntropyWithLogits SigmoidCrossEntropyWithLogitsGrad SiLU SiLUGrad Slice Softmax
SoftmaxCrossEntropyWithLogits Softsign SqrtGrad SquaredDifference SquareSumAll Squeeze Tile ZerosLike"""
FLAG_SETS = {
    "plan": "",  # under --fuse, where kbuild takes the whole graph
    "kbuild": "--opt_level=1",  # under --fuse too, but a flag sends the graph through the pass, with kbuild's choice
    "default": "--opt_level=2",
    "wide": f"--opt_level=2 --enable_cluster_ops={','.join(_CLUSTERED.split())} "
    f"--enable_expand_ops={','.join(_EXPANDED.split())}",
    "v2": "--opt_level=2 --kernel_generator=AKG_V2",
    "dynamic": "--opt_level=2 --enable_dynamic_shape_fusion",  # each input's first dimension is unknown
    "experimental": "--opt_level=3",
}
_OURS = ("plan", "kbuild")  # the others are MindSpore's own fusion
_PACK_SIZE = 12
_BUILDS_NOTHING = '[backends.nothing]\ntargets = ["cpu"]\ncommand = ["false", "{info}", "{out}"]\n'


def packs_of(cases):
    """Cases that take the same inputs share a graph, which saves time and makes kernels with many outputs."""
    for _, alike in itertools.groupby(cases, lambda case: (case[1:], " => " in case.code)):
        alike = list(alike)
        yield from (alike[start : start + _PACK_SIZE] for start in range(0, len(alike), _PACK_SIZE))


def evaluate(work, python, folder, *options):
    """Gives what each piece of work found, or None where MindSpore died; and all that was printed."""
    folder.mkdir(parents=True)
    (folder / "kbuild.toml").write_text(_BUILDS_NOTHING)
    (folder / "work").write_bytes(pickle.dumps(work))
    run = [
        sys.executable,
        "-m",
        "kbuild",
        "run",
        *options,
        "--",
        python,
        Path(__file__).absolute().with_name("evaluate.py"),
    ]
    found = []
    with open(folder / "log", "w") as log:
        while len(found) < len(work):
            findings = folder / f"findings-{len(found)}"
            findings.touch()
            subprocess.run([*run, "work", str(len(found)), findings.name], cwd=folder, stdout=log, stderr=log)
            with open(findings, "rb") as file:
                while file.peek(1):
                    found.append(pickle.load(file))
            found += [None] * (len(found) < len(work))
    return found, (folder / "log").read_text(errors="replace")


def sweep(packs, flag_sets, python, folder, options):
    """Gives the status and the detail of each case under each set of flags, and the log of the fused runs."""
    work = [("first_pass", pack, flag_sets) for pack in packs]
    found, log = evaluate(work, python, folder / "fused", *options)
    dead = [(name, case) for pack, ended in zip(packs, found) if ended is None for name in flag_sets for case in pack]
    work = [("first_pass", [case], {name: flag_sets[name]}) for name, case in dead]
    alone, more = evaluate(work, python, folder / "alone", *options)
    findings = [finding for ended in (*found, *alone) for finding in ended or ()]
    results = {(name, case): (status, detail) for name, case, status, detail, _ in findings}
    results |= {key: ("dies", "") for key, ended in zip(dead, alone) if ended is None}
    work = [
        ("second_pass", name, flag_sets[name], case, fused)
        for name, case, status, _, fused in findings
        if status == "differs" and name not in _OURS  # whose flags may change no formula
    ]
    for (_, name, _, case, _), ended in zip(work, evaluate(work, python, folder / "split", "--backend=nothing")[0]):
        _, _, status, detail, _ = ended[0] if ended else (name, case, "differs", "MindSpore died", None)
        results[name, case] = (status, results[name, case][1] + (detail and f"; against its split graph, {detail}"))
    return results, log + more


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, help="a Python that has MindSpore")
    parser.add_argument("--quick", action="store_true", help="only the part that the tests run")
    parser.add_argument("--flags", default="plan,kbuild,default,wide", help=f"some of {', '.join(FLAG_SETS)}")
    parser.add_argument("--part", default="1/1", help="such as 3/8, the third of eight pieces")
    parser.add_argument("--match", default="", help="a regular expression that a case's name must hold")
    parser.add_argument("--verify", action="store_true", help="also check each kernel against kbuild's reference")
    parser.add_argument("--keep", metavar="DIR", help="a new folder to keep the descriptions and the logs in")
    arguments = parser.parse_args()
    cases = [
        case for case in (quick_cases if arguments.quick else all_cases)() if re.search(arguments.match, str(case))
    ]
    part, parts = map(int, arguments.part.split("/"))
    packs = list(packs_of(cases))[part - 1 :: parts]
    flag_sets = {name: FLAG_SETS[name] for name in arguments.flags.split(",")}
    options = ["--backend=native", *["--verify"] * arguments.verify]
    results, log, python = {}, "", os.path.abspath(arguments.python)
    with tempfile.TemporaryDirectory() as scratch:
        for is_ours, more in ((True, ["--fuse"]), (False, [])):
            if some := {name: flags for name, flags in flag_sets.items() if (name in _OURS) == is_ours}:
                folder = Path(arguments.keep or scratch, "kbuild" if is_ours else "mindspore")
                found, printed = sweep(packs, some, python, folder, options + more)
                results, log = results | found, log + printed
    counts = Counter()
    for (name, case), (status, detail) in results.items():
        if status in ("differs", "raises", "dies") and (cause := known_cause(name, case, f"{status} {detail}")):
            status, detail = "known", cause
        counts[status] += 1
        if status not in ("agrees", "unsupported"):
            print(f"{status}: {case}, {name} flags: {detail}")
    failures = re.findall(r"^kbuild: FAILED .*\n.*", log, re.MULTILINE)
    built = sum(int(one) + int(other) for one, other in re.findall(r"^kbuild: (\d+) built, (\d+) cached", log, re.M))
    print(*failures, json.dumps({**counts, "kernels": built, "failed kernels": len(failures)}), sep="\n")
    return 1 if failures or counts.keys() & {"differs", "raises", "dies"} or not counts["agrees"] else 0


sys.exit(main())
