"""Runs the steps of a plan. `kbuild/model/plan.py` describes the format."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .kbuild_mindspore import MindSpore

Kernel = Callable[[Sequence[int]], None]  # takes its tensors' addresses
_ALIGNMENT = 64


class Closure(NamedTuple):
    function: int
    arguments: tuple[Any, ...]


class Scratch:
    """One block of memory serves every plan, as only one runs at a time."""

    def __init__(self) -> None:
        self._block = np.empty(0, np.uint8)

    def of_size(self, size: int) -> Any:
        if self._block.size < size:
            self._block = np.empty(0, np.uint8)  # so that the old one goes first
            block = np.empty(size + _ALIGNMENT, np.uint8)
            self._block = block[-block.ctypes.data % _ALIGNMENT :]
        return self._block


class Interpreter:
    def __init__(
        self,
        plan: Mapping[str, Any],
        mindspore: MindSpore,
        kernels: Mapping[str, Kernel],
        remainders: Sequence[Callable[[tuple[Any, ...]], Any]],
        kept: Sequence[Any],
    ) -> None:
        self._functions, self._mindspore = plan["functions"], mindspore
        self._kernels, self._remainders, self._kept = kernels, remainders, kept

    def run(self, inputs: Sequence[Any], scratch: Any) -> Any:
        """A loop is a function that calls itself, so calls have a stack of their own, and a last call takes no room."""
        frames, result = [self._frame(Closure(0, tuple(inputs)), scratch)], None
        while frames:
            try:
                closure, is_last = frames[-1].send(result)
            except StopIteration as ended:
                frames.pop()
                result = ended.value
            else:
                frames[len(frames) - is_last :], result = [self._frame(closure, scratch)], None
        return result

    def _frame(self, closure: Closure, scratch: Any) -> Generator[tuple[Closure, bool], Any, Any]:
        function = self._functions[closure.function]
        slots: list[Any] = [None] * function["slots"]
        _bind(function["inputs"], closure.arguments, slots)
        for slot, number in function["kept"]:
            slots[slot] = self._kept[number]
        for step in function["steps"]:
            if "kernel" in step:
                self._run_kernel(step, slots, scratch)
            elif "remainder" in step:
                self._run_remainder(step, slots)
            else:
                is_last = step is function["steps"][-1] and step["outputs"] == function["result"]
                _bind(step["outputs"], (yield self._value(step["call"], slots), is_last), slots)
            for slot in step["frees"]:
                slots[slot] = None
        return self._value(function["result"], slots)

    def _run_kernel(self, step: Mapping[str, Any], slots: list[Any], scratch: Any) -> None:
        address_of, tensor_over = self._mindspore.address_of, self._mindspore.tensor_over
        addresses = [address_of(slots[slot]) for slot in step["inputs"]]
        for slot, shape, dtype, offset in step["outputs"]:
            array = np.empty(shape, dtype) if offset is None else np.ndarray(shape, dtype, scratch, offset)
            # A tensor over an array has another `repr` than MindSpore's own, which would show in a printed loss.
            slots[slot] = tensor_over(array) if shape or offset is not None else self._mindspore.package.Tensor(array)
            addresses.append(address_of(slots[slot]))
        self._kernels[step["kernel"]](addresses)

    def _run_remainder(self, step: Mapping[str, Any], slots: list[Any]) -> None:
        inputs, address_of = tuple(slots[slot] for slot in step["inputs"]), self._mindspore.address_of
        results = self._remainders[step["remainder"]](inputs)
        self._mindspore.wait()
        given = set(map(address_of, inputs))
        for (slot, shape, dtype), result in zip(step["outputs"], results):
            # An op that has no kernel for its type runs in another, and a graph's result is not always cast back.
            array = result.asnumpy().reshape(shape)
            is_fit = array.dtype == dtype and array.ctypes.data == address_of(result) not in given
            slots[slot] = result if is_fit else self._mindspore.tensor_over(array.astype(dtype, "C"))

    def _copy(self, tensor: Any) -> Any:
        return self._mindspore.tensor_over(tensor.asnumpy().copy())

    def _value(self, tree: Any, slots: list[Any]) -> Any:
        if type(tree) is int:
            return slots[tree]
        if type(tree) is list:
            return tuple(self._value(item, slots) for item in tree)
        if tree is None or "value" in tree:
            return tree and tree["value"]
        if "list" in tree:
            return list(self._value(tree["list"], slots))
        if "copy" in tree:
            return self._copy(slots[tree["copy"]])
        if "if" in tree:
            condition = self._value(tree["if"], slots)
            is_true = condition.asnumpy() if hasattr(condition, "asnumpy") else condition
            return self._value(tree["then" if is_true else "else"], slots)
        callee, arguments = tree["function"], self._value(tree["arguments"], slots)
        closure = Closure(callee, ()) if type(callee) is int else self._value(callee["closure"], slots)
        return Closure(closure.function, closure.arguments + arguments)


def _bind(tree: Any, value: Any, slots: list[Any]) -> None:
    if type(tree) is int:
        slots[tree] = value
    elif tree is not None:
        for part, item in zip(tree if type(tree) is list else tree["list"], value):
            _bind(part, item, slots)
