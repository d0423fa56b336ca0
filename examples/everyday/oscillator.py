"""A network that learns to solve u'' = -u, from its own second derivative."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from training import step_of

SIZES = {"small": {"points": 9, "width": 8}, "realistic": {"points": 4096, "width": 64}}


def make(random, points, width):
    hidden = [layer for _ in range(3) for layer in (nn.Dense(width, width), nn.Tanh())]
    net = nn.SequentialCell(nn.Dense(1, width), nn.Tanh(), *hidden, nn.Dense(width, 1))
    curvature = ms.grad(ms.grad(net))

    def loss_of(x, ends):
        return ops.square(curvature(x) + net(x)).mean() + ops.square(net(ends) - ops.sin(ends)).mean()

    data = random.random((points, 1), np.float32) * 3, np.array([[0], [3]], np.float32)
    return step_of(loss_of, nn.Adam(net.trainable_params(), 1e-3)), data
