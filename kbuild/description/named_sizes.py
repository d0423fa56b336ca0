"""Sizes that a description spells out, such as `"12*n0_0*n0_1"`. There `n0_1` is axis 1 of input 0.

MindSpore writes -1 for an unknown extent, and leaves it to the ops to tell which are equal. A whole model needs more:
what a reshape makes of two unknown extents, or that a slice is as long as the input.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from kbuild.description.errors import DescriptionError
from kbuild.description.sizes import unknown_extent

KEY = "sizes"  # in a description: a likely value for each name
_NAME, _NUMBER = re.compile(r"n(\d{1,5})_(\d{1,2})"), re.compile(r"-?\d{1,18}")
_LONGEST = 200

Names = Mapping[str, int]


def names_in(document: Mapping[str, Any]) -> dict[str, int]:
    """The size that each stands for. It is never 0."""
    hints, names = document.get(KEY, {}), {}
    for name, hint in hints.items() if type(hints) is dict else [("", None)]:
        if not (place := _NAME.fullmatch(name)) or type(hint) is not int or hint < 1:
            raise DescriptionError(KEY, "must give a positive number for each name such as n0_1")
        names[name] = unknown_extent(int(place[1]), int(place[2]), 1, hint)
    return names


def size_of(text: str, names: Names) -> int:
    """Of a sum of products."""
    terms = [term.strip().split("*") for term in text.strip("()").split("+")]
    if len(text) > _LONGEST or not all(x in names or _NUMBER.fullmatch(x) for term in terms for x in term):
        raise DescriptionError("", f"{text[:40]!r} is not a sum of products of numbers and names from {KEY!r}")
    return sum(math.prod(names[x] if x in names else int(x) for x in term) for term in terms)


def with_values(value: Any, names: Names) -> Any:
    """A shape or a constant's value, with a size in place of each text."""
    if type(value) is list:
        return [size_of(x, names) if type(x) is str else x for x in value]
    return size_of(value, names) if type(value) is str else value
