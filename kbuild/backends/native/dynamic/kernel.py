"""Decides what a dynamic kernel keeps in memory, and writes its function."""

import functools
from collections import defaultdict

from kbuild.backends.native import formats, pages
from kbuild.backends.native.dynamic.extents import Extents
from kbuild.backends.native.dynamic.loops import DynamicNest, Write
from kbuild.backends.native.indexing import Index, as_value, plus, times
from kbuild.backends.native.ir import Code, Value
from kbuild.backends.native.target import Target
from kbuild.backends.native.workspace import ALIGNMENT, STACK_BYTES
from kbuild.description.graph import ELEMENTWISE, REDUCTIONS, Graph, Op, Tensor, same_layout

ENTRY = "dynamic"
_PRIMITIVES = ELEMENTWISE | REDUCTIONS | {"Transpose", "Reshape", "BroadcastTo", "Iota"}
_EPOCH_OPS = 64  # no expression spans more, which bounds what is computed twice


def obstacle(graph: Graph) -> str | None:
    for op in graph.ops:
        if op.name not in _PRIMITIVES or "c" in (x.dtype.kind for x in (*op.inputs, op.output)):
            return f"op_desc[{op.origin}]: a kernel for unknown sizes cannot have this op; --dim gives the sizes"
    return "it moves complex numbers of unknown sizes" if any(x.dtype.kind == "c" for x in graph.inputs) else None


def write_dynamic(graph: Graph, target: Target) -> str:
    code = Code(target)
    code.function(f"void @{ENTRY}(ptr %tensors, ptr %sizes)", lambda: _Writer(code, graph).write())
    return code.text()


def _reinterprets(op: Op) -> bool:
    return op.name == "Reshape" and not same_layout(op.inputs[0].shape, op.output.shape)


def _stored_tensors(graph: Graph) -> tuple[dict[int, Tensor], dict[int, int]]:
    """The computed tensors that go through memory, and the level of loops in which each tensor is computed."""
    stored = {tensor.id: tensor for tensor in graph.writes.values()}
    levels: dict[int, int] = defaultdict(int)
    epochs: dict[int, int] = {}
    late: set[int] = set()  # usable only from the level after their own
    floor = top = 0
    for position, op in enumerate(graph.ops):
        floor = top + 1 if position and position % _EPOCH_OPS == 0 else floor
        epochs[op.output.id] = floor
        level, moves = floor, op.name == "Transpose" or _reinterprets(op)
        for x in (x for x in op.inputs if x.id in epochs):
            if moves or epochs[x.id] < floor:
                stored[x.id] = x
            level = max(level, levels[x.id] + (moves or x.id in late))
        levels[op.output.id] = level
        top = max(top, levels[op.output.id])
        if op.name in REDUCTIONS:
            stored[op.output.id] = op.output
            late.add(op.output.id)
    return stored, levels


class _Writer:
    def __init__(self, code: Code, graph: Graph) -> None:
        self._code, self._graph = code, graph
        self._extents = Extents(code, graph, Value(code, "%sizes", "ptr"))
        self._producers = {op.output.id: op for op in graph.ops}
        self._memory = {tensor.id: self._argument(position) for position, tensor in enumerate(graph.inputs)}
        for tensor in (x for op in graph.ops for x in op.inputs if x.value is not None and len(x.value) != 1):
            numbers = [formats.held_number(value, tensor.dtype) for value in tensor.value or ()]
            self._memory[tensor.id] = code.table(numbers, formats.stored_element(tensor.dtype))

    def _argument(self, position: int) -> Value:
        return self._code.load(self._code.offset(Value(self._code, "%tensors", "ptr"), position, "ptr"), "ptr")

    def write(self) -> None:
        code, graph = self._code, self._graph
        stored, levels = _stored_tensors(graph)
        homes: dict[int, Value] = {}
        copies = []
        for position, (_, source) in enumerate(graph.outputs, len(graph.inputs)):
            if source and (source.id in homes or source.id not in self._producers):
                copies.append(Write(source, self._argument(position)))
            elif source:
                stored[source.id], homes[source.id] = source, self._argument(position)

        offsets: dict[int, Index] = {}
        total: Index = 0
        for tensor in (tensor for tensor in stored.values() if tensor.id not in homes):
            offsets[tensor.id] = total
            total = plus(total, (times(self._extents.size(tensor), tensor.dtype.size) + ALIGNMENT - 1) & -ALIGNMENT)
        if offsets:
            size = as_value(code, total)
            (scratch,) = code.when(
                size > STACK_BYTES, lambda: [pages.map_pages(size)], [code.stack(f"[{STACK_BYTES} x i8]")]
            )
            pages.stop_if_null(scratch)
            homes.update({number: code.offset(scratch, offset, "i8") for number, offset in offsets.items()})

        for level in sorted({levels[number] for number in stored}):
            self._level([tensor for tensor in stored.values() if levels[tensor.id] == level], homes)
        # Inputs change last, when nothing is left to read them.
        for write in (*copies, *(Write(x, self._argument(position)) for position, x in graph.writes.items())):
            self._nest([write])
        if offsets:
            code.only_if(size > STACK_BYTES, functools.partial(pages.unmap_pages, scratch, size))

    def _level(self, tensors: list[Tensor], homes: dict[int, Value]) -> None:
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
        for writes in groups.values():
            self._nest(writes)
        self._memory.update({tensor.id: homes[tensor.id] for tensor in tensors})

    def _nest(self, writes: list[Write]) -> None:
        for op in filter(_reinterprets, self._graph.ops):
            if op.inputs[0].id in self._memory:
                self._memory.setdefault(op.output.id, self._memory[op.inputs[0].id])
        DynamicNest(self._code, self._extents, self._producers, self._memory, writes).emit()
