"""Measures the engine: a rebuild with nothing to do, restoring from the cache, the pool's schedule, and growth.

    python benchmarks/bench_engine.py CORPUS [--mindspore PYTHON] [--only noop|restore|schedule|growth]...

`noop` needs `ninja`, and `restore` a Python that has MindSpore. Each kbuild time is that of the whole command.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# For counts of kernels at which the compiler's time would hide the engine's. It writes as many files as `native`.
INSTANT_BACKEND = """
import hashlib, json
from kbuild import Product

class Instant:
    targets = frozenset({"cpu"})
    def __init__(self, name, options): self.name = name
    def identity(self): return {}
    def prepare(self): pass
    def refusal(self, job): return None
    def compile(self, job):
        binary = job.description.digest.encode() * 50
        facts = json.dumps({"sha256": hashlib.sha256(binary).hexdigest()}).encode()
        return Product({".json": facts, ".o": binary, ".so": binary})
"""
INSTANT = ("--backend=instant", "--target=cpu")
SLEEPER = """
[backends.sleeper]
targets = ["cpu"]
command = [
    "sh", "-c", 'k=${0##*/}; k=${k%.info}; sleep ${k#*_}; echo {} > "$1/$k.json"; echo > "$1/$k.so"', "{info}", "{out}"
]
"""


def timed(command, folder):
    """Seconds, and the peak megabytes of the largest process."""
    env = os.environ | {"KBUILD_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": str(folder)}
    with open(folder / "said", "w") as said:
        started = time.perf_counter()
        # The peak is GNU time's, because a child of this process would start out with this process's own.
        code = subprocess.call(["time", "-f%M", *command], cwd=folder, env=env, stdout=said, stderr=said)
        seconds = time.perf_counter() - started
    text = (folder / "said").read_text()
    if code:
        sys.exit(f"{command[:5]} failed:\n{text[-2000:]}")
    return seconds, int(text.split()[-1]) / 1024


def kbuild(folder, *words, expect=""):
    measured = timed([sys.executable, "-m", "kbuild", *words], folder)
    assert expect in (said := (folder / "said").read_text()), said
    return measured


def static_documents(corpus):
    return [json.loads(path.read_bytes()) for path in sorted(corpus.rglob("*.info")) if "dynamic" not in path.parts]


def populate(folder, documents, count):
    """`count` descriptions in `kernel_meta`: random ones of the corpus, renamed."""
    (folder / "kernel_meta").mkdir(parents=True)
    (folder / "instant.py").write_text(INSTANT_BACKEND)
    (folder / "instant-1.dist-info").mkdir()
    (folder / "instant-1.dist-info/METADATA").write_text("Name: instant\nVersion: 1\n")
    (folder / "instant-1.dist-info/entry_points.txt").write_text("[kbuild.backends]\ninstant = instant:Instant\n")
    names = []
    for number, document in enumerate(random.Random(0).choices(documents, k=count)):
        names.append(f"{document['op']}_{number}")
        (folder / f"kernel_meta/{names[-1]}.info").write_text(json.dumps(document | {"op": names[-1]}))
    return names


def noop(folder, arguments):
    names = populate(folder, static_documents(arguments.corpus), arguments.count)
    kbuild(folder, "rebuild", "kernel_meta", "--no-cache", *INSTANT)
    edges = (
        f"build kernel_meta/{n}.json kernel_meta/{n}.o kernel_meta/{n}.so: cc kernel_meta/{n}.info\n" for n in names
    )
    (folder / "build.ninja").write_text("rule cc\n  command = :\n" + "".join(edges))
    timed(["ninja", "--quiet"], folder)
    ours, theirs = [], []
    for _ in range(5):
        ours.append(kbuild(folder, "rebuild", "kernel_meta", *INSTANT, expect=f"kbuild: {len(names)} up to date in"))
        theirs.append(timed(["ninja"], folder))
        assert "no work to do" in (folder / "said").read_text()
    (seconds, peak), (ninjas, ninjas_peak) = statistics.median_low(ours), statistics.median_low(theirs)
    print(f"noop: {len(names):,} kernels in {seconds:.2f} s, {peak:.0f} MB; Ninja {ninjas:.2f} s, {ninjas_peak:.0f} MB")
    print(f"noop: {seconds / ninjas:.2f} times Ninja's time")


def restore(folder, arguments):
    from mindspore_server import Server

    paths = [str(path) for path in sorted(arguments.corpus.iterdir()) if path.is_dir() and path.name != "dynamic"]
    count = len(static_documents(arguments.corpus))
    kbuild(folder, "build", *paths, "--target=cpu", "-j2")
    words = ("build", *paths, "--target=cpu", "-j2", "-o")
    seconds = statistics.median(
        kbuild(folder, *words, f"out{n}", expect=f": {count} from the cache")[0] for n in range(5)
    )
    # The server dies at the first kernel that AKG fails, so it gets a sample of the simplest kind.
    plain = {"Add", "Sub", "Mul", "RealDiv", "Cast", "Reshape", "Neg", "Sqrt", "Maximum", "Minimum"}
    documents = [one for one in static_documents(arguments.corpus) if one["process"] == "cpu"]
    documents = [one for one in documents if {op["name"] for op in one["op_desc"]} <= plain]
    documents = [one for one in documents if one.get("target_info", {}).get("arch") == os.uname().machine]
    documents = [one for one in documents if all(t["data_type"] == "float32" for t in one["output_desc"])]
    sample = random.Random(0).sample(documents, min(40, len(documents)))
    with Server(arguments.mindspore, folder, processes=2) as server:
        theirs = server.build(sample) / len(sample)
    print(f"restore: {count:,} kernels in {seconds:.2f} s, {seconds / count * 1e3:.3f} ms each")
    print(
        f"restore: MindSpore's server {theirs * 1e3:.0f} ms each of {len(sample)}; {theirs * count / seconds:.0f} times"
    )


def schedule(folder, arguments):
    chance, workers = random.Random(0), 4
    sleeps = [round(min(chance.lognormvariate(-1.3, 1), 4), 3) for _ in range(200)]
    document = static_documents(arguments.corpus)[0]
    (folder / "kbuild.toml").write_text(SLEEPER)
    for number, seconds in enumerate(sleeps):
        (folder / f"{number}.info").write_text(json.dumps(document | {"op": f"k{number}_{seconds}"}))
    ideal = max(sum(sleeps) / workers, *sleeps)
    for label in ("with no history", "with history"):
        seconds, _ = kbuild(folder, "build", ".", "--backend=sleeper", "--target=cpu", f"-j{workers}", "--force")
        print(f"schedule: {label} {seconds:.2f} s; the ideal is {ideal:.2f} s; {seconds / ideal - 1:.1%} over")


def growth(folder, arguments):
    documents, measured = static_documents(arguments.corpus), []
    for count in (arguments.count // 10, arguments.count):
        populate(folder / str(count), documents, count)
        os.sync()
        cold = kbuild(folder / str(count), "rebuild", "kernel_meta", "-j2", *INSTANT, expect=f": {count} built")
        again = kbuild(folder / str(count), "rebuild", "kernel_meta", *INSTANT, expect=f": {count} up to date")
        measured.append((*cold, *again))
        print("growth: {:,} kernels: cold {:.2f} s, {:.0f} MB; again {:.2f} s, {:.0f} MB".format(count, *measured[-1]))
    ratios = [large / small for small, large in zip(*measured)]
    print("growth: cold {:.1f} times the time, {:.1f} the memory; again {:.1f} and {:.1f}".format(*ratios))


def main():
    benchmarks = {function.__name__: function for function in (restore, schedule, growth, noop)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=lambda path: Path(path).resolve())
    parser.add_argument("--mindspore", metavar="PYTHON")
    parser.add_argument("--only", action="append", choices=benchmarks)
    parser.add_argument("--count", type=int, default=76_000, help="kernels for noop and growth")
    arguments = parser.parse_args()
    chosen = arguments.only or benchmarks
    if "restore" in chosen and not arguments.mindspore:
        parser.error("restore needs --mindspore")
    for program in ("time", *["ninja"] * ("noop" in chosen)):
        if not shutil.which(program):
            parser.error(f"install {program}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in chosen:
            Path(scratch, name).mkdir()
            benchmarks[name](Path(scratch, name), arguments)


if __name__ == "__main__":
    main()
