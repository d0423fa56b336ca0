"""Times native's kernels beside AKG's and beside a copy of their bytes.

AKG builds for AVX2, as MindSpore asks of it. The last two tables hold native to AVX2 too.
"""

import json
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from corpus_sample import KBUILD, sample_arguments, write_sample

from kbuild.description import parse
from kbuild.description.graph import REDUCTIONS

SMALL_BYTES, LARGE_BYTES = 1 << 12, 1 << 20


def kind_of(row):
    names = {op.name for op in parse(Path(row["source"]).read_bytes()).graph.ops}
    if names & {"MatMul", "Conv2D"}:
        return "matrix products"
    if row["bytes"] < SMALL_BYTES:
        return "under 4 KiB"
    return "reductions" if names & REDUCTIONS else "transposes" if "Transpose" in names else "elementwise"


def bench(paths, cache, threads, cpu, *flags):
    options = ["--backend=native", "--backend=akg", f"--threads={threads}", "--cache-dir", cache, "--json"]
    done = subprocess.run([*KBUILD, "bench", *paths, *options, f"--cpu={cpu}", *flags], stdout=subprocess.PIPE)
    rows = json.loads(done.stdout)["kernels"]
    for row in (row for row in rows if row["errors"]):
        print(f"left out {row['name']}: {row['errors']}")
    return [row | {"kind": kind_of(row)} for row in rows if not row["errors"]]


def speed_up(row):
    return row["seconds"]["akg"] / row["seconds"]["native"]


def report(title, rows):
    kinds = defaultdict(list)
    for row in rows:
        kinds[row["kind"]].append(speed_up(row))
    print(f"\n{title}: {'kernels':>{38 - len(title)}}  times AKG's speed  over 1.25x slower")
    for kind, ratios in [*sorted(kinds.items()), ("all", list(map(speed_up, rows)))]:
        slower = sum(ratio < 1 / 1.25 for ratio in ratios)
        print(f"  {kind:30} {len(ratios):7} {statistics.geometric_mean(ratios):18.2f} {slower:18}")
    large = [row for row in rows if row["bytes"] > LARGE_BYTES and row["kind"] != "matrix products"]
    for backend in ("native", "akg"):
        mean = statistics.geometric_mean(row["seconds"][backend] / row["floor"] for row in large)
        print(f"  {backend} takes {mean:.2f} times the floor, on {len(large)} kernels of over 1 MiB")


def chart(rows, path):
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kbuild"})
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    for kind in sorted({row["kind"] for row in rows}):
        chosen = [row for row in rows if row["kind"] == kind]
        axes.scatter([row["bytes"] for row in chosen], list(map(speed_up, chosen)), s=14, label=kind)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", yscale="log", xlabel="bytes in the kernel's tensors", ylabel="times AKG's speed")
    axes.set_title("Each kernel on one thread; above the line, kbuild's is faster")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = sample_arguments(__doc__)
    parser.add_argument("--chart", metavar="SVG", help="needs matplotlib")
    parser.add_argument("--rows", metavar="JSON", help="write every measurement")
    parser.add_argument("--runs", type=int, nargs="+", default=[1, 2, 3, 4], help="which of the four tables")
    arguments = parser.parse_args()
    os.environ["KBUILD_AKG_PYTHON"] = arguments.mindspore
    runs = [("one thread", 1, "host"), ("two threads", 2, "host"), ("one thread, AVX2", 1, "x86-64-v3")]
    runs.append(("the same, --fast-math", 1, "x86-64-v3", "--fast-math"))
    with tempfile.TemporaryDirectory() as name:
        paths = write_sample(arguments, Path(name, "sample"), verified=True)
        found = {}
        for title, *options in (runs[number - 1] for number in arguments.runs):
            found[title] = bench(paths, arguments.akg_cache, *options)
            report(title, found[title])
    if arguments.rows:
        Path(arguments.rows).write_text(json.dumps(found))
    if arguments.chart:
        chart(found["one thread"], arguments.chart)


if __name__ == "__main__":
    main()
