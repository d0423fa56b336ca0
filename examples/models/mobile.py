"""A network of inverted residual blocks, whose convolutions are depthwise or 1x1, trained on a small batch with SGD."""

import numpy as np
from mindspore import nn

SIZES = {
    "small": {"batch": 4, "side": 16, "stages": ((4, 1), (6, 2))},
    "realistic": {"batch": 4, "side": 96, "stages": ((16, 1), (24, 2), (24, 1), (32, 2), (32, 1), (64, 2), (64, 1))},
}
CLASSES, EXPANSION = 10, 4


def normed(before, after, window, stride=1, group=1):
    convolution = nn.Conv2d(before, after, window, stride, pad_mode="pad", padding=window // 2, group=group)
    return [convolution, nn.BatchNorm2d(after)]


class Block(nn.Cell):
    def __init__(self, before, after, stride):
        super().__init__()
        wide, self.is_residual = EXPANSION * before, stride == 1 and before == after
        self.branch = nn.SequentialCell(
            *normed(before, wide, 1),
            nn.ReLU6(),
            *normed(wide, wide, 3, stride, wide),
            nn.ReLU6(),
            *normed(wide, after, 1),
        )

    def construct(self, x):
        return x + self.branch(x) if self.is_residual else self.branch(x)


class Mobile(nn.Cell):
    def __init__(self, stages):
        super().__init__()
        before = stages[0][0]
        layers = [*normed(3, before, 3, 2), nn.HSwish()]
        for after, stride in stages:
            layers.append(Block(before, after, stride))
            before = after
        self.layers, self.head = nn.SequentialCell(layers), nn.Dense(before, CLASSES)

    def construct(self, images):
        return self.head(self.layers(images).mean((2, 3)))


def make(random, batch, side, stages):
    net = Mobile(stages)
    optimizer = nn.SGD(net.trainable_params(), 0.002, momentum=0.9)
    images = random.standard_normal((batch, 3, side, side), np.float32)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), optimizer)
    return step, (images, random.integers(CLASSES, size=batch, dtype=np.int32))
