"""A sentence encoder with BERT's layout, for any batch and length. Its published weights are all-MiniLM-L6-v2's."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

PUBLISHED = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = {
    "small": {"vocabulary": 50, "positions": 40, "width": 32, "heads": 2, "layers": 1},
    "realistic": {"vocabulary": 30522, "positions": 512, "width": 384, "heads": 12, "layers": 6},
}
# Parts of the published weights' names, and what stands for each here.
NAMES = {
    "embeddings.word_embeddings.weight": "words.embedding_table",
    "embeddings.position_embeddings.weight": "positions.embedding_table",
    "embeddings.token_type_embeddings.weight": "kinds.embedding_table",
    "encoder.layer.": "layers.",
    "attention.self.": "",
    "attention.output.dense": "merge",
    "attention.output.LayerNorm": "first_norm",
    "intermediate.dense": "widen",
    "output.dense": "narrow",
    "output.LayerNorm": "second_norm",
    "embeddings.LayerNorm": "norm",
    "norm.weight": "norm.gamma",
    "norm.bias": "norm.beta",
}


class Layer(nn.Cell):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.each = heads, width // heads
        self.query, self.key, self.value, self.merge = (nn.Dense(width, width) for _ in range(4))
        self.widen, self.narrow, self.gelu = nn.Dense(width, 4 * width), nn.Dense(4 * width, width), nn.GELU(False)
        self.first_norm, self.second_norm = (nn.LayerNorm((width,), epsilon=1e-12) for _ in range(2))

    def by_head(self, x):
        return x.reshape(x.shape[0], x.shape[1], self.heads, self.each).transpose(0, 2, 1, 3)

    def construct(self, x, mask):
        scores = ops.matmul(self.by_head(self.query(x)), self.by_head(self.key(x)).swapaxes(2, 3))
        mixed = ops.matmul(ops.softmax(scores * self.each**-0.5 + mask), self.by_head(self.value(x)))
        x = self.first_norm(x + self.merge(mixed.swapaxes(1, 2).reshape(x.shape)))
        return self.second_norm(x + self.narrow(self.gelu(self.widen(x))))


class Model(nn.Cell):
    def __init__(self, vocabulary, positions, width, heads, layers):
        super().__init__()
        self.words, self.positions, self.kinds = (nn.Embedding(n, width) for n in (vocabulary, positions, 2))
        self.norm = nn.LayerNorm((width,), epsilon=1e-12)
        self.layers = nn.CellList([Layer(width, heads) for _ in range(layers)])

    def construct(self, tokens, mask):
        x = self.words(tokens) + self.positions(ops.arange(tokens.shape[1])) + self.kinds(ops.zeros_like(tokens))
        x, hidden = self.norm(x), (1 - mask.astype(ms.float32))[:, None, None, :] * -1e9
        for layer in self.layers:
            x = layer(x, hidden)
        return x


def inputs(size):
    return [ms.Tensor(shape=[None, None], dtype=ms.int64) for _ in range(2)]


def requests(random, size):
    for batch, length in ((1, 7), (3, 20), (2, 1)):
        mask = np.arange(length) < random.integers(1, length + 1, (batch, 1))
        yield random.integers(size["vocabulary"], size=(batch, length)), mask.astype(np.int64)
