"""Writes the graphs in this folder. Run it with a Python that has MindSpore."""

from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

ms.set_seed(1)
net = nn.SequentialCell(nn.Dense(4, 4), nn.BatchNorm1d(4), nn.Dropout(p=0.25)).set_train()
optimizer, total = nn.Momentum(net.trainable_params(), 0.1, 0.9), ms.Parameter(np.ones((3, 4), np.float32), "total")
table = ms.Tensor(np.arange(40, dtype=np.float32).reshape(4, 10))


def loss_of(x):
    return net(x).square().sum()


def training(x):
    loss, slopes = ms.value_and_grad(loss_of, None, optimizer.parameters)(x)
    optimizer(slopes)
    return loss


def sorting(x):
    first = ops.sort(ops.exp(x))[0] * 2
    return ops.matmul(ops.sort(first + 1, 0)[0] + ops.cummax(ops.sin(x), 0)[0], table), x


def looping(x):
    while x.sum() < 100:
        ops.assign_add(total, x)
        x = x * 2
    return x + total


def printing(x):
    print(x * 2)
    return x + 1


for function in (training, sorting, looping, printing):
    ms.jit(function)(ms.Tensor(np.ones((3, 4), np.float32)))
    (phase,) = (phase for phase in ms.common.api.ms_compile_cache if f".{function.__name__}." in phase)
    mindir = ms._c_expression.JitExecutor_.get_instance().get_func_graph_proto(phase, "mind_ir", True)
    Path(__file__).with_name(f"{function.__name__}.mindir").write_bytes(mindir)
