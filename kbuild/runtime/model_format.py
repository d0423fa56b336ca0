"""What a built model stores. Its `.json` is a kernel's, with these under the key "model":

| key | holds |
|---|---|
| `version` | `VERSION` |
| `inputs`, `outputs` | each one's `dtype` and `shape`, whose extents may be such as `4*n0_1`; an input's `name` |
| `sizes` | for each name such as `n0_1`, which is axis 1 of input 0, its least and its greatest value or null |
| `weightsFile`, `weightsDigest` | the safetensors beside it, and the `digest` in their metadata |
| `weights` | the kernel's arguments between the inputs and the outputs: the `name` of each, and whether it `isState` |
| `places` | where in the model each op that can fail is, by its position in the description |
| `runtimeFile` | the library beside it that has the threads |
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

VERSION = 1
TABLE = "kbuild_callbacks_1"  # not the table that kernels look for, so other kernels in the process are unaffected
SIDE_FILE = r"\.[0-9a-f]{16}\.(safetensors|runtime)"  # follows the model's name
# LLVM's names for features of the CPU, where /proc/cpuinfo has others.
_FLAGS = {"sse3": "pni", "bmi": "bmi1", "lzcnt": "abm", "neon": "asimd", "fullfp16": "asimdhp", "dotprod": "asimddp"}
_USED_FEATURES = re.compile(r"s?sse[\d.]+|avx2?|avx512(f|bw|cd|dq|vl)|fma|f16c|bmi2?|lzcnt|popcnt|movbe|neon|sve2?")


def flags_needed(target: Mapping[str, Any]) -> list[str]:
    """As /proc/cpuinfo spells them."""
    return [_FLAGS.get(name, name.replace(".", "_")) for name in target["features"] if _USED_FEATURES.fullmatch(name)]


def host_lacks(target: Mapping[str, Any]) -> str:
    if target["arch"] != os.uname().machine:
        return f"it is built for {target['arch']}, and this host is {os.uname().machine}"
    with open("/proc/cpuinfo") as lines:
        present = next((line for line in lines if line.startswith(("flags", "Features"))), "").split()
    missing = [name for name in flags_needed(target) if name not in present]
    return (missing and f"this host's CPU lacks {', '.join(missing)}; build it again with --cpu") or ""


def index_of(weights: Any) -> tuple[dict[str, Any], int]:
    """The header of a safetensors file, and where its data starts. Raises `ValueError`."""
    start = 8 + int.from_bytes(weights[:8], "little")
    return dict(json.loads(weights[8:start])), start
