"""Eager training that does not settle: `unsteady.py paths|sizes STEPS`. Prints its seconds, and its memory as it goes.

With `paths` each step takes its own way through the layers. With `sizes` each has its own length and its own scale.
"""

import json
import resource
import sys
import time
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

WIDTH, DEPTH, READINGS = 64, 12, 5
ACTIVATIONS = ops.relu, ops.tanh, ops.sigmoid, ops.sin
way, steps = sys.argv[1], int(sys.argv[2])
random = np.random.default_rng(0)
ms.set_seed(0)
layers = nn.CellList([nn.Dense(WIDTH, WIDTH) for _ in range(DEPTH)])


def loss_of(x, scale):
    for layer in layers:
        x = ACTIVATIONS[random.integers(len(ACTIVATIONS)) * (way == "paths")](layer(x))
    return x.square().mean() * scale


optimizer = nn.SGD(layers.trainable_params(), 1e-3)
gradient, memory, started = ms.value_and_grad(loss_of, None, optimizer.parameters), [], time.perf_counter()
for step in range(1, steps + 1):
    length = random.integers(2, 500) if way == "sizes" else 32
    loss, gradients = gradient(ms.Tensor(random.standard_normal((4, length, WIDTH), np.float32)), 1 + 1 / step)
    optimizer(gradients)
    last = float(loss)
    if step % (steps // READINGS) == 0:
        memory.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20)
print(json.dumps({"seconds": round(time.perf_counter() - started, 2), "MiB": memory, "loss": last}))
