"""Times how long the example models wait for their kernels, cold, with MindSpore's build server and with kbuild.

Each run is a new process in an empty folder, with an empty cache and the same cores. The wait is MindSpore's own
figure, from its log: it starts before the server does, and ends when the last reply is in. The first step is the whole
first call of the model, which also compiles the graph.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from kbuild.framework.hook.kbuild_flags import text_of, with_mindspores_choice

FLAGS = text_of(with_mindspores_choice({"opt_level": "2"}, is_cpu=True))  # so that both sides ask for the same kernels
TRAIN = Path(__file__).resolve().parent.parent / "examples/models/train.py"
MODELS = ("perceptron", "convnet", "transformer", "lstm", "wide_deep")


def cold_run(launcher, python, model, size):
    """The seconds of waiting, the seconds of the first step, and the number of kernels."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "MS_DEV_GRAPH_KERNEL_FLAGS": FLAGS,
            "MS_SUBMODULE_LOG_v": "{ME:1}",
            "MS_COMPILER_CACHE_PATH": folder,
            "KBUILD_CACHE_DIR": f"{folder}/cache",
        }
        command = [*launcher, python, TRAIN, model, "--size", size, "--steps", "1"]
        done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
        asked = list(Path(folder).glob("akg_kernel_meta/*.info"))
        waits = re.findall(r"Akg kernel build time: (\d+) us", done.stderr)
        if done.returncode or not waits or not all(info.with_suffix(".so").exists() for info in asked):
            sys.exit(f"{done.stderr[-2000:]}\n{model} did not get all its kernels: {command}")
        return sum(map(int, waits)) / 1e6, json.loads(done.stdout.splitlines()[-1])["seconds"][0], len(asked)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, help="a Python that has MindSpore and decorator")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--size", choices=("small", "realistic"), default="small")
    parser.add_argument("--repeats", type=int, default=1, help="the median is reported")
    arguments = parser.parse_args()
    python, launchers = os.path.abspath(arguments.python), ([], [sys.executable, "-m", "kbuild", "run", "--"])
    print("| model | kernels | wait, MindSpore | wait, kbuild | ratio | first step, MindSpore | kbuild | ratio |")
    print("|---" * 8 + "|")
    rows = []
    for model in arguments.models:
        runs = [[cold_run(one, python, model, arguments.size) for one in launchers] for _ in range(arguments.repeats)]
        theirs, ours = ([statistics.median(column) for column in zip(*side)] for side in zip(*runs))
        rows.append((ours[2], theirs[0], ours[0], theirs[1], ours[1]))
        show(model, *rows[-1])
    show("all", *map(sum, zip(*rows)))


def show(name, kernels, *seconds):
    pairs = (f"{theirs:.2f} s | {ours:.3f} s | {theirs / ours:.1f}" for theirs, ours in (seconds[:2], seconds[2:]))
    print(f"| {name} | {kernels:.0f} | {' | '.join(pairs)} |", flush=True)


if __name__ == "__main__":
    main()
