"""MobileNetV2, for any batch, with seeded random weights."""

from mindspore import nn
from resnet import convolution, inputs, requests

__all__ = ["SIZES", "Model", "inputs", "requests"]
# For each stage: how far it widens, its channels, its blocks, and its first stride.
_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
SIZES = {"small": {"side": 12, "stages": _STAGES[:2]}, "realistic": {"side": 224, "stages": _STAGES}}


def layer(before, after, window=1, stride=1, groups=1):
    return [convolution(before, after, window, stride, groups), nn.BatchNorm2d(after), nn.ReLU6()]


class Block(nn.Cell):
    def __init__(self, before, after, widening, stride):
        super().__init__()
        wide, self.keeps_input = before * widening, stride == 1 and before == after
        widen = layer(before, wide) if widening > 1 else []
        self.layers = nn.SequentialCell(*widen, *layer(wide, wide, 3, stride, wide), *layer(wide, after)[:2])

    def construct(self, x):
        return x + self.layers(x) if self.keeps_input else self.layers(x)


class Model(nn.Cell):
    def __init__(self, side, stages):
        super().__init__()
        layers, before = layer(3, 32, 3, 2), 32
        for widening, after, count, stride in stages:
            for number in range(count):
                layers.append(Block(before, after, widening, 1 if number else stride))
                before = after
        self.features, self.head = nn.SequentialCell(*layers, *layer(before, 4 * before)), nn.Dense(4 * before, 1000)

    def construct(self, images):
        return self.head(self.features(images).mean((2, 3)))
