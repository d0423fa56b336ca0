"""An encoder of several layers that classifies padded sequences. It only infers: its "loss" is its mean top score."""

import numpy as np
from mindspore import nn, ops

SIZES = {
    "small": {"batch": 2, "length": 9, "width": 24, "heads": 3, "layers": 2, "vocabulary": 50},
    "realistic": {"batch": 4, "length": 128, "width": 256, "heads": 4, "layers": 4, "vocabulary": 8000},
}
CLASSES = 4


class Layer(nn.Cell):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.scale = heads, (width // heads) ** -0.5
        self.query, self.key, self.value, self.merge = (nn.Dense(width, width) for _ in range(4))
        self.feed = nn.SequentialCell(nn.Dense(width, 4 * width), nn.GELU(False), nn.Dense(4 * width, width))
        self.after_attention, self.after_feed = nn.LayerNorm((width,)), nn.LayerNorm((width,))

    def by_head(self, x):
        return x.reshape(x.shape[0], x.shape[1], self.heads, -1).transpose(0, 2, 1, 3)

    def construct(self, x, mask):
        scores = ops.matmul(self.by_head(self.query(x)), self.by_head(self.key(x)).transpose(0, 1, 3, 2))
        mixed = ops.matmul(ops.softmax(scores * self.scale + mask), self.by_head(self.value(x)))
        x = self.after_attention(x + self.merge(mixed.transpose(0, 2, 1, 3).reshape(x.shape)))
        return self.after_feed(x + self.feed(x))


class Encoder(nn.Cell):
    def __init__(self, length, width, heads, layers, vocabulary):
        super().__init__()
        self.embed, self.position = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.norm = nn.LayerNorm((width,))
        self.layers = nn.CellList([Layer(width, heads) for _ in range(layers)])
        self.head = nn.SequentialCell(nn.Dense(width, width), nn.Tanh(), nn.Dense(width, CLASSES))

    def construct(self, tokens, is_token):
        x = self.norm(self.embed(tokens) + self.position.embedding_table)
        mask = (1 - is_token[:, None, None, :]) * -1e4
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x[:, 0]).max(1).mean()


def make(random, batch, length, width, heads, layers, vocabulary):
    tokens = random.integers(vocabulary, size=(batch, length), dtype=np.int32)
    is_token = np.arange(length) < random.integers(length // 2, length + 1, size=(batch, 1))
    return Encoder(length, width, heads, layers, vocabulary), (tokens, is_token.astype(np.float32))
