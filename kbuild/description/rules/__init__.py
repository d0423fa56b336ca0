"""How each op that a description can name is made of primitives. Importing a module here adds its rules."""

from kbuild.description.rules import activations, elementwise, layers, layout, optimizers, products, reductions, state  # noqa: F401
from kbuild.description.rules.call import RULES, Call

__all__ = ["RULES", "Call"]
