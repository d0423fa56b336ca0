"""A call's key has a slot's number for each tensor, and `(type, contents)` for anything else."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .kbuild_tensors import Tensors

# These stand in place of a type.
NUMBER = "number"  # one that may change from call to call, and is an input of the graph
OBJECT = "object"  # the nth thing that a gradient was given and that is no tensor
VALUES = "values"  # a small tensor that decides a shape
SIZE, SIZE_TENSOR = "size", "size tensor"  # in a pattern: a formula for a number, or for a tensor of one
DTYPE = "dtype"
PLAIN = frozenset((int, bool, str, type(None), type(...)))


def slots_in(tree: Any) -> Iterator[int]:
    if type(tree) is int:
        yield tree
    elif type(tree) is tuple and tree[0] in (tuple, list, slice, dict):
        for item in tree[1]:
            yield from slots_in(item)


def constant_of(key: Any, tensors: Tensors) -> Any:
    """What a key stands for, if it is no sequence."""
    kind, contents = key
    if kind is VALUES:
        return tensors.over(np.frombuffer(*contents[:2]).reshape(contents[2]).copy())
    if kind is DTYPE or kind in PLAIN:
        return contents
    return float(contents) if kind is float else np.frombuffer(contents, kind)[0]
