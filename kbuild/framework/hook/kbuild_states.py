"""The state of a program around a step, as arrays by name, and what it takes for two states to differ."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

State = dict[str, Any]
_CLOSENESS, _SHORT_CLOSENESS = 1e-3, 3e-2  # of what a step changes; the second where it has 16-bit floats
_ULPS, _MARGIN = 4, 4  # of a tensor's own size; and how many times the effect of a nudge is still rounding


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)(map_tensors(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return function(value) if hasattr(value, "asnumpy") else value


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (tuple, list, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arrays(f"{name}[{key!r}]", item)
    elif hasattr(value, "asnumpy"):
        yield name, value.asnumpy()
    elif isinstance(value, (int, float)):
        yield name, np.asarray(value)


def state_of(parameters: Mapping[str, Any], inputs: Any, outputs: Any = None) -> State:
    """On the CPU, the arrays share their tensors' memory."""
    state = {f"the parameter {name!r}": parameter.asnumpy() for name, parameter in parameters.items()}
    return state | dict(_arrays("input", inputs)) | dict(_arrays("output", outputs))


def copy_of(state: State) -> State:
    return {name: array.copy() for name, array in state.items()}


def is_float(array: Any) -> bool:
    return array.dtype.kind not in "biuSUO"  # bfloat16 has a kind of its own


def first_nan(state: State) -> str | None:
    return next((name for name, array in state.items() if is_float(array) and (array != array).any()), None)


def is_parameter(value: Any) -> bool:
    return isinstance(value, sys.modules["mindspore"].Parameter)


def _wide(array: Any) -> Any:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _sizes(array: Any) -> Any:
    """The greatest size of its elements, which finds one that is far off, and their norm, which finds many."""
    sizes = np.abs(array).ravel()
    return np.array([sizes.max(initial=0), np.sqrt(np.square(sizes).sum())])


def _gap(left: Any, right: Any) -> Any:
    """Infinite where just one is NaN."""
    are_alike = (left == right) | ((left != left) & (right != right))
    return np.where(are_alike, 0, np.nan_to_num(np.abs(left - right), nan=np.inf, posinf=np.inf))


def _finite(array: Any) -> Any:
    return np.nan_to_num(array, nan=0, posinf=0, neginf=0)


class Comparison:
    """Of the states that a fused and an unfused step end in, from one start."""

    def __init__(self, start: State, fused: State, unfused: State, has_short_floats: bool) -> None:
        self._start, self._fused, self._unfused = start, fused, unfused
        self._gaps, self._allowed = {}, {}
        for name, array in unfused.items():
            self._gaps[name], self._allowed[name] = np.full(2, np.inf), np.zeros(2)
            if name in fused and (fused[name].shape, fused[name].dtype) == (array.shape, array.dtype):
                self._gaps[name] = _sizes(_gap(_wide(fused[name]), _wide(array)))
            if is_float(array):
                ulp = np.finfo(array.dtype).eps if array.dtype.kind in "fc" else 2.0**-7
                closeness = _SHORT_CLOSENESS if has_short_floats else _CLOSENESS
                change = _sizes(_finite(self._change(name, start, unfused)))
                self._allowed[name] = closeness * change + _ULPS * ulp * _sizes(_finite(_wide(array)))

    @staticmethod
    def _change(name: str, start: State, end: State) -> Any:
        return _wide(end[name]) - _finite(_wide(start[name])) if name in start else _wide(end[name])

    def differing(self) -> list[str]:
        """Parameters come first."""
        return [name for name, gap in self._gaps.items() if (gap > self._allowed[name]).any()]

    def allow_for(self, start: State, end: State) -> None:
        """Takes an unfused step from a nudged start. What so small a nudge can change, rounding can change too."""
        for name in self.differing():
            if name in end and end[name].shape == self._unfused[name].shape:
                effect = _gap(self._change(name, start, end), self._change(name, self._start, self._unfused))
                self._allowed[name] = np.maximum(self._allowed[name], _MARGIN * _sizes(effect))

    def describe(self, name: str) -> str:
        fused, unfused = self._fused.get(name), self._unfused[name]
        if fused is None or (fused.shape, fused.dtype) != (unfused.shape, unfused.dtype):
            found = "missing" if fused is None else f"{fused.dtype} {list(fused.shape)}"
            return f"{name} is {found}, not {unfused.dtype} {list(unfused.shape)}"
        place = np.unravel_index(_gap(_wide(fused), _wide(unfused)).argmax(), fused.shape)
        return f"{name} is {fused[place]!s} at {[int(n) for n in place]}, not {unfused[place]!s}"
