"""Runs single ops in MindSpore, with no fusion. This file runs under MindSpore's Python: `DRIVER CALLS RESULTS`."""

import pickle
import sys

import mindspore
import numpy as np
from mindspore.ops import auto_generate, operations
from mindspore.ops.operations import _grad_ops, _inner_ops, array_ops, math_ops

MODULES = (operations, _grad_ops, array_ops, math_ops, _inner_ops, auto_generate, auto_generate.gen_ops_prim)


def primitive(name, attrs):
    return next(getattr(module, name) for module in MODULES if hasattr(module, name))(**attrs)


def operand(value, writable):
    if isinstance(value, np.dtype):
        return mindspore.Tensor(np.zeros(1, value)).dtype
    if not isinstance(value, np.ndarray):
        return value
    return mindspore.Parameter(mindspore.Tensor(value)) if writable else mindspore.Tensor(value)


def call(name, values, attrs, written):
    """The outputs, and then the operands at the positions in `written`."""
    operands = [operand(value, position in written) for position, value in enumerate(values)]
    outputs = primitive(name, attrs)(*operands)
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    return [x.asnumpy().copy() for x in (*outputs, *(operands[position] for position in written))]


def main(calls_path, results_path):
    with open(calls_path, "rb") as file:
        calls = pickle.load(file)
    mindspore.set_device("CPU")
    mindspore.runtime.launch_blocking()  # so that an op's error is raised by that op
    results = []
    for arguments in calls:
        try:
            results.append(call(*arguments))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            results.append(str(error))
    with open(results_path, "wb") as file:
        pickle.dump(results, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
