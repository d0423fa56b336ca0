"""Writes the functions of a dynamic kernel."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator

from kbuild.compiler.cpu import syscalls
from kbuild.compiler.dynamic.loops import DynamicNest, Write
from kbuild.compiler.dynamic.plan import Level, plan, reinterprets
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import FUNCTION_LINES, Code, Value
from kbuild.compiler.llvm.extents import Extents
from kbuild.compiler.llvm.index_math import Index, as_value, plus, times
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes.plan_memory import ALIGNMENT, STACK_BYTES
from kbuild.description.graph import ELEMENTWISE, REDUCTIONS, Graph, Tensor

ENTRY = "dynamic"
_MOST_SHAPES_SHOWN = 12
_PRIMITIVES = ELEMENTWISE | REDUCTIONS | {"Transpose", "Reshape", "BroadcastTo", "Iota"}


def obstacle(graph: Graph) -> str | None:
    for op in graph.ops:
        if op.name not in _PRIMITIVES:
            return f"op_desc[{op.origin}]: a kernel for unknown sizes cannot have this op; --dim gives the sizes"
    return None


def write_dynamic(name: str, graph: Graph, target: Target) -> str:
    code = Code(target)
    code.function(f"void @{ENTRY}(ptr %tensors, ptr %sizes)", lambda: _Writer(code, graph).write(name))
    return code.text()


class _Writer:
    def __init__(self, code: Code, graph: Graph) -> None:
        self._code, self._graph = code, graph
        self._extents = Extents(code, graph, self._given_extent)
        self._producers = {op.output.id: op for op in graph.ops}
        self._aliases: dict[int, list[Tensor]] = defaultdict(list)  # the same memory in other shapes
        for op in filter(reinterprets, graph.ops):
            self._aliases[op.inputs[0].id].append(op.output)
        self._memory: dict[int, Value] = {}
        for position, tensor in enumerate(graph.inputs):
            self._keep(tensor, self._argument(position))
        results = [*graph.writes.values(), *(source for _, source in graph.outputs if source)]
        for tensor in (*results, *(x for op in graph.ops for x in op.inputs)):
            if tensor.value is not None and len(tensor.value) != 1 and tensor.id not in self._memory:
                self._keep(tensor, conversions.table(code, tensor.value, tensor.dtype))

    def _given_extent(self, position: int, axis: int) -> Value:
        code = self._code
        sizes = code.load(code.offset(Value(code, "%sizes", "ptr"), position, "ptr"), "ptr")
        return code.load(code.offset(sizes, 1 + axis, "i64"), "i64")  # an offset, the shape, the strides

    def _argument(self, position: int) -> Value:
        return self._code.load(self._code.offset(Value(self._code, "%tensors", "ptr"), position, "ptr"), "ptr")

    def _keep(self, tensor: Tensor, pointer: Value) -> None:
        """From now on the tensor is loaded, not computed."""
        self._memory[tensor.id] = pointer
        for alias in self._aliases[tensor.id]:
            self._memory.setdefault(alias.id, pointer)

    def _refuse(self, name: str) -> None:
        parts: list[str | Value] = [f"kbuild: error: the kernel {name} was given sizes that do not fit one another:"]
        for tensor in self._graph.inputs[:_MOST_SHAPES_SHOWN]:
            for axis, extent in enumerate(self._extents.of(tensor)):
                parts += [", " if axis else " [", extent if isinstance(extent, Value) else str(extent)]
            parts.append("]")
        joined = [
            ["".join(map(str, run))] if kind is str else list(run)
            for kind, run in itertools.groupby([*parts, "\n"], type)
        ]
        syscalls.fail(self._code, *itertools.chain.from_iterable(joined))

    def write(self, name: str) -> None:
        code, graph = self._code, self._graph
        if misfit := self._extents.misfit():
            code.only_if(misfit, lambda: self._refuse(name))
        homes: dict[int, Value] = {}
        copies = []
        for position, (_, source) in enumerate(graph.outputs, len(graph.inputs)):
            if source and (source.id in homes or source.id not in self._producers):
                copies.append(Write(source, self._argument(position)))
            elif source:
                homes[source.id] = self._argument(position)
        # Inputs change last, when nothing is left to read them.
        copies += [Write(tensor, self._argument(position)) for position, tensor in graph.writes.items()]

        levels = plan(graph)
        offsets, total = self._place(levels, homes)
        if offsets:
            size = as_value(code, total)
            (scratch,) = code.when(
                size > STACK_BYTES, lambda: [syscalls.map_pages(size)], [code.stack(f"[{STACK_BYTES} x i8]")]
            )
            syscalls.stop_if_null(scratch)
            pointers = {offset: code.offset(scratch, offset, "i8") for offset in dict.fromkeys(offsets.values())}
            homes.update({number: pointers[offset] for number, offset in offsets.items()})

        known = (*self._extents.unknown(), *self._memory.values(), *homes.values(), *(x.pointer for x in copies))
        self._emit(self._nests(levels, homes, copies), {value.name: value for value in known})
        if offsets:
            code.only_if(size > STACK_BYTES, functools.partial(syscalls.unmap_pages, scratch, size))

    def _place(self, levels: list[Level], homes: dict[int, Value]) -> tuple[dict[int, Index], Index]:
        """The offset in the workspace of each tensor that has no home, and the bytes that all of them need.

        A tensor takes over the room of an expired one that is sure to be as large.
        """
        offsets: dict[int, Index] = {}
        free: dict[object, list[Index]] = defaultdict(list)
        total: Index = 0
        for stored, expired in levels:
            for x in (x for x in stored if x.id not in homes):
                if rooms := free[self._extents.of(x), x.dtype.size]:
                    offsets[x.id] = rooms.pop()
                else:
                    offsets[x.id] = total
                    total = plus(total, (times(self._extents.size(x), x.dtype.size) + ALIGNMENT - 1) & -ALIGNMENT)
            for x in (x for x in expired if x.id not in homes):
                free[self._extents.of(x), x.dtype.size].append(offsets[x.id])
        return offsets, total

    def _nests(self, levels: list[Level], homes: dict[int, Value], copies: list[Write]) -> Iterator[list[Write]]:
        """Each nest must be written before the next is asked for, since that changes what is in memory."""
        for tensors, _ in levels:
            yield from self._grouped(tensors, homes)
            for tensor in tensors:
                self._keep(tensor, homes[tensor.id])
        yield from ([write] for write in copies)

    def _grouped(self, tensors: list[Tensor], homes: dict[int, Value]) -> list[list[Write]]:
        """Tensors of one shape share loops, if they reduce alike."""
        groups: dict[object, list[Write]] = defaultdict(list)
        reduced_over: dict[object, object] = {}
        ops = [self._producers.get(tensor.id) for tensor in tensors]
        for tensor, op in zip(tensors, ops):
            if op and op.name in REDUCTIONS:
                shape = self._extents.of(op.inputs[0])
                reduced_over.setdefault(shape, op.attrs["axes"])
                groups[shape, op.attrs["axes"]].append(Write(op.inputs[0], homes[tensor.id], op))
        for tensor, op in zip(tensors, ops):
            if not op or op.name not in REDUCTIONS:
                shape = self._extents.of(tensor)
                groups[shape, reduced_over.get(shape)].append(Write(tensor, homes[tensor.id]))
        return list(groups.values())

    def _emit(self, nests: Iterator[list[Write]], known: dict[str, Value]) -> None:
        """The entry point takes the first nests, and calls further functions for the rest."""
        code, waiting = self._code, next(nests, None)

        def fill() -> None:
            nonlocal waiting
            limit = code.length + FUNCTION_LINES
            while waiting and code.length < limit:
                DynamicNest(code, self._extents, self._producers, self._memory, waiting).emit()
                waiting = next(nests, None)

        fill()
        while waiting:
            code.outline(fill, known)
