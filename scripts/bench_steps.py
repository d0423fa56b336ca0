"""Times a training step of each example model at a realistic size: unfused, with AKG's kernels, and with kbuild's.

The three take turns, each in a new process. A time is the least, over the turns, of the median step after the second.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TRAIN = Path(__file__).resolve().parent.parent / "examples/models/train.py"
MODELS = ("perceptron", "convnet", "transformer", "lstm", "wide_deep")
FUSED = {"MS_DEV_GRAPH_KERNEL_FLAGS": "--opt_level=2"}
WAYS = {"unfused": ([], {}), "AKG": ([], FUSED), "kbuild": ([sys.executable, "-m", "kbuild", "run", "--"], FUSED)}


def step_times(way, arguments, folder):
    launcher, variables = WAYS[way]
    folder.mkdir(exist_ok=True)
    command = [*launcher, arguments.python, TRAIN, *arguments.models, "--size=realistic", f"--steps={arguments.steps}"]
    environment = os.environ | variables | {"KBUILD_CACHE_DIR": str(folder / "cache")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode or "will be split" in done.stderr:
        sys.exit(f"{done.stderr[-2000:]}\n{way} did not train with all its kernels")
    lines = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    return [statistics.median(line["seconds"][2:]) for line in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, type=os.path.abspath, help="has MindSpore and decorator")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        turns = [[step_times(way, arguments, Path(scratch, way)) for way in WAYS] for _ in range(arguments.turns)]
    print("| model | unfused | AKG | kbuild | AKG / kbuild | unfused / kbuild |\n" + "|---" * 6 + "|")
    for position, model in enumerate(arguments.models):
        unfused, akg, ours = (min(times[position] for times in way) for way in zip(*turns))
        shown = " | ".join(f"{seconds * 1e3:.1f} ms" for seconds in (unfused, akg, ours))
        print(f"| {model} | {shown} | {akg / ours:.2f} | {unfused / ours:.2f} |")


if __name__ == "__main__":
    main()
