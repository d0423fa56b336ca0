"""Descriptions of attention and its gradients, as MindSpore spells them."""

import math

import numpy as np

from tests.support.describe import Sketch


def attention(shape, keys=None, mask=None, dropout=False, key_heads=None, gradients=False, dtype="float32"):
    """A sketch and its results. Its inputs are the query, the key, the value, and then any mask, kept scores and slope.

    `mask` is "filled" for booleans, "added" for numbers, "padding" for a number for each key, or "positions" for a
    causal one that is made in the graph. `gradients` may be "of_loss", where the slope depends on the result.
    """
    sketch, (batch, heads, rows, depth) = Sketch(), shape
    op, keys, key_heads = sketch.op, keys or rows, key_heads or heads
    whole, grouped = [batch, heads, rows, keys], [batch, key_heads, heads // key_heads, keys, depth]

    def product(a, b, flip_a=False, flip_b=False):
        shape = [batch, heads, a["shape"][2 + flip_a], b["shape"][3 - flip_b]]
        return op("BatchMatMul", a, b, shape=shape, transpose_a=flip_a, transpose_b=flip_b)

    def for_each_head(x):
        if key_heads == heads:
            return x
        repeated = op("BroadcastTo", op("Reshape", x, shape=[*grouped[:2], 1, keys, depth]), shape=grouped)
        return op("Reshape", repeated, shape=[batch, heads, keys, depth])

    query = sketch.input(shape, dtype)
    key, value = (for_each_head(sketch.input([batch, key_heads, keys, depth], dtype)) for _ in range(2))
    scale, hidden = sketch.constant(1 / math.sqrt(depth), dtype), None
    scores = op("Mul", product(query, key, False, True), scale)
    if mask in ("added", "padding"):
        scores = op("Add", scores, sketch.input([rows, keys] if mask == "added" else [batch, 1, 1, keys], dtype))
    elif mask:
        hidden = sketch.input([rows, keys], "bool") if mask == "filled" else _after_diagonal(sketch, rows, keys)
        scores = op("MaskedFill", scores, hidden, sketch.constant(-1e4 if dtype == "float16" else -1e9, dtype))
    weights, kept = (
        op("Softmax", scores),
        dropout and op("Cast", sketch.input(whole, "bool"), dtype=dtype, dst_type=dtype),
    )

    def dropped(x):
        return op("Mul", op("Mul", x, kept), sketch.constant(1.25, dtype)) if kept else x

    used = dropped(weights)
    result = product(used, value)
    if not gradients:
        return sketch, [result]
    slope = op("Tanh", result) if gradients == "of_loss" else sketch.input(shape, dtype)
    of_scores = op("SoftmaxBackward", dropped(product(slope, value, False, True)), weights, axis=[-1])
    of_scores = op("MaskedFill", of_scores, hidden, sketch.constant(0.0, dtype)) if hidden else of_scores
    of_scores = op("Mul", of_scores, scale)
    of_key = op("Transpose", product(query, of_scores, True), shape=key["shape"], perm=[0, 1, 3, 2])
    return sketch, [result, product(of_scores, key), of_key, product(used, slope, True)]


def _after_diagonal(sketch, rows, keys):
    ones = sketch.op("BroadcastTo", sketch.constant(1.0), shape=[rows, keys])
    return sketch.op("Equal", sketch.op("Tril", ones, diagonal=keys - rows), sketch.constant(0.0), dtype="bool")


def causal_inputs(sketch, seed=0):
    """Random ones, with masks that hide the later keys."""
    random, arrays = np.random.default_rng(seed), []
    for x in sketch.inputs:
        shape, dtype = x["shape"], x["data_type"]
        if len(shape) == 2:
            hidden = np.triu(np.ones(shape, bool), 1 + max(0, shape[1] - shape[0]))
            arrays.append(hidden if dtype == "bool" else np.where(hidden, -np.inf, 0).astype(dtype))
        elif shape[1:3] == [1, 1] and len(arrays) > 2:
            lengths = random.integers(1, shape[3], (shape[0], 1, 1, 1))
            arrays.append(np.where(np.arange(shape[3]) < lengths, 0, -1e4).astype(dtype))
        else:
            arrays.append(
                random.random(shape) < 0.8 if dtype == "bool" else random.standard_normal(shape).astype(dtype)
            )
    return arrays
