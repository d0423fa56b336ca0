"""The small exported models, and what they compute."""

from pathlib import Path

import numpy as np

MODELS = Path(__file__).parents[1] / "serving/models"
SCALE = np.array([0.5], np.float32)


def tagged(tokens):
    words, weights = np.arange(40).reshape(10, 4) / 8, np.arange(12).reshape(4, 3) - 5
    scores = words[tokens] @ weights * SCALE
    return scores, scores.sum(1)


def some_tokens(batch, length, seed=0):
    return np.random.default_rng(seed).integers(10, size=(batch, length), dtype=np.int32)
