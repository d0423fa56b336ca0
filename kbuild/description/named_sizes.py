"""Sizes that a description spells out, such as `"12*n0_0*(n0_1 + -1)"`. There `n0_1` is axis 1 of input 0.

MindSpore writes -1 for an unknown extent, and leaves it to the ops to tell which are equal. A whole model needs more:
what a reshape makes of two unknown extents, or that a slice is as long as the input.
"""

import ast
import contextlib
import re
from collections.abc import Mapping
from typing import Any

from kbuild.description.errors import DescriptionError
from kbuild.description.sizes import as_extent, unknown_extent

KEY = "sizes"  # in a description: a likely value for each name
_NAME = re.compile(r"n(\d{1,5})_(\d{1,2})")
_LONGEST, _MOST_SUMS = 200, 8

Names = Mapping[str, int]


def names_in(document: Mapping[str, Any]) -> dict[str, int]:
    """The size that each stands for. It is never 0."""
    hints, names = document.get(KEY, {}), {}
    for name, hint in hints.items() if type(hints) is dict else [("", None)]:
        if not (place := _NAME.fullmatch(name)) or type(hint) is not int or hint < 1:
            raise DescriptionError(KEY, "must give a positive number for each name such as n0_1")
        names[name] = unknown_extent(int(place[1]), int(place[2]), 1, hint)
    return names


def size_of(text: str, names: Names, is_extent: bool) -> int:
    """Of sums and products."""

    def value_of(node: ast.expr) -> int:
        match node:
            case ast.BinOp(left, ast.Add(), right):
                total = value_of(left) + value_of(right)
                return as_extent(total) if is_extent else total
            case ast.BinOp(left, ast.Mult(), right):
                return value_of(left) * value_of(right)
            case ast.UnaryOp(ast.USub(), operand):
                return -value_of(operand)
            case ast.Constant(int(number)) if number < 2**62:
                return number
            case ast.Name(name) if name in names:
                return names[name]
        raise ValueError

    with contextlib.suppress(ValueError, SyntaxError):
        if len(text) <= _LONGEST and text.count("+") <= _MOST_SUMS and re.fullmatch(r"[n\d_+*() -]+", text, re.A):
            return value_of(ast.parse(text, mode="eval").body)
    raise DescriptionError("", f"{text[:40]!r} is not made of sums and products of numbers and names from {KEY!r}")


def with_values(value: Any, names: Names, is_shape: bool = True) -> Any:
    """A shape or a constant's value, with a size in place of each text."""
    if type(value) is list:
        return [size_of(x, names, is_shape) if type(x) is str else x for x in value]
    return size_of(value, names, is_shape) if type(value) is str else value
