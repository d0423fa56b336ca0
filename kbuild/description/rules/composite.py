"""Ops that MindSpore usually expands itself, and that arrive whole when a fusion flag clusters them."""

from kbuild.description.graph import Tensor
from kbuild.description.rules.call import Call, rule


@rule("ReLU", "Relu")
def _relu(call: Call) -> Tensor:
    return call.b.apply("Maximum", *call.tensors(1), 0)
