"""Trains example models on seeded random data, and prints a line of JSON for each: its losses and its steps' seconds.

Nothing here knows of kbuild, or turns fusion on:

    python train.py transformer
    kbuild run --fuse -- python train.py transformer
"""

import argparse
import importlib
import json
import time

import mindspore as ms
import numpy as np

MODELS = (
    "perceptron",
    "convnet",
    "transformer",
    "lstm",
    "wide_deep",
    "decoder",
    "encoder",
    "resnet",
    "mobile",
    "custom",
)


def train(name, size, steps):
    ms.set_seed(0)
    model = importlib.import_module(name)
    step, arrays = model.make(np.random.default_rng(0), **model.SIZES[size])
    step.set_train()
    batch = [ms.Tensor(array) for array in arrays]
    losses, seconds = [], []
    for _ in range(steps):
        started = time.perf_counter()
        losses.append(float(step(*batch).asnumpy()))
        seconds.append(time.perf_counter() - started)
    return {"model": name, "losses": losses, "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--size", choices=("small", "realistic"), default="small")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    ms.set_context(mode=ms.GRAPH_MODE)
    for name in arguments.models:
        print(json.dumps(train(name, arguments.size, arguments.steps)), flush=True)


if __name__ == "__main__":
    main()
