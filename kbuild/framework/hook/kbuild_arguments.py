"""Gathers the tensors for one run of a plan. Its kernels trust their addresses, so each must be what the plan says."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .kbuild_mindspore import MindSpore


class UnfitError(Exception):
    """A tensor has another shape or type; or it is written, and is a view or comes twice."""


class Arguments:
    def __init__(self, plan: Mapping[str, Any], mindspore: MindSpore, by_name: Callable[[], Mapping[str, Any]]) -> None:
        """`by_name` gives the parameters. In graph mode they get their values only after the compile."""
        self._mindspore, self._by_name, self._names = mindspore, by_name, plan["parameters"]
        trees = plan["functions"][0]["inputs"]
        self._trees, self._written = trees[: len(trees) - len(self._names)], set(plan["written"])
        self._types = [(tuple(shape), mindspore.tensor_over(np.empty(1, name)).dtype) for shape, name in plan["given"]]
        self._parameters: list[Any] = []
        self._checked_at: object = None  # where the parameters were then

    def of_call(self, inputs: tuple[Any, ...]) -> list[Any]:
        """The inputs and then the parameters. Raises `UnfitError`."""
        if len(self._parameters) != len(self._names):
            self._parameters = list(map(_with_data, map(self._by_name().__getitem__, self._names)))
        tensors: list[Any] = []
        arguments = self._input(self._trees, inputs, tensors)
        addresses = list(map(self._mindspore.address_of, (*tensors, *self._parameters)))
        if (place := (addresses[len(tensors) :], [x.nbytes for x in self._parameters])) != self._checked_at:
            if not all(
                self._fits(slot, x) and not _is_view(x) for slot, x in enumerate(self._parameters, len(tensors))
            ):
                raise UnfitError
            self._checked_at = place
        if len(set(addresses)) < len(addresses) and any(addresses.count(addresses[n]) > 1 for n in self._written):
            raise UnfitError
        return [*arguments, *self._parameters]

    def _fits(self, slot: int, tensor: Any) -> bool:
        return bool((tensor.shape, tensor.dtype) == self._types[slot])

    def _input(self, tree: Any, value: Any, tensors: list[Any]) -> Any:
        if type(tree) is not int:
            trees = tree if type(tree) is list else tree["list"]
            if not isinstance(value, (tuple, list)) or len(value) != len(trees):
                raise UnfitError
            return [self._input(part, item, tensors) for part, item in zip(trees, value)]
        if not hasattr(value, "asnumpy") or not self._fits(tree, value := _with_data(value)):
            raise UnfitError
        if _is_view(value):
            if tree in self._written:
                raise UnfitError
            value = self._mindspore.tensor_over(value.asnumpy().copy())
        tensors.append(value)
        return value


def _is_view(tensor: Any) -> bool:
    return bool(tensor.storage_offset() or not tensor.is_contiguous())


def _with_data(tensor: Any) -> Any:
    return tensor.init_data() if tensor.has_init else tensor
