"""Calls a CUDA kernel as MindSpore's loader would: on a GPU if there is one, and else on the emulator."""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from kbuild.compiler.cuda.pipeline import files_of, source_of
from kbuild.compiler.cuda.target import CAPABILITIES, UnfitError
from kbuild.compiler.ir.layout import dense_strides
from kbuild.description import Description, Graph
from kbuild.reference.arrays import Array
from kbuild.reference.evaluation import Results
from kbuild.runtime import cuda_emulator
from kbuild.runtime.cuda_driver import DriverError, Gpu
from kbuild.runtime.loader import ContractError
from kbuild.verify.checked_call import GuardedArguments
from kbuild.verify.guarded_memory import GuardedBuffer

_ALIGNMENT = 16  # the least that a kernel counts on


def launch_of(facts: Mapping[str, Any], addresses: Sequence[int], shapes: Sequence[Sequence[int]]) -> tuple[Any, ...]:
    """The grid, the block and the parameters, from a kernel's `.json`. A workspace's address follows the tensors'."""
    sizes = {name: n for names, shape in zip(facts.get("hostShapes", ()), shapes) for name, n in zip(names, shape)}

    def extent(stated: Any) -> int:
        if isinstance(stated, list):
            return max(1, -(-math.prod(map(sizes.__getitem__, stated[0].split("*"))) // int(stated[1])))
        return int(stated)

    grid, block = ([extent(facts[f"{level}.{axis}"]) for axis in "xyz"] for level in ("blockIdx", "threadIdx"))
    if "deviceShapes" not in facts:
        return grid, block, list(addresses)
    strides = map(dense_strides, shapes)
    return grid, block, [n for x, shape, steps in zip(addresses, shapes, strides) for n in (0, x, 0, *shape, *steps)]


class CudaKernel:
    def __init__(self, description: Description, files: Mapping[str, bytes]) -> None:
        """Raises `OSError` if it can run nowhere here. It is emulated only if no device is able to run its target."""
        self._ptx, self._facts, self.caveat = files[".ptx"], json.loads(files[".json"]), ""
        self._gpu: Gpu | None = None
        try:
            gpu = Gpu()
            if not gpu.can_run(self._ptx):
                raise DriverError(f"this GPU, of compute capability {gpu.capability}, is too old for it")
            self._gpu = gpu
        except DriverError as error:
            self.caveat, self._emulator = f"on an emulated GPU, as {error}", self._emulated(description, str(error))

    def _emulated(self, description: Description, lack: str) -> cuda_emulator.Emulator:
        """The emulator runs IR, so the IR is written again, and must give this very PTX."""
        stated = self._facts.get("target") or {}
        for target in (x for x in CAPABILITIES.values() if isinstance(stated, dict) and x.cpu == stated.get("cpu")):
            if obstacle := cuda_emulator.obstacle():
                raise OSError(f"{lack}, and {obstacle}")
            target = target._replace(fast_math=self._facts.get("numerics") == "fast")
            with contextlib.suppress(UnfitError):
                self._source = source_of(description, target)
                if files_of(description, self._source, target)[".ptx"] == self._ptx:
                    return cuda_emulator.Emulator(self._source)
        raise OSError(f"{lack}, and only the kernels that this release's native builds can be emulated")

    def run(self, graph: Graph, inputs: Sequence[Array], seed: int) -> Results[Array]:
        """Raises `ContractError`."""
        arguments = GuardedArguments(graph, inputs, lambda x: -x.nbytes % _ALIGNMENT)
        workspaces = [GuardedBuffer(n, -n % _ALIGNMENT) for n in self._facts.get("workspace", {}).get("size", ())]
        arrays, shapes = [*arguments.arrays, *(x.data for x in workspaces)], [x.shape for x in arguments.arrays]
        if self._gpu:
            try:
                with (
                    self._gpu.function(self._ptx, self._facts["kernelName"]) as function,
                    self._gpu.copies(arrays) as at,
                ):
                    self._gpu.launch(function, *launch_of(self._facts, at, shapes))
            except DriverError as error:
                if "OUT_OF_MEMORY" in str(error):
                    raise OSError(str(error)) from None
                raise ContractError(f"failed on the GPU: {error}") from None
        else:
            grid, block, parameters = launch_of(self._facts, [x.ctypes.data for x in arrays], shapes)
            if block != [self._source.threads, 1, 1] or grid[1:] != [1, 1]:
                raise ContractError("is not launched as it was built to be")
            shared = GuardedBuffer(self._source.shared_bytes)
            self._emulator.launch(parameters, grid[0], shared.address, seed)
        return arguments.results()
