"""The GPUs that kernels are built for."""

import re

from kbuild.compiler.llvm.target import Target

WARP = 32
# For each compute capability, the oldest PTX that has it and warp shuffles. A driver refuses a newer one than it knows.
_PTX = {"6.0": 60, "6.1": 60, "7.0": 60, "7.2": 61, "7.5": 63, "8.0": 70, "8.6": 71, "8.7": 74, "8.9": 78, "9.0": 78}
_PTX |= {"10.0": 86, "12.0": 87}
CAPABILITIES = {name: Target("nvptx64", f"sm_{name.replace('.', '')}", (), f"+ptx{ptx}") for name, ptx in _PTX.items()}


def target_for(capability: str) -> Target | None:
    """A driver also takes the PTX of any older GPU, so one that is not listed gets that of the nearest below it."""
    if not re.fullmatch(r"[0-9]{1,3}\.[0-9]", capability):
        return None
    older = [name for name in CAPABILITIES if float(name) <= float(capability)]
    return CAPABILITIES[older[-1]] if older else None


class UnfitError(Exception):
    """A graph cannot be one launch. The message says why."""
