"""How each op that a description can name is made of primitives. Importing a module here adds its rules."""

from kbuild.description.rules import (  # noqa: F401
    activations,
    batch_norm,
    convolutions,
    dropout,
    elementwise,
    group_norm,
    indexing,
    layers,
    layout,
    lstm,
    optimizers,
    pooling,
    products,
    reductions,
    resizing,
    slices,
    state,
)
from kbuild.description.rules.call import RULES, Call

__all__ = ["RULES", "Call"]
