"""Builds CUDA descriptions for several GPUs, assembles each with `ptxas`, and verifies those for the first GPU.

Usage: python -m scripts.check_cuda FOLDER [--capabilities 8.0 ...] [--memory MIB]
"""

import argparse
import functools
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from kbuild.compiler.cuda.target import UnfitError
from kbuild.description import parse
from kbuild.verify import verify
from tests.support.cuda import files_of, spilled_bytes


def outcomes(path, capabilities, memory):
    description = parse(path.read_bytes())
    if description.graph is None:
        return [f"refused: {description.unsupported.partition(': ')[2]}"]
    try:
        built = [files_of(description, capability) for capability in capabilities]
    except UnfitError as error:
        return [f"refused: {error}"]
    found = [f"{x}: {'spills' if spilled_bytes(one['.ptx'], x) else 'no spill'}" for x, one in zip(capabilities, built)]
    status, reason = verify(description, built[0], memory << 20)
    if status != "verified" and "too large" not in reason:
        print(f"{path}: {status}: {reason}", flush=True)
    return [
        "built",
        *found,
        "too large to run" if "too large" in reason else f"{status} {reason * (status == 'verified')}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--capabilities", nargs="+", default=["8.0", "7.0", "9.0"])
    parser.add_argument("--memory", type=int, default=1024, help="for verifying one kernel, in MiB")
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.rglob("*.info"))
    with ProcessPoolExecutor(arguments.jobs) as pool:
        work = functools.partial(outcomes, capabilities=arguments.capabilities, memory=arguments.memory)
        tally = Counter(outcome for found in pool.map(work, paths, chunksize=8) for outcome in found)
    for outcome, count in sorted(tally.items()):
        print(f"{count:6} {count / len(paths):7.1%}  {outcome}")
    return int(any(outcome.startswith("wrong") for outcome in tally))


if __name__ == "__main__":
    raise SystemExit(main())
