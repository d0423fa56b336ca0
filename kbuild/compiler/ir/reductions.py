"""The kinds of reduction and scan."""

import math

from kbuild.description.dtypes import BOOL, DType, Number

COMBINERS = {"ReduceSum": "Add", "CumSum": "Add", "ReduceProd": "Mul", "CumProd": "Mul"}
WITHOUT_NAN = {"ReduceMax": "Maximum", "ReduceMin": "Minimum"}  # the same reductions of floats, in one instruction


def identity_of(reduction: str, dtype: DType) -> Number:
    if reduction in COMBINERS:
        return int(COMBINERS[reduction] == "Mul")
    if dtype == BOOL:
        return reduction == "ReduceMin"
    if dtype.kind == "f":
        return math.inf if reduction in ("ReduceMin", "Minimum") else -math.inf
    return dtype.greatest if reduction == "ReduceMin" else dtype.least
