"""A decoder of several layers, with RMS norm, rotary positions and a gated feed-forward part, trained with AdamW."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

SIZES = {
    "small": {"batch": 2, "length": 7, "width": 16, "heads": 2, "layers": 2, "vocabulary": 40},
    "realistic": {"batch": 4, "length": 128, "width": 192, "heads": 6, "layers": 4, "vocabulary": 1000},
}


class RmsNorm(nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.gain = ms.Parameter(np.ones(width, np.float32))

    def construct(self, x):
        return x * ops.rsqrt(ops.square(x).mean(-1, keep_dims=True) + 1e-6) * self.gain


class Layer(nn.Cell):
    def __init__(self, length, width, heads):
        super().__init__()
        self.width, self.heads, self.half = width, heads, width // heads // 2
        angles = np.outer(np.arange(length), 10_000 ** -(np.arange(self.half) / self.half))
        self.cos, self.sin = (ms.Tensor(np.tile(wave(angles), 2), ms.float32) for wave in (np.cos, np.sin))
        self.future = ms.Tensor(np.triu(np.ones((length, length), bool), 1))
        self.before_attention, self.before_feed = RmsNorm(width), RmsNorm(width)
        self.project, self.merge = nn.Dense(width, 3 * width, has_bias=False), nn.Dense(width, width, has_bias=False)
        self.gate, self.up = (nn.Dense(width, 3 * width, has_bias=False) for _ in range(2))
        self.down = nn.Dense(3 * width, width, has_bias=False)

    def by_head(self, x):
        return x.reshape(x.shape[0], x.shape[1], self.heads, -1).transpose(0, 2, 1, 3)

    def rotate(self, x):
        return x * self.cos + ops.cat((-x[..., self.half :], x[..., : self.half]), -1) * self.sin

    def attend(self, x):
        query, key, value = ops.split(self.project(x), self.width, -1)
        query, key = self.rotate(self.by_head(query)), self.rotate(self.by_head(key))
        scores = ops.matmul(query, key.transpose(0, 1, 3, 2)) * (2 * self.half) ** -0.5
        mixed = ops.matmul(ops.softmax(scores.masked_fill(self.future, -1e9)), self.by_head(value))
        return self.merge(mixed.transpose(0, 2, 1, 3).reshape(x.shape))

    def construct(self, x):
        x = x + self.attend(self.before_attention(x))
        normal = self.before_feed(x)
        return x + self.down(ops.silu(self.gate(normal)) * self.up(normal))


class Decoder(nn.Cell):
    def __init__(self, length, width, heads, layers, vocabulary):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.SequentialCell(*(Layer(length, width, heads) for _ in range(layers)), RmsNorm(width))
        self.head = nn.Dense(width, vocabulary, has_bias=False)

    def construct(self, tokens):
        x = self.layers(self.embed(tokens))
        return self.head(x.reshape(-1, x.shape[2]))


def make(random, batch, length, width, heads, layers, vocabulary):
    net = Decoder(length, width, heads, layers, vocabulary)
    optimizer = nn.AdamWeightDecay(net.trainable_params(), 3e-4, weight_decay=0.01)
    text = random.integers(vocabulary, size=(batch, length + 1), dtype=np.int32)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), optimizer)
    return step, (text[:, :-1].copy(), text[:, 1:].flatten())
