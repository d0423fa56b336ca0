"""Calls a kernel on guarded buffers, and checks how it used memory."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p

import numpy as np

from kbuild.description import Graph
from kbuild.description.dtypes import PART_OF
from kbuild.reference.arrays import Array, numpy_type
from kbuild.reference.evaluation import Results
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

    A buffer ends at its guard page or, if `misalign` needs that, one element short of it.
    """
    tensors = [*graph.inputs, *(output.declared for output in graph.outputs)]
    gaps = [misaligning_gap(x.nbytes, PART_OF.get(x.dtype, x.dtype).size) if misalign else 0 for x in tensors]
    buffers = [GuardedBuffer(tensor.nbytes, gap) for tensor, gap in zip(tensors, gaps)]
    arrays = [buffer.data.view(numpy_type(x.dtype)).reshape(x.shape) for buffer, x in zip(buffers, tensors)]
    given = [np.ascontiguousarray(x, array.dtype) for x, array in zip(inputs, arrays[: len(graph.inputs)], strict=True)]
    for array, x in zip(arrays, given):
        array[...] = x.reshape(array.shape)

    runtime = Runtime(threads)
    kernel.bind(runtime.address, arrays)()
    runtime.finish()

    for position, buffer in enumerate(buffers):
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
