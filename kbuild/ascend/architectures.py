"""The families of Ascend chips that have a file of op registrations."""

import re

_CHIPS = {
    "ascend910": r"910(a|pro[ab]|premiuma)?",
    "ascend910b": r"910b(\d[a-z]?(-\d)?)?",
    "ascend910_93": r"910_93(\d\d)?",
}
ARCHITECTURES = tuple(_CHIPS)
DEFAULT_CHIP = "Ascend910A"  # of a description that names none


def architecture_of(name: str) -> str | None:
    """`name` is an architecture or a chip, such as Ascend910B2, in any letter case."""
    return next((arch for arch, chips in _CHIPS.items() if re.fullmatch(f"ascend{chips}", name.strip().lower())), None)
