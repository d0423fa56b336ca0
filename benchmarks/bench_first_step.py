"""Times the first step of a narrow transformer of many layers, unfused and under `kbuild run --fuse`.

Each run is a new process in an empty folder, with an empty cache, and the sides take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = Path(__file__).resolve().parent / "steps/deep.py"


def cold_run(command):
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"KBUILD_CACHE_DIR": f"{folder}/cache"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode or "runs unfused" in done.stderr or "will be split" in done.stderr:
        sys.exit(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, type=os.path.abspath, help="a Python that has MindSpore")
    parser.add_argument("--layers", nargs="+", default=("4", "12", "40"))
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    print("| layers | unfused | kbuild | ratio | the third loss differs by |\n" + "|---" * 5 + "|")
    for layers in arguments.layers:
        plain = [arguments.python, PROGRAM, layers]
        sides = (plain, [sys.executable, "-m", "kbuild", "run", "--fuse", "--", *plain])
        turns = [list(map(cold_run, sides)) for _ in range(arguments.turns)]
        times = " | ".join(f"{statistics.median(run['first'] for run in side):.1f} s" for side in zip(*turns))
        ratios = [fused["first"] / unfused["first"] for unfused, fused in turns]
        drift = max(abs(fused["loss"] / unfused["loss"] - 1) for unfused, fused in turns)
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"| {layers} | {times} | {spread} | {drift:.0e} |", flush=True)


if __name__ == "__main__":
    main()
