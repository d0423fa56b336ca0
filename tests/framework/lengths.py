"""Steps whose inputs change in size: `lengths.py eager|jit|graph [CASE...]`. Prints, as JSON, what each gives."""

import json
import sys

import mindspore as ms
import numpy as np
from mindspore import nn, ops

LENGTHS = (6, 9, 4, 12, 9, 1, 3, 17, 5)
SCALE = 1.0


def draw(*shape):
    return ms.Tensor(np.random.standard_normal(shape).astype(np.float32))


class Case(nn.Cell):
    """It takes x of [3, length, 8]."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Dense(8, 8), nn.Dense(8, 8), nn.LayerNorm((8,), epsilon=1e-3)
        self.table, self.drop, self.gain = ms.Parameter(draw(12, 8), "table"), nn.Dropout(p=0.25), 1.0

    def before(self, step):
        """What the script does between two steps."""

    def shape(self, length):
        return 3, length, 8

    def construct(self, x):
        return ops.sin(self.middle(self.first(x))).mean()


# One kernel must serve these.
class Attention(Case):
    def middle(self, x):
        heads = x.reshape(3, x.shape[1], 2, 4).swapaxes(1, 2)
        seen = ops.tril(ops.ones((x.shape[1], x.shape[1])))
        weights = ops.softmax(ops.matmul(heads, heads.swapaxes(2, 3)).masked_fill(seen == 0, -1e9))
        return self.norm(x + self.drop(ops.matmul(weights, heads).swapaxes(1, 2).reshape(x.shape)))[:, 0]


class Positions(Case):
    """Past 12, the plain program raises."""

    def middle(self, x):
        ramp = ops.arange(x.shape[1]).astype(ms.float32)[:, None] / x.shape[1]
        return (x + self.table[: x.shape[1]] + ramp)[:, -1]


class Reductions(Case):
    def middle(self, x):
        pooled = ops.cat((x.mean(1), ops.max(x, 1)[0], ops.logsumexp(x, 1)), 0)
        return (ops.dense(ops.where(x > 0, x, x.sum(1, keepdims=True)), pooled) + ops.matmul(x, pooled.T)) / 20


class Joins(Case):
    def middle(self, x):
        both = ops.tile(ops.cat((x, self.second(x)), 2), (1, 1, 2))
        return ops.log_softmax(both) * ops.gather(x, ms.Tensor([0, 1]), 2).mean()


class Batches(Case):
    def shape(self, length):
        return length, 8

    def middle(self, x):
        return ops.cross_entropy(self.second(ops.relu(x)), ops.argmax(ops.stop_gradient(x), 1).astype(ms.int32))


# These need only be right.
class BranchOnTheLength(Case):
    def middle(self, x):
        return x * 2 if x.shape[1] > 10 or x.shape[1] == 3 else x + x.shape[1] // 2


class LoopOverTheLength(Case):
    def middle(self, x):
        total = x[:, 0]
        for position in range(1, min(3, x.shape[1])):
            total = total * 0.5 + x[:, position]
        return total


class SettingsThatChange(Case):
    """A compile at a new size sees the new values."""

    def before(self, step):
        global SCALE
        SCALE, self.gain = 1.0 + (step >= 3), 1.0 + (step >= 6)

    def middle(self, x):
        return x * SCALE + self.gain


class SeedsForEachCompile(Case):
    def middle(self, x):
        return ops.dropout(x, 0.5)


def step_of(net, way):
    optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.5)
    gradient = ms.value_and_grad(net, None, optimizer.parameters)

    def step(x):
        loss, gradients = gradient(x)
        optimizer(gradients)
        return loss

    return {"eager": step, "jit": ms.jit(step), "graph": nn.TrainOneStepCell(net, optimizer)}[way]


if __name__ == "__main__":
    way, *names = sys.argv[1:]
    ms.set_context(mode=ms.GRAPH_MODE if way == "graph" else ms.PYNATIVE_MODE)
    for case in (one for one in Case.__subclasses__() if one.__name__ in names or not names):
        ms.set_seed(1)
        net, found = case().set_train(), []
        step = step_of(net, way)
        for number, length in enumerate(LENGTHS):
            net.before(number)
            try:
                found.append(float(step(draw(*net.shape(length)))))
            except (ValueError, RuntimeError):
                found.append("raises")
                ms.common.api._pynative_executor.clear_res()
        found += [number for x in net.get_parameters() for number in x.asnumpy().ravel().tolist()]
        print(json.dumps({case.__name__: found}), flush=True)
