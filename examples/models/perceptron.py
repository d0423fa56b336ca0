"""A perceptron with two hidden layers, trained with Adam."""

import numpy as np
from mindspore import nn

SIZES = {
    "small": {"batch": 16, "features": 20, "width": 32},
    "realistic": {"batch": 512, "features": 784, "width": 1024},
}
CLASSES = 10


def make(random, batch, features, width):
    net = nn.SequentialCell(
        nn.Dense(features, width), nn.GELU(), nn.Dense(width, width), nn.Tanh(), nn.Dense(width, CLASSES)
    )
    with_loss = nn.WithLossCell(net, nn.CrossEntropyLoss())
    data = random.standard_normal((batch, features), np.float32), random.integers(CLASSES, size=batch, dtype=np.int32)
    return nn.TrainOneStepCell(with_loss, nn.Adam(net.trainable_params(), 1e-3)), data
