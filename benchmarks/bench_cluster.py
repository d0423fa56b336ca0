"""Measures the shared cache and the cluster, on real servers on loopback.

    python benchmarks/bench_cluster.py CORPUS [--only store|slots|batches]...

It needs the extra `cluster`, and `store` needs SeaweedFS's `weed` on PATH. Each time is that of the whole command.
The servers share this machine's cores with kbuild.
"""

import argparse
import collections
import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.support.building import KBUILD, description
from tests.support.servers import PRIVATE, Dask, Seaweed, aws_environment

WORKERS, SLOTS_EACH = 4, 8
SLEEPER = """
[backends.sleeper]
targets = ["cpu"]
command = [
    "sh", "-c", 'k=${0##*/}; k=${k%.info}; sleep 1; echo {} > "$1/$k.json"; echo > "$1/$k.so"', "{info}", "{out}"
]
"""


class Build(NamedTuple):
    seconds: float
    statuses: collections.Counter[str]
    files: dict[str, bytes]
    cpu: dict[str, float]  # seconds of the engine, and of its companion


def build(folder: Path, *words: object, env: dict[str, str] | None = None) -> Build:
    """With an empty local cache and output folder."""
    place = Path(tempfile.mkdtemp(dir=folder))
    command = [*KBUILD, "build", *map(str, words), "--json", "-o", place / "out", "--cache-dir", place / "cache"]
    cpu = {}
    with open(place / "report", "w") as report:
        started = time.perf_counter()
        with psutil.Popen(command, cwd=folder, env=env, stdout=report) as engine:
            while True:
                with contextlib.suppress(psutil.Error):
                    cpu["engine"] = cpu_seconds(engine)
                    for child in engine.children():
                        if "-c" in child.cmdline():
                            cpu["companion"] = cpu_seconds(child)
                with contextlib.suppress(psutil.TimeoutExpired):
                    engine.wait(0.2)
                    break
        seconds = time.perf_counter() - started
    kernels = json.loads((place / "report").read_text())["kernels"]
    files = {path.name: path.read_bytes() for path in (place / "out").iterdir() if path.is_file()}
    return Build(seconds, collections.Counter(kernel["status"] for kernel in kernels), files, cpu)


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def show_costs(cpu: dict[str, float], count: int) -> None:
    print("    CPU for each kernel: " + ", ".join(f"{name} {1e3 * used / count:.2f} ms" for name, used in cpu.items()))


def store(corpus: Path, folder: Path) -> bool:
    local = build(folder, corpus, "--target=cpu")
    count = local.statuses["built"]
    print(f"a local build: {dict(local.statuses)} in {local.seconds:.1f} s")
    is_right = True
    with Seaweed(folder / "seaweed") as server:
        server.wait_until_ready()
        env = aws_environment(server.endpoint)
        for name, url in (("S3", f"s3://{PRIVATE}/kernels"), ("a folder", folder / "shared")):
            for verb in ("writing to", "a second machine, from"):
                run = build(folder, corpus, "--target=cpu", f"--remote-cache={url}", env=env)
                ratio = local.seconds / run.seconds
                print(f"{verb} {name}: {dict(run.statuses)} in {run.seconds:.1f} s, {ratio:.2f} times as fast")
                show_costs(run.cpu, count)
                is_right &= run.files == local.files
            is_right &= run.statuses["cached"] == count
    sizes = [path.stat().st_size for path in (folder / "shared").glob("v1/*/*")]
    print(f"{len(sizes)} entries of {sum(sizes) / len(sizes) / 1e3:.1f} kB on average")
    return is_right


def on_cluster(folder: Path, workers: int, slots: int, *words: object) -> Build:
    with Dask(Path(tempfile.mkdtemp(dir=folder)), os.environ) as cluster:
        cluster.add_workers(*(f"w{number}" for number in range(workers)), slots=slots, nanny=True)
        cluster.wait_until_ready()
        before = cpu_seconds(cluster.scheduler)
        run = build(folder, *words, f"--cluster={cluster.address}")
        run.cpu["scheduler"] = cpu_seconds(cluster.scheduler) - before
    return run


def slots(folder: Path, rounds: int) -> bool:
    count = WORKERS * SLOTS_EACH * rounds
    (folder / "sleeper.toml").write_text(SLEEPER)
    (folder / "jobs").mkdir()
    for number in range(count):
        (folder / "jobs" / f"k{number}.info").write_bytes(description(f"k{number}", number))
    run = on_cluster(folder, WORKERS, SLOTS_EACH, "jobs", "--config=sleeper.toml", "--backend=sleeper")
    print(f"{count} one-second jobs on {WORKERS} cold workers of {SLOTS_EACH} slots: {run.seconds:.1f} s")
    print(f"    efficiency {rounds / run.seconds:.1%}")
    show_costs(run.cpu, count)
    return run.statuses == {"built": count}


def batches(corpus: Path, folder: Path) -> bool:
    cores = len(os.sched_getaffinity(0))
    local, run = build(folder, corpus, "--target=cpu"), on_cluster(folder, cores, 1, corpus, "--target=cpu")
    print(f"the corpus on {cores} workers of one slot: {run.seconds:.1f} s; locally {local.seconds:.1f} s")
    show_costs(run.cpu, run.statuses.total())
    return run.files == local.files


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder of descriptions")
    parser.add_argument("--only", action="append", choices=("store", "slots", "batches"))
    parser.add_argument("--rounds", type=int, default=60, help="one-second jobs for each slot")
    arguments = parser.parse_args()
    corpus = arguments.corpus.resolve()
    parts = {
        "store": lambda folder: store(corpus, folder),
        "slots": lambda folder: slots(folder, arguments.rounds),
        "batches": lambda folder: batches(corpus, folder),
    }
    for name in arguments.only or parts:
        with tempfile.TemporaryDirectory() as folder:
            if not parts[name](Path(folder)):
                print(f"{name}: the kernels are not those that were expected")
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
