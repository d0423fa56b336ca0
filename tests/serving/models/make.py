"""Exports the models in this folder. Run it there, with a Python that has MindSpore."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops


class Tagger(nn.Cell):
    def __init__(self):
        super().__init__()
        self.words = ms.Parameter(np.arange(40, dtype=np.float32).reshape(10, 4) / 8, "words")
        self.weights = ms.Parameter(np.arange(12, dtype=np.float32).reshape(4, 3) - 5, "weights")

    def construct(self, tokens, scale):
        scores = ops.matmul(ops.gather(self.words, tokens, 0), self.weights) * scale
        return scores, scores.sum(1)


class Counter(nn.Cell):
    def __init__(self):
        super().__init__()
        self.total = ms.Parameter(np.array([1, 2], np.float32), "total")

    def construct(self, x):
        ops.assign_add(self.total, x)
        return self.total * 10


class Sorter(nn.Cell):
    def construct(self, x):
        return ops.sort(x)[0] + ops.cummax(x, 0)[0]


ms.set_context(mode=ms.GRAPH_MODE)
pair, tokens = ms.Tensor([1.0, 2.0], ms.float32), ms.Tensor(shape=[None, None], dtype=ms.int32)
ms.export(Tagger(), tokens, ms.Tensor([1.0], ms.float32), file_name="tagger", file_format="MINDIR")
ms.export(Counter(), pair, file_name="counter", file_format="MINDIR")
ms.export(Sorter(), pair, file_name="sorter", file_format="MINDIR")
