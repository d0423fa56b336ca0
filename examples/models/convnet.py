"""A residual convolutional net with batch norm, trained with momentum."""

import numpy as np
from mindspore import nn, ops

SIZES = {"small": {"batch": 4, "side": 12, "channels": 6}, "realistic": {"batch": 32, "side": 32, "channels": 32}}
CLASSES = 10


class ConvNet(nn.Cell):
    def __init__(self, channels):
        super().__init__()
        self.stem = nn.SequentialCell(nn.Conv2d(3, channels, 3), nn.BatchNorm2d(channels), nn.ReLU())
        self.branch = nn.SequentialCell(nn.Conv2d(channels, channels, 3), nn.BatchNorm2d(channels))
        self.reduce = nn.SequentialCell(
            nn.MaxPool2d(2, 2), nn.Conv2d(channels, 2 * channels, 3), nn.BatchNorm2d(2 * channels), nn.ReLU()
        )
        self.head = nn.Dense(2 * channels, CLASSES)

    def construct(self, images):
        x = self.stem(images)
        x = ops.relu(x + self.branch(x))
        return self.head(self.reduce(x).mean((2, 3)))


def make(random, batch, side, channels):
    net = ConvNet(channels)
    with_loss = nn.WithLossCell(net, nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean"))
    optimizer = nn.Momentum(net.trainable_params(), 0.02, 0.9, weight_decay=1e-4)
    images = random.standard_normal((batch, 3, side, side), np.float32)
    return nn.TrainOneStepCell(with_loss, optimizer), (images, random.integers(CLASSES, size=batch, dtype=np.int32))
