"""One side of `bench_steps.py`: `side.py mindspore|jit|eager|compile MODEL`.

For each number that it reads, it takes so many steps, and prints a line of JSON.
"""

import ast
import importlib
import json
import os
import resource
import sys
import time
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


sys.path.append(str(EXAMPLES / "everyday"))
VARYING = "_lengths"  # ends the name of a model whose batches are each cut to a length of their own
_MOST_BATCHES = 10_000


def source_of(name):
    return next(EXAMPLES.glob(f"*/{name.removesuffix(VARYING)}.py"))


def lengths_of(longest):
    return iter(importlib.import_module("lengths").lengths(longest, _MOST_BATCHES))


def mindspore_step(name, has_jit):
    import mindspore as ms
    import numpy as np

    folder = source_of(name).parent
    sys.path.insert(0, str(folder))
    is_everyday = folder.name == "everyday"
    ms.set_context(mode=ms.PYNATIVE_MODE if is_everyday else ms.GRAPH_MODE)
    ms.set_seed(0)
    model = importlib.import_module(source_of(name).stem)
    step, arrays = model.make(np.random.default_rng(0), **model.SIZES["realistic"])
    step = (ms.jit(step) if has_jit else step) if is_everyday else step.set_train()
    batch = [ms.Tensor(array) for array in arrays]
    if name.endswith(VARYING):
        lengths = lengths_of(arrays[0].shape[-1])
        return lambda: float(step(ms.Tensor(arrays[0][:, : next(lengths)].copy()), *batch[1:]).asnumpy())
    return lambda: float(step(*batch).asnumpy())


def torch_step(name, compiles):
    import torch
    import torch_twins

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.manual_seed(0)
    statements = ast.parse(source_of(name).read_bytes()).body  # importing it would need MindSpore
    sizes = next(x.value for x in statements if isinstance(x, ast.Assign) and x.targets[0].id == "SIZES")
    size = ast.literal_eval(sizes)["realistic"]
    size |= {"lengths": lengths_of(size["length"])} if name.endswith(VARYING) else {}
    loss_of, optimizers = getattr(torch_twins, source_of(name).stem)(**size)
    loss_of = torch.compile(loss_of) if compiles else loss_of
    torch.set_grad_enabled(bool(optimizers))

    def step():
        loss = loss_of()
        if optimizers:
            loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return step


def main(way, name):
    step = mindspore_step(name, way == "jit") if way in ("mindspore", "jit") else torch_step(name, way == "compile")
    for line in sys.stdin:
        losses, seconds = [], []
        for _ in range(int(line)):
            started = time.perf_counter()
            losses.append(step())
            seconds.append(time.perf_counter() - started)
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        print(json.dumps({"losses": losses, "seconds": seconds, "memory": memory}), flush=True)


main(*sys.argv[1:])
