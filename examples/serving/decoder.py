"""A decoder with GPT-2's layout, which keeps its keys and values in parameters. Its published weights are distilgpt2's.

Each call takes one token and its position, and gives the scores of the next one.
"""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

PUBLISHED = "distilbert/distilgpt2"
SIZES = {
    "small": {"vocabulary": 50, "positions": 8, "kept": 8, "width": 32, "heads": 2, "layers": 2},
    "realistic": {"vocabulary": 50257, "positions": 1024, "kept": 128, "width": 768, "heads": 12, "layers": 6},
}
NAMES = {
    "transformer.wte.weight": "words.embedding_table",
    "transformer.wpe.weight": "positions.embedding_table",
    "transformer.h.": "layers.",
    "transformer.ln_f": "norm",
    "attn.c_attn": "project",
    "attn.c_proj": "merge",
    "mlp.c_fc": "widen",
    "mlp.c_proj": "narrow",
    "ln_1": "first_norm",
    "ln_2": "second_norm",
    "norm.weight": "norm.gamma",
    "norm.bias": "norm.beta",
}
TURNED = ("project.weight", "merge.weight", "widen.weight", "narrow.weight")  # published as [inputs, outputs]


class Layer(nn.Cell):
    def __init__(self, kept, width, heads):
        super().__init__()
        self.heads, self.each = heads, width // heads
        self.project, self.merge = nn.Dense(width, 3 * width), nn.Dense(width, width)
        self.widen, self.narrow, self.gelu = nn.Dense(width, 4 * width), nn.Dense(4 * width, width), nn.GELU()
        self.first_norm, self.second_norm = (nn.LayerNorm((width,), epsilon=1e-5) for _ in range(2))
        self.keys, self.values = (ms.Parameter(ops.zeros((kept, heads, self.each)), requires_grad=False) for _ in "kv")

    def construct(self, x, position, mask):
        query, key, value = ops.split(self.project(self.first_norm(x)).reshape(1, -1, self.each), self.heads, 1)
        ops.scatter_update(self.keys, position, key)
        ops.scatter_update(self.values, position, value)
        weights = ops.softmax(ops.matmul(query.swapaxes(0, 1), self.keys.transpose(1, 2, 0)) * self.each**-0.5 + mask)
        x = x + self.merge(ops.matmul(weights, self.values.swapaxes(0, 1)).reshape(x.shape))
        return x + self.narrow(self.gelu(self.widen(self.second_norm(x))))


class Model(nn.Cell):
    def __init__(self, vocabulary, positions, kept, width, heads, layers):
        super().__init__()
        self.words, self.positions, self.kept = nn.Embedding(vocabulary, width), nn.Embedding(positions, width), kept
        self.layers = nn.CellList([Layer(kept, width, heads) for _ in range(layers)])
        self.norm = nn.LayerNorm((width,), epsilon=1e-5)

    def construct(self, token, position):
        x, mask = self.words(token) + self.positions(position), (ops.arange(self.kept) > position) * -1e9
        for layer in self.layers:
            x = layer(x, position, mask)
        return ops.matmul(self.norm(x), self.words.embedding_table.T)


def inputs(size):
    return [ms.Tensor([0], ms.int64) for _ in range(2)]


def requests(random, size):
    return ((random.integers(size["vocabulary"], size=1), np.array([position])) for position in range(4))
