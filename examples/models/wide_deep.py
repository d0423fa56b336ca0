"""A wide-and-deep model of clicks: FTRL trains its wide part, and Adam its deep part."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

SIZES = {
    "small": {"batch": 12, "fields": 5, "vocabulary": 60, "embedding": 6, "width": 20},
    "realistic": {"batch": 1024, "fields": 39, "vocabulary": 50_000, "embedding": 16, "width": 512},
}


class WideAndDeep(nn.Cell):
    def __init__(self, fields, vocabulary, embedding, width):
        super().__init__()
        self.wide, self.embed = nn.Embedding(vocabulary, 1), nn.Embedding(vocabulary, embedding)
        self.deep = nn.SequentialCell(
            nn.Dense(fields * embedding, width), nn.ReLU(), nn.Dense(width, width), nn.ReLU(), nn.Dense(width, 1)
        )

    def construct(self, ids, weights, clicks):
        weights = weights.expand_dims(2)
        embedded = self.embed(ids) * weights
        logits = (self.wide(ids) * weights).sum(1) + self.deep(embedded.reshape(ids.shape[0], -1))
        log_loss = ops.relu(logits) - logits * clicks + ops.log(1 + ops.exp(-ops.abs(logits)))
        return log_loss.mean() + 1e-4 * ops.square(embedded).sum()


class Step(nn.Cell):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.wide = nn.FTRL(net.wide.trainable_params(), learning_rate=0.05, l1=1e-8, l2=1e-8)
        self.deep = nn.Adam([*net.embed.trainable_params(), *net.deep.trainable_params()], 1e-3)
        self.differentiate = ms.value_and_grad(net, None, self.wide.parameters + self.deep.parameters)

    def construct(self, ids, weights, clicks):
        loss, gradients = self.differentiate(ids, weights, clicks)
        self.wide(gradients[:1])
        self.deep(gradients[1:])
        return loss


def make(random, batch, fields, vocabulary, embedding, width):
    ids = random.integers(vocabulary, size=(batch, fields), dtype=np.int32)
    clicks = random.integers(2, size=(batch, 1)).astype(np.float32)
    step = Step(WideAndDeep(fields, vocabulary, embedding, width))
    return step, (ids, random.random((batch, fields), np.float32), clicks)
