"""Convolutions whose weights outweigh their windows, against a formula written apart."""

import itertools

import numpy as np
import pytest

from tests.support.describe import Sketch
from tests.support.native import results_of


def by_taps(x, weights, dy, stride, gap, pad):
    """The result and both gradients, one tap at a time."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    y, dx, dw = np.zeros(dy.shape), np.zeros(padded.shape), np.zeros(weights.shape)
    for tap in itertools.product(*map(range, weights.shape[2:])):
        seen = (..., *(slice(k * gap, k * gap + (n - 1) * stride + 1, stride) for k, n in zip(tap, dy.shape[2:])))
        y += np.einsum("nchw,oc->nohw", padded[seen], weights[..., *tap])
        dx[seen] += np.einsum("nohw,oc->nchw", dy, weights[..., *tap])
        dw[..., *tap] = np.einsum("nohw,nchw->oc", dy, padded[seen])
    return y, dx[..., pad : pad + x.shape[2], pad : pad + x.shape[3]], dw


@pytest.mark.parametrize(
    ("window", "stride", "gap", "pad"), [((3, 3), 1, 1, 1), ((3, 3), 2, 1, 1), ((2, 3), 3, 1, 0), ((3, 2), 1, 2, 2)]
)
def test_all_three_products(window, stride, gap, pad):
    sides = [(n + 2 * pad - (k - 1) * gap - 1) // stride + 1 for n, k in zip((5, 6), window)]
    shapes = [(2, 70, 5, 6), (90, 70, *window), (2, 90, *sides)]
    s, attrs = Sketch(), {"stride": stride, "dilation": gap, "pad_mode": "pad", "pad_list": [pad] * 4}
    x, weights, dy = map(s.input, shapes)
    description = s.parse(
        s.op("Conv2D", x, weights, shape=shapes[2], **attrs),
        s.op("Conv2DBackpropInput", dy, weights, shape=shapes[0], **attrs),
        s.op("Conv2DBackpropFilter", dy, x, shape=shapes[1], **attrs),
    )
    assert any(op.name == "MatMul" and op.output.shape == (90, 70 * np.prod(window)) for op in description.graph.ops)
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    for found, expected in zip(results_of(description, *arrays).outputs, by_taps(*arrays, stride, gap, pad)):
        np.testing.assert_allclose(found, expected, atol=2e-4)
