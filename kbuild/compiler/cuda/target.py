"""The GPUs that kernels are built for."""

from kbuild.compiler.llvm.target import Target

WARP = 32
# For each compute capability, the oldest PTX that has it and warp shuffles. A driver refuses a newer one than it knows.
_PTX = {"6.0": 60, "6.1": 60, "7.0": 60, "7.2": 61, "7.5": 63, "8.0": 70, "8.6": 71, "8.7": 74, "8.9": 78, "9.0": 78}
_PTX |= {"10.0": 86, "12.0": 87}
CAPABILITIES = {name: Target("nvptx64", f"sm_{name.replace('.', '')}", (), f"+ptx{ptx}") for name, ptx in _PTX.items()}


class UnfitError(Exception):
    """A graph cannot be one launch. The message says why."""
