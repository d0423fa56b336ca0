"""One op on given arrays: by kbuild's rules and reference, and by unfused MindSpore."""

import json
import pickle
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kbuild.description import parse
from kbuild.reference import evaluate
from tests.support.describe import Sketch


class Single(NamedTuple):
    name: str
    operands: tuple  # arrays are inputs; anything else is a constant
    attrs: dict
    written: tuple  # the positions of the operands that it writes into


def single(name, *operands, written=(), **attrs):
    return Single(name, operands, attrs, written)


def described(op, declared, layouts=()):
    """`declared` holds arrays like the outputs and then the written operands; `layouts` are for inputs and outputs."""
    s = Sketch()
    layout = iter([*layouts, *["DefaultFormat"] * (len(op.operands) + len(declared))])
    tensors = [
        s.input(x.shape, x.dtype.name, next(layout)) if isinstance(x, np.ndarray) else _constant(s, x)
        for x in op.operands
    ]
    outputs = [(x.shape, x.dtype.name, next(layout)) for x in declared[: len(declared) - len(op.written)]]
    return s.document(*s.op_with_outputs(op.name, tensors, outputs, **op.attrs))


def by_kbuild(op, declared, layouts=()):
    """The outputs, then the written operands."""
    description = parse(json.dumps(described(op, declared, layouts)).encode())
    assert description.graph, description.unsupported
    results = evaluate(description.graph, [x for x in op.operands if isinstance(x, np.ndarray)])
    assert sorted(results.written) == list(op.written)
    return [*results.outputs, *(results.written[position] for position in op.written)]


def _constant(s, value):
    if isinstance(value, np.dtype):
        return s.constant(0, "int64")  # MindSpore's number for the type, which nothing reads
    array = np.array(value, np.int64 if value == () else None)
    return s.constant(array.tolist(), array.dtype.name, list(array.shape))


def by_mindspore(python, ops, folder):
    """For each op, the arrays that `by_kbuild` should give, or MindSpore's error as text."""
    calls, results = folder / "calls.pickle", folder / "results.pickle"
    calls.write_bytes(pickle.dumps([tuple(op) for op in ops]))
    driver = Path(__file__).with_name("unfused_driver.py")
    finished = subprocess.run([python, driver, calls, results], cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return pickle.loads(results.read_bytes())
