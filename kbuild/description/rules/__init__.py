"""How each op that a description can name is made of primitives. Importing a module here adds its rules."""

from kbuild.description.rules import (  # noqa: F401
    activations,
    convolutions,
    elementwise,
    layers,
    layout,
    optimizers,
    pooling,
    products,
    reductions,
    state,
)
from kbuild.description.rules.call import RULES, Call

__all__ = ["FOR_UNKNOWN_EXTENTS", "RULES", "Call"]

# The ops whose rules do no arithmetic on extents, or take care of unknown ones.
FOR_UNKNOWN_EXTENTS = frozenset(
    {name for name, function in RULES.items() if function.__module__ == elementwise.__name__}
    | {"ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceAll", "ReduceAny", "ElemAll", "ElemAny"}
    | {"Reshape", "ExpandDims", "Squeeze", "BroadcastTo", "Transpose", "Assign", "ReLU"}
)
