"""A seeded sample of real descriptions, rewritten for this host's CPU, that AKG builds within ten seconds each."""

import argparse
import json
import os
import random
import subprocess
import sys
from pathlib import Path

from kbuild.backends.base import Job
from kbuild.backends.external import document_for
from kbuild.description import parse

KBUILD = (sys.executable, "-m", "kbuild")


def sample_arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder of descriptions")
    parser.add_argument(
        "--mindspore", required=True, type=os.path.abspath, metavar="PYTHON", help="a Python that has MindSpore"
    )
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--akg-cache", type=Path, default=Path("build/akg-cache"), help="keeps the sample's AKG kernels"
    )
    return parser


def write_sample(arguments, folder, verified=False):
    """Writes the sample into `folder`. With `verified`, AKG's kernel must also be right."""
    paths = sorted(arguments.corpus.rglob("*.info"))
    random.Random(arguments.seed).shuffle(paths)
    static = (description for description in (parse(path.read_bytes()) for path in paths) if not description.dynamic)
    folder.mkdir()
    kept = left_out = 0
    while kept < arguments.count:
        batch = []
        for _, description in zip(range(arguments.count - kept), static):
            batch.append(folder / f"{description.name}.info")
            batch[-1].write_text(json.dumps(document_for(Job(description, retarget=True))))
        if not batch:
            sys.exit(f"the corpus has only {kept} such descriptions")
        options = [
            "--backend=akg",
            "--timeout=10",
            "--json",
            "--cache-dir",
            arguments.akg_cache,
            *["--verify"] * verified,
        ]
        done = subprocess.run(
            [*KBUILD, "build", *batch, "-o", folder.with_name("screened"), *options], capture_output=True
        )
        for kernel in json.loads(done.stdout)["kernels"]:
            if kernel["status"] == "failed" or (verified and kernel["verdict"] != "verified"):
                Path(kernel["source"]).unlink()
                left_out += 1
            else:
                kept += 1
    print(f"{kept} descriptions; {left_out} more were left out for AKG's sake")
    return sorted(folder.iterdir())
