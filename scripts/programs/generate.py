"""Writes a training program from a seed. It is a plain MindSpore script, which knows nothing of kbuild."""

import random
import re
import textwrap
from typing import NamedTuple

import parts

_SCRIPT = """\
# {traits}
import sys

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.experimental import optim

BATCH, WIDTH, FEATURES, TOKENS, CLASSES, STEPS = {batch}, {width}, 5, 11, 4, 4
random = np.random.default_rng({seed})


def precise(function):
    def in_float64(x):
        return function(x.astype(ms.float64)).astype(ms.float32)

    return in_float64 if "--float64" in sys.argv else function


tanh, sigmoid, silu, softmax = map(precise, (ops.tanh, ops.sigmoid, ops.silu, ops.softmax))


class Function(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, x):
        return self.function(x)


def draw(*shape, scale=1.0):
    return ms.Tensor((random.standard_normal(shape) * scale).astype(np.float32))


def weight(*shape):
    return ms.Parameter(draw(*shape, scale=0.4))


def state(*shape):
    return ms.Parameter(draw(*shape, scale=0.4), requires_grad=False)


def dense(before=WIDTH, after=WIDTH, bias=True):
    start = draw(after, before, scale=before**-0.5), draw(after, scale=0.1) if bias else None
    return nn.Dense(before, after, *start, has_bias=bias)


def conv(before, after, stride=1, group=1):
    return nn.Conv2d(before, after, 3, stride, group=group, weight_init=draw(after, before // group, 3, 3, scale=0.3))


def batch_norm(momentum=0.9):
    return nn.BatchNorm1d(WIDTH, 0.01, momentum)


def embedding():
    return nn.Embedding(TOKENS, WIDTH, embedding_table=draw(TOKENS, WIDTH))


def layer_norm():
    return nn.LayerNorm((WIDTH,), epsilon=1e-3)


def project(row, matrix):
    return tanh(ops.matmul(row[None], matrix)[0])


def segment_sums(row, segments):
    return ops.unsorted_segment_sum(row, segments, WIDTH)


def picked(row, places):
    return ops.gather(row, places, 0)


def energy(row):
    return (ops.sin(row) * row).sum()


def joined(x):
    return tanh(ops.cat((x, x * 2), 1)).sum()


def halved(x):
    return x * 0.5


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
{setup}

    def construct(self, data, labels, count):
{body}
        return loss


def batch(count):
    data, labels = {data}, random.integers(CLASSES, size=BATCH)
    if count == {mishap_step}:
        {mishap}
    data = ms.Tensor(data, ms.int32) if data.dtype.kind == "i" else ms.Tensor(data.astype(np.float32))
    return data, ms.Tensor(labels, ms.int32), ms.Tensor(count, ms.int32)


def train():
    \"""Yields, for each step, its loss and every parameter. An error ends it, with its type and the weights.\"""
    ms.set_context(mode=ms.PYNATIVE_MODE)
    ms.set_seed({seed})
    net = Net().set_train()
    weights = net.trainable_params()
    groups, rate = {groups}, {rate}
    optimizer, scheduler, kept = {optimizer}, None, []
    {scheduler}
    optimizer_weights = ms.ParameterTuple(optimizer.parameters)
    gradient = ms.value_and_grad(net, None, optimizer_weights)
{step}

    def values(parameters):
        return {{x.name: x.asnumpy().copy() for x in parameters}}

    for count in range(STEPS):
        try:
            loss = step(*batch(count)).asnumpy().copy()
        except Exception as error:
            yield {{"error": type(error).__name__, "message": str(error), **values(weights)}}
            return
        if scheduler:
            scheduler.step()
        yield {{"loss": loss, **values([*net.get_parameters(), *optimizer.get_parameters(), *kept])}}


if __name__ == "__main__":
    for found in train():
        print(found.get("loss", found.get("message")))
"""
_DATA = {
    "vectors": "random.standard_normal((BATCH, FEATURES))",
    "tokens": "random.integers(TOKENS, size=(BATCH, 3))",
    "images": "random.standard_normal((BATCH, 3, 6, 6))",
}
_MISHAPS = {
    "a token out of range": "data[-1] = TOKENS",
    "a negative token": "data[0] = -1",
    "a label out of range": "labels[1] = CLASSES",
}


