"""Calls a kernel on guarded buffers, and checks how it used memory."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p

import numpy as np

from kbuild.description import Graph, Tensor
from kbuild.description.dtypes import PART_OF
from kbuild.reference.arrays import Array, numpy_type
from kbuild.reference.evaluation import Results, status_of
from kbuild.runtime.loader import ContractError, Kernel
from kbuild.verify.guarded_memory import GuardedBuffer, misaligning_gap

_Task = CFUNCTYPE(c_int, c_int, c_int, c_void_p)
_MALLOC_ALIGNMENT = 16


class Runtime:
    """The callbacks that a kernel is given: `launch` on real threads, and a `malloc` and a `free` that check it."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.launches = 0
        self._blocks: dict[int, GuardedBuffer] = {}
        self._faults: list[str] = []
        self._failure: OSError | None = None
        self._callbacks = (
            CFUNCTYPE(c_int, _Task, c_void_p, c_int)(self._launch),
            CFUNCTYPE(c_void_p, c_size_t)(self._malloc),
            CFUNCTYPE(None, c_void_p)(self._free),
        )
        self._table = (c_void_p * 4)(*(ctypes.cast(callback, c_void_p) for callback in self._callbacks))
        self.address = ctypes.addressof(self._table)

    def _launch(self, task: Callable[[int, int, int], int], data: int, ignored: int) -> int:
        self.launches += 1
        others = [threading.Thread(target=task, args=(n, self.threads, data)) for n in range(1, self.threads)]
        for thread in others:
            thread.start()
        task(0, self.threads, data)
        for thread in others:
            thread.join()
        return 0

    def _malloc(self, size: int) -> int:
        try:
            block = GuardedBuffer(size, -size % _MALLOC_ALIGNMENT)
        except OSError as error:
            self._failure = error
            return 0
        self._blocks[block.address] = block
        return block.address

    def _free(self, address: int | None) -> None:
        if address in self._blocks:
            if side := self._blocks.pop(address).damage():
                self._faults.append(f"wrote {side} a block that it allocated")
        elif address:
            self._faults.append("freed memory that was not allocated")

    def finish(self) -> None:
        """Raises `ContractError` if the calls so far misused memory, and `OSError` if there was not enough."""
        if self._failure:
            raise self._failure
        if self._faults:
            raise ContractError(self._faults[0])
        if self._blocks:
            raise ContractError(f"did not free {sum(block.data.size for block in self._blocks.values()):,} bytes")


def run(
    kernel: Kernel, graph: Graph, inputs: Sequence[Array], threads: int = 1, misalign: bool = True
) -> Results[Array]:
    """Calls the kernel on guarded copies of the inputs. Raises `ContractError`; an overrun kills the process.

    A buffer ends at its guard page or, if `misalign` needs that, one element short of it. On one thread, a kernel of
    unknown sizes is called as MindSpore does, with no callbacks.
    """

    def gap(x: Tensor) -> int:
        return misaligning_gap(x.nbytes, PART_OF.get(x.dtype, x.dtype).size) if misalign else 0

    arguments, runtime = GuardedArguments(graph, inputs, gap), Runtime(threads)
    status = status_of(graph, inputs) if kernel.checked else 0
    failure = kernel.bind(
        0 if kernel.is_dynamic and threads == 1 and not status else runtime.address, arguments.arrays
    )()
    runtime.finish()
    if failure and not status:
        raise ContractError(f"fails for no reason: {failure.decode()}")
    if status and not failure:
        raise ContractError(f"goes on, though {graph.checks[status - 1].cause}")
    return arguments.results()


class GuardedArguments:
    """Copies of the inputs, and garbage for the outputs. Each ends `gap(tensor)` bytes short of its guard page."""

    def __init__(self, graph: Graph, inputs: Sequence[Array], gap: Callable[[Tensor], int]) -> None:
        tensors = [*graph.inputs, *(output.declared for output in graph.outputs)]
        self._graph, self._buffers = graph, [GuardedBuffer(tensor.nbytes, gap(tensor)) for tensor in tensors]
        self.arrays = [x.data.view(numpy_type(t.dtype)).reshape(t.shape) for x, t in zip(self._buffers, tensors)]
        self._given = [np.ascontiguousarray(x, numpy_type(t.dtype)) for x, t in zip(inputs, graph.inputs, strict=True)]
        for array, x in zip(self.arrays, self._given):
            array[...] = x.reshape(array.shape)

    def results(self) -> Results[Array]:
        """Raises `ContractError`."""
        graph, arrays, given = self._graph, self.arrays, self._given
        for position, buffer in enumerate(self._buffers):
            is_input = position < len(given)
            name = f"input {position}" if is_input else f"output {position - len(given)}"
            if side := buffer.damage():
                raise ContractError(f"wrote {side} {name}")
            if is_input and position not in graph.writes and not _same_bytes(arrays[position], given[position]):
                raise ContractError(f"changed {name}")
        outputs = [x if output.source else None for x, output in zip(arrays[len(given) :], graph.outputs)]
        return Results(outputs, {position: arrays[position] for position in graph.writes})


def _same_bytes(a: Array, b: Array) -> bool:
    words = f"u{min(8, a.itemsize)}"
    return np.array_equal(a.ravel().view(words), b.ravel().view(words))
