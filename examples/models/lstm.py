"""An LSTM that predicts a value from a sequence, trained with RMSProp.

Its gates are written out, because `nn.LSTM` is a single op on the CPU and leaves nothing to fuse.
"""

import numpy as np
from mindspore import nn, ops

SIZES = {
    "small": {"batch": 5, "length": 3, "features": 7, "width": 12},
    "realistic": {"batch": 128, "length": 16, "features": 128, "width": 256},
}


class Lstm(nn.Cell):
    def __init__(self, features, width):
        super().__init__()
        self.width = width
        self.from_input, self.from_state = nn.Dense(features, 4 * width), nn.Dense(width, 4 * width, has_bias=False)
        self.head = nn.Dense(width, 1)

    def construct(self, sequence):
        state = memory = ops.zeros((sequence.shape[1], self.width), sequence.dtype)
        for x in ops.unstack(sequence):
            write, keep, update, read = ops.split(self.from_input(x) + self.from_state(state), self.width, 1)
            memory = ops.sigmoid(keep + 1) * memory + ops.sigmoid(write) * ops.tanh(update)
            state = ops.sigmoid(read) * ops.tanh(memory)
        return self.head(state)


def make(random, batch, length, features, width):
    net = Lstm(features, width)
    sequence = random.standard_normal((length, batch, features), np.float32)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.RMSProp(net.trainable_params(), 1e-3))
    return step, (sequence, sequence[-2:, :, :1].sum(0))
