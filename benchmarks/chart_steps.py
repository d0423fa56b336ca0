"""Draws the README's chart from the JSON of `bench_steps.py`. Usage: chart_steps.py FIGURES.json CHART.svg"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib
import numpy as np

matplotlib.use("svg")
matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kbuild"})
from matplotlib import pyplot  # noqa: E402

SIDES = {
    "eager": ("PyTorch, eager", "#bbbbbb"),
    "compile": ("torch.compile", "#ee7733"),
    "kbuild": ("kbuild", "#0077bb"),
}

figures = json.loads(Path(sys.argv[1]).read_bytes())
figure, axes = pyplot.subplots(figsize=(8, 3.4), layout="constrained")
for position, (side, (label, colour)) in enumerate(SIDES.items()):
    speeds = [statistics.median(np.divide(x["unfused"]["turns"], x[side]["turns"])) for x in figures.values()]
    axes.bar(np.arange(len(figures)) + 0.27 * (position - 1), speeds, 0.27, label=label, color=colour)
axes.axhline(1, color="black", linewidth=0.8)
axes.set_xticks(range(len(figures)), list(figures))
axes.set(ylabel="times as fast as unfused MindSpore", title="One step on two cores")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})
