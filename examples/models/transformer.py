"""One transformer block with causal attention, as a language model trained with AdamW."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

SIZES = {
    "small": {"batch": 2, "length": 9, "width": 24, "heads": 3, "vocabulary": 50},
    "realistic": {"batch": 16, "length": 128, "width": 256, "heads": 8, "vocabulary": 2000},
}


class Transformer(nn.Cell):
    def __init__(self, length, width, heads, vocabulary):
        super().__init__()
        self.heads, self.scale = heads, (width // heads) ** -0.5
        self.mask = ms.Tensor(np.triu(np.full((length, length), -1e9, np.float32), 1))
        self.embed = nn.Embedding(vocabulary, width)
        self.before_attention, self.before_feed = nn.LayerNorm((width,)), nn.LayerNorm((width,))
        self.query, self.value, self.merge = (nn.Dense(width, width) for _ in range(3))
        self.key = nn.Dense(width, width, has_bias=False)  # softmax would cancel a bias
        self.feed = nn.SequentialCell(nn.Dense(width, 4 * width), nn.GELU(), nn.Dense(4 * width, width))
        self.head = nn.Dense(width, vocabulary)

    def by_head(self, x):
        return x.reshape(x.shape[0], x.shape[1], self.heads, -1).transpose(0, 2, 1, 3)

    def attend(self, x):
        scores = ops.matmul(self.by_head(self.query(x)), self.by_head(self.key(x)).transpose(0, 1, 3, 2))
        mixed = ops.matmul(ops.softmax(scores * self.scale + self.mask), self.by_head(self.value(x)))
        return self.merge(mixed.transpose(0, 2, 1, 3).reshape(x.shape))

    def construct(self, tokens):
        x = self.embed(tokens)
        x = x + self.attend(self.before_attention(x))
        x = x + self.feed(self.before_feed(x))
        return self.head(x.reshape(-1, x.shape[2]))


def make(random, batch, length, width, heads, vocabulary):
    net = Transformer(length, width, heads, vocabulary)
    optimizer = nn.AdamWeightDecay(net.trainable_params(), 1e-3, weight_decay=0.01)
    text = random.integers(vocabulary, size=(batch, length + 1), dtype=np.int32)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), optimizer)
    return step, (text[:, :-1].copy(), text[:, 1:].flatten())
