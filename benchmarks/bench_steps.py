"""Times a step of each example model at a realistic size: with kbuild, unfused, with AKG's kernels, and in PyTorch.

Each side of a model is a process that starts with empty caches. They then take turns on the same cores. A time is the
median of the turns' median steps, and a ratio is the median of the turns' ratios, with the least and the greatest.
`bert_lengths` is timed over one whole epoch instead, with its first step and every compile.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIDE = Path(__file__).resolve().parent / "steps/side.py"
MODELS = ("perceptron", "convnet", "transformer", "lstm", "wide_deep", "decoder", "encoder", "resnet", "mobile")
EVERYDAY = ("digits", "bert", "tagger", "unet", "oscillator", "bert_lengths")
_EPOCH_TURNS, _EPOCH_STEPS = 8, 25
PEERS = ("unfused", "AKG", "eager", "compile")
_SETTLING_SECONDS = 0.25  # for the last side's threads to stop spinning


class Side:
    def __init__(self, way, model, arguments, folder):
        self.way, self.turns, self.losses, self.seconds = way, [], [], []
        folder.mkdir()
        self.log = folder / "log"
        in_mindspore = [arguments.python, SIDE, "jit" if arguments.jit else "mindspore", model]
        command = {
            "kbuild": [sys.executable, "-m", "kbuild", "run", "--fuse", "--", *in_mindspore],
            "eager": [arguments.torch, SIDE, way, model],
            "compile": [arguments.torch, SIDE, way, model],
        }.get(way, in_mindspore)
        variables = {"KBUILD_CACHE_DIR": str(folder / "cache"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
        variables |= {"MS_DEV_GRAPH_KERNEL_FLAGS": "--opt_level=2"} if way == "AKG" else {}
        with open(self.log, "w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
            self.process = subprocess.Popen(command, cwd=folder, env=os.environ | variables, **pipes)
        self.first = self.take(1)[0]
        self.take(3)  # eager code is compiled in its second step

    def take(self, steps):
        print(steps, file=self.process.stdin, flush=True)
        answer = next((json.loads(line) for line in self.process.stdout if line.startswith("{")), None)
        if not answer or (self.way == "kbuild" and "will be split" in self.log.read_text()):
            sys.exit(f"{self.log.read_text()[-2000:]}\n{self.way} did not train with all its kernels")
        self.losses += answer["losses"]
        self.seconds += answer["seconds"]
        self.memory = answer["memory"]
        return answer["seconds"]


def measure(model, arguments):
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:
        sides = {}
        for way in ("kbuild", *arguments.peers):
            sides[way] = Side(way, model, arguments, Path(scratch, way))
            running.callback(sides[way].process.communicate)
        is_epoch = model.endswith("_lengths")
        for _ in range(_EPOCH_TURNS if is_epoch else arguments.turns):
            for side in sides.values():
                time.sleep(_SETTLING_SECONDS)
                side.turns.append(statistics.median(side.take(_EPOCH_STEPS if is_epoch else arguments.steps)))
    for side in sides.values() if is_epoch else ():
        side.turns = [statistics.mean(side.seconds)]
    return sides


def ratios(sides, peer):
    return [theirs / ours for theirs, ours in zip(sides[peer].turns, sides["kbuild"].turns)]


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, type=os.path.abspath, help="has MindSpore and decorator")
    parser.add_argument("--torch", type=os.path.abspath, help="a Python that has PyTorch")
    parser.add_argument("--models", nargs="+", choices=MODELS + EVERYDAY, default=MODELS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="by default all that there is a Python for")
    parser.add_argument("--jit", action="store_true", help="put mindspore.jit on the everyday models' steps")
    parser.add_argument("--cores", type=int, help="pin every side to so many cores")
    parser.add_argument("--steps", type=int, default=8, help="in a turn")
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    arguments = parser.parse_args()
    peers = arguments.peers = arguments.peers or PEERS[: 4 if arguments.torch else 2]
    if {"eager", "compile"} & set(peers) and not arguments.torch:
        parser.error("PyTorch's sides need --torch")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.cores])

    row("model", "kbuild", *peers)
    row(*["---"] * (2 + len(peers)))
    results = {}
    for model in arguments.models:
        sides = results[model] = measure(model, arguments)
        spreads = (f"{statistics.median(x):.2f} ({min(x):.2f}-{max(x):.2f})" for x in (ratios(sides, p) for p in peers))
        row(model, f"{statistics.median(sides['kbuild'].turns) * 1e3:.1f} ms", *spreads)
    means = (statistics.geometric_mean(statistics.median(ratios(x, p)) for x in results.values()) for p in peers)
    row("geometric mean", "", *(f"**{mean:.2f}**" for mean in means))

    print()
    row("model", *(f"first step, peak memory: {way}" for way in ("kbuild", *peers)), "losses differ from unfused by")
    row(*["---"] * (3 + len(peers)))
    for model, sides in results.items():
        pairs = list(zip(sides["kbuild"].losses, sides["unfused"].losses)) if "unfused" in sides else []
        drift = f"{max(abs(a - b) for a, b in pairs) / abs(pairs[0][1]):.0e} of the first" if pairs else "-"
        row(model, *(f"{side.first:.1f} s, {side.memory / 1e6:.0f} MB" for side in sides.values()), drift)
    if arguments.json:
        figures = {
            model: {
                way: {name: getattr(x, name) for name in ("first", "turns", "memory", "losses")}
                for way, x in sides.items()
            }
            for model, sides in results.items()
        }
        arguments.json.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
