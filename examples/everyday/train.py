"""Trains everyday models on seeded random data, and prints a line of JSON for each: its losses and its steps' seconds.

Each is a plain eager script, and `--jit` puts `mindspore.jit` on its step:

    python train.py bert
    kbuild run --fuse -- python train.py bert
"""

import argparse
import importlib
import json
import time

import mindspore as ms
import numpy as np

MODELS = ("digits", "bert", "tagger", "unet", "oscillator")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("models", nargs="+", choices=MODELS)
parser.add_argument("--size", choices=("small", "realistic"), default="small")
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--jit", action="store_true")
arguments = parser.parse_args()
for name in arguments.models:
    ms.set_seed(1)
    model = importlib.import_module(name)
    step, arrays = model.make(np.random.default_rng(0), **model.SIZES[arguments.size])
    step = ms.jit(step) if arguments.jit else step
    batch, losses, seconds = [ms.Tensor(array) for array in arrays], [], []
    for _ in range(arguments.steps):
        started = time.perf_counter()
        losses.append(float(step(*batch).asnumpy()))
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"model": name, "losses": losses, "seconds": seconds}), flush=True)
