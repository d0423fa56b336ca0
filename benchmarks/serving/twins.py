"""The example image models in PyTorch, so that ONNX Runtime gets them as its users would."""

import itertools

import numpy as np
import torch
from torch import nn

_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


def layer(before, after, window, stride=1, groups=1):
    return [nn.Conv2d(before, after, window, stride, window // 2, groups=groups, bias=False), nn.BatchNorm2d(after)]


class Residual(nn.Module):
    def __init__(self, layers, shortcut=()):
        super().__init__()
        self.layers, self.shortcut = nn.Sequential(*layers), nn.Sequential(*shortcut)

    def forward(self, x):
        return self.layers(x) + self.shortcut(x)


def resnet():
    yield from (*layer(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    for before, after in itertools.pairwise(widths):
        layers = [*layer(before, after, 3, after // before), nn.ReLU(), *layer(after, after, 3)]
        yield from (Residual(layers, layer(before, after, 1, 2) if after > before else ()), nn.ReLU())
    yield from (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))


def mobile():
    yield from (*layer(3, before := 32, 3, 2), nn.ReLU6())
    for widening, after, count, first_stride in _STAGES:
        for stride in (first_stride, *[1] * (count - 1)):
            wide = before * widening
            layers = [*layer(before, wide, 1), nn.ReLU6()] if widening > 1 else []
            layers += [*layer(wide, wide, 3, stride, wide), nn.ReLU6(), *layer(wide, after, 1)]
            yield from [Residual(layers)] if stride == 1 and before == after else layers
            before = after
    yield from (*layer(before, 1280, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000))


def with_weights(layers, path):
    """`path` has the MindSpore model's parameters in order: for a BatchNorm, its mean, variance, scale and shift."""
    net, stored = nn.Sequential(*layers).eval(), np.load(path)
    arrays = (stored[f"weight{n}"] for n in range(len(stored)))
    for module in net.modules():
        for name in ("running_mean", "running_var", "weight", "bias"):
            if getattr(module, name, None) is not None:
                getattr(module, name).data.copy_(torch.from_numpy(next(arrays)))
    return net
