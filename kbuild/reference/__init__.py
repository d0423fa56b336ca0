"""What a graph computes, by NumPy."""

from kbuild.reference.arrays import numpy_type
from kbuild.reference.evaluation import Results, evaluate

__all__ = ["Results", "evaluate", "numpy_type"]
