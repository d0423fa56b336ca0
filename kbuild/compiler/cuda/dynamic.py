"""Kernels for unknown sizes, by the convention of MindSpore's second GPU loader.

It passes no workspace, so each element of an output is computed from the inputs alone: by one thread, or by one warp if
it is a reduction along the last axis.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from kbuild.compiler.cuda.kernel import Source, define_entry, symbol_for
from kbuild.compiler.cuda.target import WARP, UnfitError
from kbuild.compiler.cuda.threads import Thread
from kbuild.compiler.ir.reductions import identity_of
from kbuild.compiler.llvm import conversions, elementwise
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, as_value, digits, plus, times
from kbuild.compiler.llvm.sized_code import SizedCode
from kbuild.compiler.llvm.target import Target
from kbuild.description.dtypes import FLOAT32
from kbuild.description.graph import ELEMENTWISE, REDUCTIONS, UNKNOWN, Graph, Op, Shape, Tensor, as_written, same_layout
from kbuild.description.sizes import differs, is_known

_THREADS = 256
_MOST_OPS = 200  # all that MindSpore's splitter puts into a kernel
_PRIMITIVES = ELEMENTWISE | REDUCTIONS | {"Transpose", "Reshape", "BroadcastTo"}
At = tuple[Index, ...]


def write_dynamic_kernel(name: str, graph: Graph, target: Target) -> Source:
    """A tensor's parameters are: an unused one, its address, 0, its extents, its strides. Raises `UnfitError`."""
    _check(graph)
    tensors = [*graph.inputs, *(output.declared for output in graph.outputs)]
    kinds = [["i64", "ptr", *["i64"] * (1 + 2 * len(x.shape))] for x in tensors]
    starts = [0, *itertools.accumulate(map(len, kinds))]
    code = SizedCode(target, lambda code, position, axis: Value(code, f"%p{starts[position] + 3 + axis}", "i64"))
    written = [as_written(x.shape) for x in tensors]
    shapes = [
        [f"s{n}_{axis}" if x == UNKNOWN else str(x) for axis, x in enumerate(shape)] for n, shape in enumerate(written)
    ]

    def body() -> Thread:
        thread = Thread(code, _THREADS, "i64", {})
        code.only_if(code.broken(graph.conditions), code.trap)
        pointers = [Value(code, f"%p{start + 1}", "ptr") for start in starts[:-1]]
        for pointer, output in zip(pointers[len(graph.inputs) :], graph.outputs):
            if output.source:
                _Output(thread, graph, pointers).write(output.source, pointer)
        return thread

    parameters, symbol = [kind for some in kinds for kind in some], symbol_for(name)
    define_entry(code, symbol, parameters, _THREADS, body)
    largest = max(range(len(tensors)), key=lambda n: (written[n].count(UNKNOWN), abs(math.prod(written[n]))))
    facts = {"hostShapes": shapes, "deviceShapes": shapes, "targetInfo": ""}
    blocks: int | list[Any] = ["*".join(shapes[largest]), 4 * _THREADS]
    if UNKNOWN not in written[largest]:
        blocks = max(1, -(-tensors[largest].size // (4 * _THREADS)))
    return Source(code.text(), symbol, parameters, blocks, _THREADS, 0, 0, ["dynamic"], facts)


def _check(graph: Graph) -> None:
    after_reduction: set[int] = set()
    if graph.writes or len(graph.ops) > _MOST_OPS or any(x.dtype.kind == "c" for x in graph.inputs):
        raise UnfitError(f"a kernel for unknown sizes has no Assign, no complex number, and at most {_MOST_OPS} ops")
    for op in graph.ops:
        reduced = [x for x in op.inputs if x.id in after_reduction]
        repeats = op.name in REDUCTIONS or any(
            not same_layout(as_written(x.shape), as_written(op.output.shape)) for x in reduced
        )
        if op.name not in _PRIMITIVES or op.output.dtype.kind == "c" or (reduced and repeats):
            raise UnfitError(
                f"op_desc[{op.origin}]: a kernel for unknown sizes cannot have this op; --dim gives the sizes"
            )
        if reduced or op.name in REDUCTIONS:
            after_reduction.add(op.output.id)


def _position(at: At, shape: Shape) -> Index:
    return functools.reduce(lambda outer, axis: plus(times(outer, shape[axis]), at[axis]), range(1, len(at)), at[0])


class _Output:
    def __init__(self, thread: Thread, graph: Graph, pointers: Sequence[Value]) -> None:
        self._thread, self._code = thread, thread.code
        self._producers = {op.output.id: op for op in graph.ops}
        self._inputs = {x.id: pointer for x, pointer in zip(graph.inputs, pointers)}
        self._known: dict[tuple[int, At], Value] = {}
        self._member: Index = 0
        self._team = 1

    def write(self, tensor: Tensor, pointer: Value) -> None:
        thread, code = self._thread, self._code
        self._team = WARP if self._reduces_last_axis(tensor, set()) else 1
        self._member = thread.number & WARP - 1 if self._team > 1 else 0

        def one(position: Value, _: list[Value]) -> list[Value]:
            x = conversions.to_stored(self._value(tensor, tuple(digits(position, tensor.shape))))
            is_first = self._member.equals(0) if isinstance(self._member, Value) else None
            thread.only_if(is_first, lambda: thread.store(code.offset(pointer, position, x.element), x))
            return []

        # The loader works the number of blocks out in float32, so it may come out short.
        first = (thread.block * _THREADS + thread.number).binary("udiv", self._team)
        self._loop(first, tensor.size, thread.register("nctaid") * (_THREADS // self._team), one, [])

    def _reduces_last_axis(self, tensor: Tensor, seen: set[int]) -> bool:
        op = self._producers.get(tensor.id)
        if not op or tensor.id in seen:
            return False
        seen.add(tensor.id)
        if op.name in REDUCTIONS:
            return len(op.inputs[0].shape) - 1 in op.attrs["axes"]
        return any(self._reduces_last_axis(x, seen) for x in op.inputs)

    def _loop(
        self,
        first: Index,
        stop: Index,
        step: Index,
        body: Callable[[Value, list[Value]], list[Value]],
        carried: list[Value],
    ) -> list[Value]:
        def iteration(now: list[Value]) -> tuple[list[Value], Value]:
            outer, self._known = self._known, {}
            following, self._known = [now[0] + step, *body(now[0], now[1:])], outer
            return following, following[0] < stop

        start = as_value(self._code, first)
        return self._code.when(start < stop, lambda: self._code.repeat([start, *carried], iteration)[1:], carried)

    def _value(self, tensor: Tensor, at: At) -> Value:
        if (tensor.id, at) not in self._known:
            op = self._producers.get(tensor.id)
            self._known[tensor.id, at] = self._compute(op, at) if op else self._load(tensor, at)
        return self._known[tensor.id, at]

    def _load(self, tensor: Tensor, at: At) -> Value:
        code, element = self._code, conversions.stored_element(tensor.dtype)
        if tensor.value is not None and len(tensor.value) == 1:
            return conversions.constant(code, tensor.value[0], tensor.dtype)
        base = self._inputs.get(tensor.id) or conversions.table(code, tensor.value or (), tensor.dtype)
        place = code.offset(base, _position(at, tensor.shape), element)
        return conversions.from_stored(self._thread.load(place, element), tensor.dtype)

    def _compute(self, op: Op, at: At) -> Value:
        source, shape = op.inputs[0], op.output.shape
        if op.name in REDUCTIONS:
            return self._reduce(op, at)
        if op.name == "Transpose":
            return self._value(source, tuple(at[op.attrs["perm"].index(axis)] for axis in range(len(at))))
        if op.name == "Reshape":
            return self._value(source, tuple(digits(_position(at, shape), source.shape)))
        operands = [self._value(x, self._broadcast(x, at, shape)) for x in op.inputs]
        if op.name == "BroadcastTo":
            return operands[0]
        last = op.inputs[-1]
        known = last.value[0] if last.value and len(last.value) == 1 and is_known(*last.value) else None
        return elementwise.apply(op.name, operands, last.dtype, op.output.dtype, known)

    def _broadcast(self, operand: Tensor, at: At, shape: Shape) -> At:
        """An unknown extent may turn out to be 1."""
        rank = len(operand.shape)
        return tuple(
            times(index, int(extent != 1) if extent == whole else differs(extent, 1))
            for index, extent, whole in zip(at[-rank:], operand.shape, shape[-rank:])
        )

    def _reduce(self, op: Op, at: At) -> Value:
        (source,), axes, dtype = op.inputs, op.attrs["axes"], op.output.dtype
        reduced = tuple(source.shape[axis] for axis in axes)

        def take(position: Value, total: list[Value]) -> list[Value]:
            moving = dict(zip(axes, digits(position, reduced)))
            x = self._value(source, tuple(moving.get(axis, index) for axis, index in enumerate(at)))
            return [elementwise.accumulate(op.name, total[0], x, dtype, 1)]

        held = conversions.held_element(dtype)
        running = "double" if op.name == "ReduceSum" and dtype == FLOAT32 else held
        empty = self._code.constant(identity_of(op.name, dtype), running)
        (total,) = self._loop(self._member, functools.reduce(times, reduced), self._team, take, [empty])
        for bit in range(self._team.bit_length() - 1):
            total = elementwise.combine(op.name, total, self._thread.shuffle(total, 1 << bit), dtype)
        return total.convert("fptrunc", held)
