"""A BERT that classifies padded sequences, with dropout, a schedule, weight decay and clipping."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

SIZES = {
    "small": {"batch": 2, "length": 7, "width": 16, "heads": 2, "layers": 1, "vocabulary": 50},
    "realistic": {"batch": 16, "length": 64, "width": 256, "heads": 4, "layers": 4, "vocabulary": 8000},
}


class Layer(nn.Cell):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.scale = heads, (width // heads) ** -0.5
        self.query, self.key, self.value, self.merge = (nn.Dense(width, width) for _ in range(4))
        self.feed = nn.SequentialCell(nn.Dense(width, 4 * width), nn.GELU(False), nn.Dense(4 * width, width))
        self.after_attention, self.after_feed = nn.LayerNorm((width,)), nn.LayerNorm((width,))
        self.drop = nn.Dropout(p=0.1)

    def by_head(self, x):
        return x.reshape(x.shape[0], x.shape[1], self.heads, -1).transpose(0, 2, 1, 3)

    def construct(self, x, mask):
        scores = ops.matmul(self.by_head(self.query(x)), self.by_head(self.key(x)).swapaxes(2, 3))
        mixed = ops.matmul(self.drop(ops.softmax(scores * self.scale + mask)), self.by_head(self.value(x)))
        x = self.after_attention(x + self.drop(self.merge(mixed.swapaxes(1, 2).reshape(x.shape))))
        return self.after_feed(x + self.drop(self.feed(x)))


class Bert(nn.Cell):
    def __init__(self, width, heads, layers, vocabulary):
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(512, width)
        self.norm = nn.SequentialCell(nn.LayerNorm((width,)), nn.Dropout(p=0.1))
        self.layers = nn.CellList([Layer(width, heads) for _ in range(layers)])
        self.head = nn.SequentialCell(nn.Dense(width, width), nn.Tanh(), nn.Dense(width, 2))

    def construct(self, tokens):
        x = self.norm(self.words(tokens) + self.positions(ops.arange(tokens.shape[1])))
        mask = (tokens == 0).astype(ms.float32)[:, None, None, :] * -1e4
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x[:, 0])


def make(random, batch, length, width, heads, layers, vocabulary):
    net, loss = Bert(width, heads, layers, vocabulary).set_train(), nn.CrossEntropyLoss()
    optimizer = nn.AdamWeightDecay(net.trainable_params(), nn.CosineDecayLR(1e-5, 1e-4, 1000), weight_decay=0.01)

    def loss_of(tokens, labels):
        return loss(net(tokens), labels)

    gradient = ms.value_and_grad(loss_of, None, optimizer.parameters)

    def step(tokens, labels):
        value, gradients = gradient(tokens, labels)
        optimizer(ops.clip_by_global_norm(gradients, 1.0))
        return value

    tokens = random.integers(1, vocabulary, size=(batch, length), dtype=np.int32)
    tokens[np.arange(length) >= random.integers(length // 2, length + 1, size=(batch, 1))] = 0
    return step, (tokens, random.integers(2, size=batch, dtype=np.int32))
