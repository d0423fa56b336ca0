"""Exports example models as MindIR. Beside each it leaves a few requests, with what MindSpore answers to them.

python export.py encoder                                   # encoder.mindir and encoder.npz
python export.py encoder --size realistic --weights FILE   # with its published weights, as safetensors
"""

import argparse
import importlib

import mindspore as ms
import numpy as np
from safetensors.numpy import load_file

MODELS = ("encoder", "decoder", "resnet", "mobile")


def load_published(net, example, path):
    own = {parameter.name: parameter for parameter in net.get_parameters()}
    for name, array in load_file(path).items():
        for theirs, ours in example.NAMES.items():
            name = name.replace(theirs, ours)
        if name in own:
            own.pop(name).set_data(
                ms.Tensor(array.T.copy() if name.endswith(getattr(example, "TURNED", ())) else array)
            )
    if missing := [name for name, parameter in own.items() if parameter.requires_grad]:
        raise SystemExit(f"{path} has no weights for {', '.join(missing)}")


def make_up_statistics(net, random):
    """A new BatchNorm changes nothing, and would hide a mistake."""
    for parameter in net.get_parameters():
        if parameter.name.endswith(("gamma", "beta", "moving_mean", "moving_variance")):
            parameter.set_data(parameter + ms.Tensor(random.uniform(-0.2, 0.2, parameter.shape), parameter.dtype))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("models", nargs="+", choices=MODELS)
parser.add_argument("--size", choices=("small", "realistic"), default="small")
parser.add_argument("--weights", metavar="FILE", help="by default they are random")
parser.add_argument("--keep-weights", action="store_true", help="also put the parameters, in order, into the .npz")
arguments = parser.parse_args()
ms.set_context(mode=ms.GRAPH_MODE)
for name in arguments.models:
    ms.set_seed(1)
    example, random = importlib.import_module(name), np.random.default_rng(0)
    net = example.Model(**(size := example.SIZES[arguments.size]))
    load_published(net, example, arguments.weights) if arguments.weights else make_up_statistics(net, random)
    ms.export(net, *example.inputs(size), file_name=name, file_format="MINDIR")
    exported, arrays = ms.nn.GraphCell(ms.load(f"{name}.mindir")), {}
    for number, request in enumerate(example.requests(random, size)):
        arrays |= {f"{number}.input{position}": x for position, x in enumerate(request)}
        arrays[f"{number}.output"] = exported(*map(ms.Tensor, request)).asnumpy().copy()
    if arguments.keep_weights:
        arrays |= {f"weight{n}": x.asnumpy() for n, x in enumerate(net.get_parameters())}
    np.savez(name, **arrays)
