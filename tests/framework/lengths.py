"""Steps whose inputs change in size: `lengths.py eager|jit|graph [CASE...]`. Prints, as JSON, what each gives."""

import json
import sys
import types

import mindspore as ms
import numpy as np
from mindspore import nn, ops

LENGTHS = (6, 9, 4, 12, 9, 1, 3, 17, 5)
SCALE, settings = 1.0, sys.modules.setdefault("settings", types.ModuleType("settings"))


class Slots:
    __slots__ = ("gain",)


@ms.constexpr
def gain_for(length):
    return 2.0 if length is not None and length > 10 else 1.0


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


class Shifts(Case):
    """As a language model's loss has them."""

    def middle(self, x):
        x = ops.cat((self.table[None, :1].tile((3, 1, 1)), x), 1)
        return ops.softmax(self.second(x[:, :-1]).reshape(-1, 8)) * x[:, 1:].reshape(-1, 8)


class ShorterByOne(Case):
    def shape(self, length):
        return 3, length + 1, 8

    def middle(self, x):
        return self.second(x[:, :-1]).reshape(-1, 8) * x[:, 1:].reshape(-1, 8)


# These need only be right.
class SettingsElsewhere(Case):
    def __init__(self):
        super().__init__()
        self.settings, self.slots, self.space = settings, Slots(), types.SimpleNamespace(phase=1.0)

    def before(self, step):
        settings.gain, self.slots.gain, self.space.phase = (1.0 + (step >= first) for first in (3, 6, 8))

    def middle(self, x):
        return x * self.settings.gain + self.slots.gain - self.space.phase


class AsksForTheSize(Case):
    def middle(self, x):
        return x * gain_for(x.shape[1])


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


def results_of_every_kind(way):
    def pack(x):
        return [x.sum(), None], (x.shape[0], [x.shape[1]])

    function = pack if way == "eager" else ms.jit(pack)
    return [str(function(ops.ones((3, length)))) for length in LENGTHS]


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
    print(json.dumps({"results": results_of_every_kind(way)}))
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
