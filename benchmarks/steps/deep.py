"""Trains a narrow transformer of so many layers for three steps. Prints the first's seconds and the last's loss."""

import json
import sys
import time

import mindspore as ms
import numpy as np
from mindspore import nn, ops

BATCH, LENGTH, WIDTH, HEADS = 2, 16, 32, 4


class Layer(nn.Cell):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_feed = nn.LayerNorm((WIDTH,)), nn.LayerNorm((WIDTH,))
        self.query, self.key, self.value, self.merge = (nn.Dense(WIDTH, WIDTH) for _ in range(4))
        self.feed = nn.SequentialCell(nn.Dense(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dense(4 * WIDTH, WIDTH))

    def by_head(self, x):
        return x.reshape(BATCH, LENGTH, HEADS, -1).transpose(0, 2, 1, 3)

    def construct(self, x):
        normal = self.before_attention(x)
        scores = ops.matmul(self.by_head(self.query(normal)), self.by_head(self.key(normal)).transpose(0, 1, 3, 2))
        mixed = ops.matmul(ops.softmax(scores * (HEADS / WIDTH) ** 0.5), self.by_head(self.value(normal)))
        x = x + self.merge(mixed.transpose(0, 2, 1, 3).reshape(x.shape))
        return x + self.feed(self.before_feed(x))


ms.set_context(mode=ms.GRAPH_MODE)
ms.set_seed(0)
net = nn.SequentialCell([Layer() for _ in range(int(sys.argv[1]))])
step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.AdamWeightDecay(net.trainable_params(), 1e-4))
batch = [ms.Tensor(x) for x in np.random.default_rng(0).standard_normal((2, BATCH, LENGTH, WIDTH), np.float32)]
started = time.perf_counter()
step.set_train()(*batch).asnumpy()
first = time.perf_counter() - started
print(json.dumps({"first": first, "loss": [float(step(*batch)) for _ in range(2)][-1]}))
