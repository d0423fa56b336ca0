"""Gathers the tensors for one run of a plan. Its kernels trust their addresses, so each must be what the plan says."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .kbuild_mindspore import MindSpore


class UnfitError(Exception):
    """A tensor has another shape or type; or it is written, and is a view or shares its memory with another."""


class Arguments:
    def __init__(self, plan: Mapping[str, Any], mindspore: MindSpore, by_name: Callable[[], Any] | None) -> None:
        """`by_name` gives the parameters. In graph mode they get their values only after the compile.

        Without it, each call gives them after its inputs.
        """
        self._mindspore, self._by_name, self._names = mindspore, by_name, plan["parameters"] if by_name else []
        trees = plan["functions"][0]["inputs"]
        self._trees, self._written = trees[: len(trees) - len(self._names)], set(plan["written"])
        self._types = [(tuple(shape), mindspore.tensor_over(np.empty(1, name)).dtype) for shape, name in plan["given"]]
        self._first_parameter = len(self._types) - len(self._names)
        self._parameters: list[Any] = []
        self._checked_at: object = None  # where the parameters were then
        self._spans = np.zeros((len(self._types), 2), np.int64)  # the first byte of each slot, and its end
        self._is_written = np.isin(np.arange(len(self._types)), plan["written"])

    def of_call(self, inputs: tuple[Any, ...]) -> list[Any]:
        """The inputs and then the parameters. Raises `UnfitError`."""
        if self._by_name and not self._parameters:
            self._parameters = list(map(_with_data, map(self._by_name().__getitem__, self._names)))
        arguments, unchecked = self._input(self._trees, inputs), self._first_parameter
        place = list(map(self._mindspore.address_of, self._parameters)), [x.nbytes for x in self._parameters]
        if place != self._checked_at:
            self._checked_at, unchecked = None, len(self._types)
            for slot, parameter in enumerate(self._parameters, self._first_parameter):
                if not self._fits(slot, parameter) or _is_view(parameter):
                    raise UnfitError
                self._note_span(slot, parameter)
        if self._written and self._any_overlap() and any(map(self._shares_written_memory, range(unchecked))):
            raise UnfitError
        self._checked_at = place
        return [*arguments, *self._parameters]

    def _fits(self, slot: int, tensor: Any) -> bool:
        return bool((tensor.shape, tensor.dtype) == self._types[slot])

    def _note_span(self, slot: int, tensor: Any) -> None:
        start, size = self._mindspore.address_of(tensor), tensor.nbytes
        if not tensor.is_contiguous():
            size = tensor.itemsize * (1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride())))
        self._spans[slot] = start, start + size

    def _any_overlap(self) -> bool:
        starts, stops = np.sort(self._spans, axis=0).T
        return bool((starts[1:] < stops[:-1]).any())

    def _shares_written_memory(self, slot: int) -> bool:
        (start, stop), spans = self._spans[slot], self._spans
        overlaps = (spans[:, 0] < stop) & (start < spans[:, 1])
        overlaps[slot] = False
        return bool((overlaps if slot in self._written else overlaps & self._is_written).any())

    def _input(self, tree: Any, value: Any) -> Any:
        if type(tree) is not int:
            trees = tree if type(tree) is list else tree["list"]
            if not isinstance(value, (tuple, list)) or len(value) != len(trees):
                raise UnfitError
            return [self._input(part, item) for part, item in zip(trees, value)]
        if not hasattr(value, "asnumpy") or not self._fits(tree, value := _with_data(value)):
            raise UnfitError
        self._note_span(tree, value)
        if not _is_view(value):
            return value
        if tree in self._written:
            raise UnfitError
        return self._mindspore.tensor_over(value.asnumpy().copy())


def _is_view(tensor: Any) -> bool:
    return bool(tensor.storage_offset() or not tensor.is_contiguous())


def _with_data(tensor: Any) -> Any:
    return tensor.init_data() if tensor.has_init else tensor
