"""The oracle: what a graph computes, by NumPy, and whether a built CPU kernel computes the same."""

from kbuild.reference.arrays import numpy_type
from kbuild.reference.bounds import BY_THE_GRAPH, REARRANGED, Tolerance
from kbuild.reference.evaluation import Results, evaluate
from kbuild.reference.kernel import ContractError, Kernel, Runtime, run
from kbuild.reference.samples import sample_inputs
from kbuild.reference.verification import MEMORY_LIMIT, Verdict, check, verify

__all__ = [
    "BY_THE_GRAPH",
    "MEMORY_LIMIT",
    "REARRANGED",
    "ContractError",
    "Kernel",
    "Results",
    "Runtime",
    "Tolerance",
    "Verdict",
    "check",
    "evaluate",
    "numpy_type",
    "run",
    "sample_inputs",
    "verify",
]
