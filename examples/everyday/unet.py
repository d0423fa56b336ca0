"""A U-Net of three levels that finds a mask. It grows one level by resizing, and one by a transposed convolution."""

import numpy as np
from mindspore import nn, ops
from training import step_of

SIZES = {"small": {"batch": 2, "side": 8, "channels": 3}, "realistic": {"batch": 4, "side": 64, "channels": 16}}


def block(before, after):
    layers = [nn.Conv2d(before, after, 3), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.SequentialCell(*layers, nn.Conv2d(after, after, 3), nn.BatchNorm2d(after), nn.ReLU())


class UNet(nn.Cell):
    def __init__(self, channels):
        super().__init__()
        self.top, self.middle = block(3, channels), block(channels, 2 * channels)
        self.bottom, self.pool = block(2 * channels, 4 * channels), nn.MaxPool2d(2, 2)
        self.up_middle, self.up_top = block(6 * channels, 2 * channels), block(2 * channels, channels)
        self.grow, self.mask = nn.Conv2dTranspose(2 * channels, channels, 2, 2), nn.Conv2d(channels, 1, 1)

    def construct(self, x):
        top = self.top(x)
        middle = self.middle(self.pool(top))
        x = ops.interpolate(self.bottom(self.pool(middle)), middle.shape[2:], mode="bilinear")
        x = self.up_middle(ops.cat((x, middle), 1))
        return self.mask(self.up_top(ops.cat((self.grow(x), top), 1)))


def make(random, batch, side, channels):
    net, loss = UNet(channels).set_train(), nn.BCEWithLogitsLoss()

    def loss_of(images, masks):
        return loss(net(images), masks)

    images = random.standard_normal((batch, 3, side, side), np.float32)
    return step_of(loss_of, nn.Adam(net.trainable_params(), 1e-3)), (images, (images[:, :1] > 0).astype(np.float32))
