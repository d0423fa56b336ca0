"""A residual network of three stages with batch norm, trained with momentum."""

import numpy as np
from mindspore import nn, ops

SIZES = {
    "small": {"batch": 4, "side": 12, "channels": 4, "blocks": 1},
    "realistic": {"batch": 16, "side": 32, "channels": 32, "blocks": 2},
}
CLASSES = 10


def normed(before, after, window, stride=1):
    convolution = nn.Conv2d(before, after, window, stride, pad_mode="pad", padding=window // 2)
    return nn.SequentialCell(convolution, nn.BatchNorm2d(after))


class Block(nn.Cell):
    def __init__(self, before, after, stride):
        super().__init__()
        self.branch = nn.SequentialCell(normed(before, after, 3, stride), nn.ReLU(), normed(after, after, 3))
        self.shortcut = nn.Identity() if stride == 1 else normed(before, after, 1, stride)

    def construct(self, x):
        return ops.relu(self.branch(x) + self.shortcut(x))


class ResNet(nn.Cell):
    def __init__(self, channels, blocks):
        super().__init__()
        layers, before = [normed(3, channels, 3), nn.ReLU()], channels
        for after in np.repeat([channels, 2 * channels, 4 * channels], blocks).tolist():
            layers.append(Block(before, after, after // before))
            before = after
        self.layers, self.head = nn.SequentialCell(layers), nn.Dense(before, CLASSES)

    def construct(self, images):
        return self.head(self.layers(images).mean((2, 3)))


def make(random, batch, side, channels, blocks):
    net = ResNet(channels, blocks)
    optimizer = nn.Momentum(net.trainable_params(), 0.002, 0.9, use_nesterov=True)
    images = random.standard_normal((batch, 3, side, side), np.float32)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), optimizer)
    return step, (images, random.integers(CLASSES, size=batch, dtype=np.int32))
