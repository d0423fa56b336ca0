"""What each elementwise primitive costs, for the passes and schedules that weigh an expression."""

from kbuild.description.dtypes import DType
from kbuild.description.graph import TRANSCENDENTAL


def is_short_float(dtype: DType) -> bool:
    return dtype.size == 2 and dtype.kind == "f"


def computed_size(dtype: DType) -> int:
    return 4 if is_short_float(dtype) else dtype.size


def weight_of(name: str, dtype: DType) -> int:
    """Roughly, the instructions that one vector takes."""
    if name in ("Pow", "Sin", "Cos", "Tan"):
        return 90
    if name in ("Mod", "FloorMod") or (name in ("Div", "FloorDiv") and dtype.kind != "f"):
        return 40
    if name in TRANSCENDENTAL:
        return 25
    return (6 if name in ("Div", "Sqrt", "FloorDiv") else 1) + 2 * is_short_float(dtype)
