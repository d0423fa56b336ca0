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
from lengths import lengths

MODELS = ("digits", "bert", "tagger", "unet", "oscillator")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("models", nargs="+", choices=MODELS)
parser.add_argument("--size", choices=("small", "realistic"), default="small")
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--jit", action="store_true")
parser.add_argument("--lengths", action="store_true", help="for bert: cut each batch to a length of its own")
arguments = parser.parse_args()
for name in arguments.models:
    ms.set_seed(1)
    model = importlib.import_module(name)
    step, arrays = model.make(np.random.default_rng(0), **model.SIZES[arguments.size])
    step = ms.jit(step) if arguments.jit else step
    losses, seconds = [], []
    for length in lengths(arrays[0].shape[-1], arguments.steps) if arguments.lengths else [None] * arguments.steps:
        batch = [ms.Tensor(arrays[0][..., :length].copy()), *map(ms.Tensor, arrays[1:])]
        started = time.perf_counter()
        losses.append(float(step(*batch).asnumpy()))
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"model": name, "losses": losses, "seconds": seconds}), flush=True)
