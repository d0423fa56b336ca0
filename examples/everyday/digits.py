"""A first model: a perceptron on small grey images, trained with SGD."""

import numpy as np
from mindspore import nn
from training import step_of

SIZES = {"small": {"batch": 8, "side": 6, "width": 16}, "realistic": {"batch": 64, "side": 28, "width": 512}}


def make(random, batch, side, width):
    net = nn.SequentialCell(
        nn.Flatten(), nn.Dense(side * side, width), nn.ReLU(), nn.Dense(width, width), nn.ReLU(), nn.Dense(width, 10)
    )
    loss = nn.CrossEntropyLoss()

    def loss_of(images, labels):
        return loss(net(images), labels)

    data = random.random((batch, 1, side, side), np.float32), random.integers(10, size=batch, dtype=np.int32)
    return step_of(loss_of, nn.SGD(net.trainable_params(), 1e-2)), data
