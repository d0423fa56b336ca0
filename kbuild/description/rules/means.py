"""The mean that `LayerNorm` takes from its rows."""

import math

from kbuild.description.builder import Builder
from kbuild.description.dtypes import FLOAT32, FLOAT64, convert
from kbuild.description.graph import Tensor
from kbuild.description.rules.call import Call
from kbuild.description.sizes import is_known


def precise_mean(b: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """In float64, as MindSpore's CPU op takes it. An error of one ulp would turn a large constant row into ones."""
    total = b.reduce("ReduceSum", b.cast(x, FLOAT64), axes)
    return b.cast(b.apply("Div", total, math.prod(x.shape[axis] for axis in axes)), x.dtype)


def centring_mean(call: Call, total: Tensor, factor: Tensor) -> Tensor | None:
    """MindSpore's expander writes that mean as a sum times a reciprocal. None if this product is anything else."""
    if call.translation.process != "cpu" or total.dtype != FLOAT32 or factor.value is None or factor.size != 1:
        return None
    summed = call.b.producers.get(total.id)
    if not summed or summed.name != "ReduceSum" or call.op.outputs[0].name not in call.translation.subtrahends:
        return None
    x, axes = summed.inputs[0], summed.attrs["axes"]
    count = math.prod(x.shape[axis] for axis in axes)
    is_mean = is_known(count) and count > 0 and factor.value[0] == convert(1 / count, FLOAT32)
    return precise_mean(call.b, x, axes) if is_mean else None
