"""A regression whose inputs pass through an `ops.Custom` op written in Python. Only AKG builds such an op."""

import numpy as np
from mindspore import nn, ops

SIZES = {"small": {"batch": 8, "features": 16}, "realistic": {"batch": 1024, "features": 512}}


@ops.kernel
def cubic(x):
    y = output_tensor(x.shape, x.dtype)  # noqa: F821 - a word of the kernel language
    for row in range(x.shape[0]):
        for column in range(x.shape[1]):
            y[row, column] = x[row, column] * x[row, column] * x[row, column] + x[row, column]
    return y


class Regression(nn.Cell):
    def __init__(self, features):
        super().__init__()
        self.cubic = ops.Custom(cubic, func_type="hybrid")
        self.layers = nn.SequentialCell(nn.Dense(features, features), nn.Sigmoid(), nn.Dense(features, 1))

    def construct(self, x):
        return self.layers(ops.stop_gradient(self.cubic(x)))


def make(random, batch, features):
    net = Regression(features)
    x = random.standard_normal((batch, features), np.float32)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params(), 0.002))
    return step, (x, x[:, :1].copy())
