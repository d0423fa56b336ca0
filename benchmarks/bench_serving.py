"""Times built models beside ONNX Runtime, and the decoder beside PyTorch too, in float32 on the same cores.

The sides take turns at the same requests. A time is the median of the turns' means, and a ratio is the median of the
turns' ratios, with the least and the greatest. A start is from a new process to its first result, the best of three.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
JOBS = ("encoder 1", "encoder 8", "resnet", "mobile", "decoder")  # with the batch
_SETTLING_SECONDS = 0.25  # for the last side's threads to stop spinning


def prepare(models, arguments):
    """Gives the seconds of each model's build, from an empty cache."""
    for_peers, seconds = [arguments.torch, HERE / "serving/prepare.py"], {}
    for model in models:
        if not os.path.exists(f"{model}.mindir") or not os.path.exists(f"{model}.onnx"):
            subprocess.run(for_peers, check=True)
            options = ["--weights", f"{model}.safetensors"] * os.path.exists(f"{model}.safetensors")
            export = [arguments.python, HERE.parent / "examples/serving/export.py", model, "--size=realistic"]
            subprocess.run([*export, *options, "--keep-weights"], check=True)
            subprocess.run([*for_peers, model], check=True)
        started = time.perf_counter()
        build = [sys.executable, "-m", "kbuild", "build", "--no-cache", "--force", f"{model}.mindir"]
        subprocess.run(build, check=True, capture_output=True)
        seconds[model] = time.perf_counter() - started
    return seconds


def started(way, job, arguments):
    """Its process, and the seconds to its first result."""
    command = [sys.executable if way == "kbuild" else arguments.torch, HERE / "serving/side.py", way, job]
    began, process = (
        time.perf_counter(),
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True),
    )
    process.stdout.readline()
    return process, time.perf_counter() - began


def measure(job, arguments):
    """For each side its start, and what it reported in each turn."""
    processes, starts, turns = {}, {}, {}
    for way in ("kbuild", "ONNX Runtime", *["PyTorch"] * (job == "decoder")):
        for _ in range(3):
            if way in processes:
                processes[way].communicate()
            processes[way], seconds = started(way, job, arguments)
            starts[way] = min(seconds, starts.get(way, seconds))
    for _ in range(arguments.turns + 1):
        for way, process in processes.items():
            time.sleep(_SETTLING_SECONDS)
            print(file=process.stdin, flush=True)
            turns.setdefault(way, []).append(json.loads(process.stdout.readline()))
    for process in processes.values():
        process.communicate()
    return starts, {way: found[1:] for way, found in turns.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, type=os.path.abspath, help="has MindSpore")
    parser.add_argument(
        "--torch", required=True, type=os.path.abspath, help="has torch, transformers, onnx, onnxruntime"
    )
    parser.add_argument("--folder", required=True, help="keeps the models between runs; they take 2 GB")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--turns", type=int, default=7)
    arguments = parser.parse_args()
    os.makedirs(arguments.folder, exist_ok=True)
    os.chdir(arguments.folder)
    builds = prepare(list(dict.fromkeys(job.split()[0] for job in arguments.jobs)), arguments)
    print("| job | kbuild | peer | ratio | starts | peak memory | results differ by | build |\n" + "|---" * 8 + "|")
    for job in arguments.jobs:
        starts, turns = measure(job, arguments)
        ours = turns.pop("kbuild")
        for way, theirs in turns.items():
            ratios = [other["seconds"] / own["seconds"] for own, other in zip(ours, theirs)]
            gap = max(abs(a - b) for a, b in zip(ours[0]["sample"], theirs[0]["sample"]))
            cells = (
                job,
                f"{statistics.median(x['seconds'] for x in ours) * 1e3:.1f} ms",
                way,
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
                f"{starts['kbuild']:.2f} s, {starts[way]:.2f} s",
                f"{ours[-1]['memory'] / 1e6:.0f} MB, {theirs[-1]['memory'] / 1e6:.0f} MB",
                f"{gap:.0e}" if gap else "0",
                f"{builds[job.split()[0]]:.1f} s",
            )
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
