"""Whether a built kernel computes what its description says, and how fast."""

from kbuild.verify.checked_call import Runtime, run
from kbuild.verify.inputs import sample_inputs
from kbuild.verify.intervals.bounds import BY_THE_GRAPH, REARRANGED, Tolerance
from kbuild.verify.trials import MEMORY_LIMIT, Verdict, check, verify

__all__ = [
    "BY_THE_GRAPH",
    "MEMORY_LIMIT",
    "REARRANGED",
    "Runtime",
    "Tolerance",
    "Verdict",
    "check",
    "run",
    "sample_inputs",
    "verify",
]
