"""A bidirectional LSTM that tags each token."""

import numpy as np
from mindspore import nn
from training import step_of

SIZES = {
    "small": {"batch": 3, "length": 4, "width": 8, "vocabulary": 20},
    "realistic": {"batch": 32, "length": 40, "width": 128, "vocabulary": 5000},
}
TAGS = 9


class Tagger(nn.Cell):
    def __init__(self, width, vocabulary):
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.tags = nn.Dense(2 * width, TAGS)

    def construct(self, tokens):
        return self.tags(self.lstm(self.words(tokens))[0])


def make(random, batch, length, width, vocabulary):
    net, loss = Tagger(width, vocabulary).set_train(), nn.CrossEntropyLoss()

    def loss_of(tokens, tags):
        return loss(net(tokens).reshape(-1, TAGS), tags.reshape(-1))

    data = [random.integers(count, size=(batch, length), dtype=np.int32) for count in (vocabulary, TAGS)]
    return step_of(loss_of, nn.Adam(net.trainable_params(), 1e-3)), data
