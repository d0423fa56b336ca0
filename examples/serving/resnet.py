"""ResNet-18, for any batch. Its published weights are timm's."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

PUBLISHED = "timm/resnet18.a1_in1k"
SIZES = {"small": {"side": 16, "width": 4, "classes": 5}, "realistic": {"side": 224, "width": 64, "classes": 1000}}
NAMES = {"running_mean": "moving_mean", "running_var": "moving_variance"}
for norm in ("bn1", "bn2", "downsample.1"):
    NAMES |= {f"{norm}.weight": f"{norm}.gamma", f"{norm}.bias": f"{norm}.beta"}


def convolution(before, after, window, stride=1, groups=1):
    return nn.Conv2d(before, after, window, stride, "pad", window // 2, group=groups, weight_init="he_normal")


class Block(nn.Cell):
    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1, self.bn1 = convolution(before, after, 3, stride), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = convolution(after, after, 3), nn.BatchNorm2d(after)
        shortcut = [convolution(before, after, 1, stride), nn.BatchNorm2d(after)] if stride > 1 else []
        self.downsample = nn.SequentialCell(shortcut)

    def construct(self, x):
        return ops.relu(self.bn2(self.conv2(ops.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class Model(nn.Cell):
    def __init__(self, side, width, classes):
        super().__init__()
        self.conv1, self.bn1, self.pool = convolution(3, width, 7, 2), nn.BatchNorm2d(width), nn.MaxPool2d(3, 2)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.SequentialCell(Block(width << max(0, n - 1), width << n, 1 + (n > 0)), Block(width << n, width << n, 1))
            for n in range(4)
        )
        self.fc = nn.Dense(8 * width, classes)

    def construct(self, images):
        x = self.pool(ops.pad(ops.relu(self.bn1(self.conv1(images))), (1, 1, 1, 1)))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def inputs(size):
    return [ms.Tensor(shape=[None, 3, size["side"], size["side"]], dtype=ms.float32)]


def requests(random, size):
    return ([random.standard_normal((batch, 3, size["side"], size["side"]), np.float32)] for batch in (1, 3))