class Program(NamedTuple):
    seed: int
    traits: list[str]
    source: str


def _in_turn(table, seed):
    """Tables of coprime lengths then meet in every pairing."""
    return list(table.items())[seed % len(table)]


def generate(seed, is_eager=False):
    """An eager one is the same program with no graph mode and no `jit`, and with a few habits of eager scripts."""
    choose = random.Random(seed)

    def any_of(table):
        return choose.choice(list(table.items()))

    kinds = [_in_turn(parts.LAYERS, seed // 2)[1], *choose.sample(list(parts.LAYERS.values()), choose.randint(0, 2))]
    layers = [*map(any_of, kinds), *(any_of(parts.PLAIN_LAYERS) for _ in range(choose.randint(1, 3)))]
    choose.shuffle(layers)
    for name in random.Random(seed).sample(list(parts.HABITS), seed % 3 * is_eager):
        layers.insert(seed % len(layers), (name, parts.HABITS[name]))
    stem, head = any_of(parts.STEMS), ("head", "@head = dense(WIDTH, CLASSES) => out = @head(x)")
    pieces, setup, body = [stem, *layers, head, any_of(parts.LOSSES)], [], []
    for number, (_, text) in enumerate(pieces):
        text = text.replace("@", f"self.part{number}_").replace("ACT", choose.choice(parts.ACTIVATIONS))
        for statements, some in zip((setup, body), text.split("=>")):
            statements += filter(None, map(str.strip, some.split(";")))

    optimizer, step, groups = _in_turn(parts.OPTIMIZERS, seed), _in_turn(parts.STEPS, seed), any_of(parts.GROUPS)
    has_scheduler = optimizer[0].startswith("optim.")
    schedule = _in_turn(parts.SCHEDULERS, seed // 3) if has_scheduler else _in_turn(parts.RATES, seed)
    if optimizer[0] == "FTRL":  # it takes one constant rate
        schedule, groups = ("constant", parts.RATES["constant"]), ("no groups", "weights")
    if optimizer[0] == "AdaFactor":  # it takes no rate for each group
        groups = "no groups", "weights"
    clip = any_of(parts.CLIPS) if "CLIP" in step[1] else ("no clipping", "")
    data = stem[0].split()[0]
    mishaps = {name: text for name, text in _MISHAPS.items() if data == "tokens" or "token" not in name}
    mishap = any_of(mishaps) if seed % 5 == 1 else ("no mishap", "pass")
    if step[0] == "dynamic loss scaling" and data == "vectors":
        mishap = "an overflow", "data[0, 0] = np.inf"
    traits = [name for name, _ in (*pieces, optimizer, schedule, groups, clip, step, mishap)]
    source = _SCRIPT.format(
        traits=", ".join(traits),
        seed=seed,
        batch=choose.choice((4, 6, 9)),
        width=choose.choice((6, 8, 20)),
        setup=textwrap.indent("\n".join(setup), " " * 8),
        body=textwrap.indent("\n".join(body), " " * 8),
        data=_DATA[data],
        mishap=mishap[1],
        mishap_step=choose.randint(1, 3),
        groups=groups[1],
        rate=0.05 if has_scheduler else schedule[1],
        optimizer=optimizer[1],
        scheduler=f"scheduler = optim.lr_scheduler.{schedule[1]}" * has_scheduler,
        step=textwrap.indent(textwrap.dedent(step[1]).strip(), " " * 4).replace("CLIP", clip[1]),
    )
    if is_eager:
        source = re.sub(r" *(@ms.jit|ms.set_context\(mode=ms.GRAPH_MODE\))\n", "", source)
    return Program(seed, traits, source)
