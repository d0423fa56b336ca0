"""Sizes that change from call to call. In a plan's text, `n0_1` is axis 1 of input 0, and `4*n0_1` four times that."""

from __future__ import annotations

import ast
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]
LEAST = 2  # MindSpore has other graphs for an extent of 1


class Formula(NamedTuple):
    factor: int
    names: tuple[str, ...]
    offset: int = 0

    def at(self, sizes: Mapping[str, int]) -> int:
        return self.factor * math.prod(sizes[name] for name in self.names) + self.offset

    def __str__(self) -> str:
        return "*".join((*[str(self.factor)] * (self.factor != 1), *self.names)) + f"+{self.offset}" * bool(self.offset)


def formula_for(values: Sequence[int], samples: Sequence[Mapping[str, int]]) -> Formula | None:
    """The simplest one that has these values at these sizes."""
    products = (x for count in (1, 2, 3) for x in itertools.combinations_with_replacement(samples[0], count))
    guesses = [Formula(values[0] // (Formula(1, names).at(samples[0]) or 1), names) for names in products]
    guesses += [Formula(1, (name,), values[0] - size) for name, size in samples[0].items()]
    return next((x for x in guesses if all(x.at(sizes) == value for sizes, value in zip(samples, values))), None)


def general_shapes(samples: Sequence[Sequence[Shape]]) -> tuple[list[list[Any]], list[dict[str, int]]]:
    """Of some calls' inputs: the shapes, with a `Formula` for each extent that changes; and each call's sizes."""
    sizes: list[dict[str, int]] = [{} for _ in samples]
    shapes: list[list[Any]] = []
    for position, alike in enumerate(zip(*samples)):
        shapes.append([])
        for axis, values in enumerate(zip(*alike)):
            if len(set(values)) == 1:
                shapes[-1].append(values[0])
                continue
            if not (formula := formula_for(values, sizes)) or formula.offset:
                formula = Formula(1, (name := f"n{position}_{axis}",))
                for known, value in zip(sizes, values):
                    known[name] = value
            shapes[-1].append(formula)
    return shapes, sizes


def is_time_for_symbols(samples: Sequence[Sequence[Shape]]) -> bool:
    """A second batch size is mostly just an epoch's last batch. Any other size that has changed will go on changing."""
    shapes, _ = general_shapes(samples)
    return len(samples) > 2 or any(isinstance(extent, Formula) for shape in shapes for extent in shape[1:])


def value_of(extent: Any, sizes: Mapping[str, int]) -> int:
    """Of a number, or of a plan's text."""
    return extent if type(extent) is int else _evaluated(_parsed(extent), sizes)


@functools.lru_cache(1024)
def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _evaluated(node: Any, sizes: Mapping[str, int]) -> int:
    """It has only names, numbers, sums, products and minus signs."""
    if isinstance(node, ast.BinOp):
        left, right = _evaluated(node.left, sizes), _evaluated(node.right, sizes)
        return left + right if isinstance(node.op, ast.Add) else left * right
    if isinstance(node, ast.UnaryOp):
        return -_evaluated(node.operand, sizes)
    return sizes[node.id] if isinstance(node, ast.Name) else int(node.value)


def with_sizes(tree: Any, sizes: Mapping[str, int]) -> Any:
    """A part of a plan, with each `{"size": text}` worked out."""
    if type(tree) is list:
        return [with_sizes(item, sizes) for item in tree]
    if type(tree) is not dict:
        return tree
    return value_of(tree["size"], sizes) if "size" in tree else {key: with_sizes(x, sizes) for key, x in tree.items()}


def are_allowed(sizes: Mapping[str, int], ranges: Mapping[str, Sequence[Any]]) -> bool:
    return all(max(LEAST, ranges[name][0]) <= size <= (ranges[name][1] or size) for name, size in sizes.items())
