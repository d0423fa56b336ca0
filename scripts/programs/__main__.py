"""Trains generated programs plainly and under `kbuild run --fuse`, and compares all that they compute and raise.

python scripts/programs --python PYTHON_WITH_MINDSPORE [--eager] [--seeds 0-299] [--keep DIR] [-- OPTION_OF_RUN...]
"""

import argparse
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from generate import generate
from judge import arbitrate, difference

_RUNNER = Path(__file__).absolute().with_name("runner.py")
_PROGRAMS_A_PROCESS = 20  # MindSpore frees little of what it compiles
_FAULTS = {"differs", "dies"}


def train(scripts, command, folder, environment=None):
    """The steps of each script, or None where its process died; and all that was printed."""
    folder.mkdir()
    found = []
    with open(folder / "log", "w") as log:
        while len(found) < len(scripts):
            some = scripts[len(found) :][:_PROGRAMS_A_PROCESS]
            subprocess.run([*command, *some], cwd=folder, env=environment, stdout=log, stderr=log)
            for path in (folder / f"{script.stem}.steps" for script in some):
                found.append(pickle.loads(path.read_bytes()) if path.exists() else None)
                if not path.exists():
                    break
    return found, (folder / "log").read_text(errors="replace")


def status_of(fused, plain):
    """With a detail."""
    if plain is None or "error" in plain[0]:
        return "unsupported", " ".join(plain[0]["message"].split())[:200] if plain else "MindSpore dies"
    if fused is None:
        return "dies", ""
    detail = difference(fused, plain)
    return "differs" if detail else "agrees", detail


def compare(programs, python, options, folder):
    """The status of each program, and what kbuild printed."""
    scripts = [folder / f"program_{program.seed}.py" for program in programs]
    for script, program in zip(scripts, programs):
        script.write_text(program.source)
    plainly, kbuild = [python, _RUNNER], [sys.executable, "-m", "kbuild", "run", "--fuse", *options, "--"]
    unflagged = {name: text for name, text in os.environ.items() if name != "MS_DEV_GRAPH_KERNEL_FLAGS"}
    with ThreadPoolExecutor() as pool:
        unfused = pool.submit(train, scripts, plainly, folder / "plain", unflagged)
        (fused, log), (plain, _) = train(scripts, kbuild + plainly, folder / "fused"), unfused.result()
    statuses = list(map(status_of, fused, plain))
    doubtful = [n for n, (status, _) in enumerate(statuses) if status == "differs"]
    precise, _ = train([scripts[n] for n in doubtful], [*plainly, "--float64"], folder / "float64", unflagged)
    for n, steps in zip(doubtful, precise):
        printed = log.partition(f"program {scripts[n].stem}\n")[2].partition("\nprogram ")[0]
        if "is read before it is written" in printed:
            statuses[n] = "unordered", statuses[n][1]
        elif steps:
            statuses[n] = arbitrate(fused[n], plain[n], steps), statuses[n][1]
    raised = sum(status == "agrees" and "error" in steps[-1] for (status, _), steps in zip(statuses, plain))
    return statuses, raised, log


def seeds_of(text):
    bounds = ([int(n) for n in part.split("-")] for part in text.split(","))
    return [seed for some in bounds for seed in range(some[0], some[-1] + 1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, help="a Python that has MindSpore")
    parser.add_argument("--eager", action="store_true", help="programs with no graph mode and no jit")
    parser.add_argument("--seeds", type=seeds_of, default="0-31", help="such as 0-299, or 7,12")
    parser.add_argument("--keep", metavar="DIR", help="a new folder to keep the programs and the logs in")
    parser.add_argument("options", nargs="*", help="more options for `kbuild run`")
    arguments = parser.parse_args()
    programs = [generate(seed, arguments.eager) for seed in arguments.seeds]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(arguments.keep or scratch).absolute()
        folder.mkdir(exist_ok=True)
        statuses, raised, log = compare(programs, os.path.abspath(arguments.python), arguments.options, folder)
    for program, (status, detail) in zip(programs, statuses):
        if status != "agrees":
            print(f"{status}: seed {program.seed} ({', '.join(program.traits)}): {detail}")
    counts = Counter(status for status, _ in statuses)
    kernels = sum(int(one) + int(other) for one, other in re.findall(r"^kbuild: (\d+) built, (\d+) cached", log, re.M))
    traces = sum(int(count) for count in re.findall(r"; (\d+) of \d+ traces", log))
    totals = {"raise alike": raised, "kernels": kernels, "compiled traces": traces}
    print(json.dumps({**counts, **totals, "unfused graphs": log.count("runs unfused")}))
    return 1 if counts.keys() & _FAULTS or not counts["agrees"] else 0


sys.exit(main())
