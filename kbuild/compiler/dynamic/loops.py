"""One loop nest over extents that are known only at run time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kbuild.compiler.llvm import conversions, elementwise, vector_memory
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.extents import Extents
from kbuild.compiler.llvm.index_math import Index, as_value, count, plus, power_of_two_above, times
from kbuild.description.dtypes import FLOAT32, PART_OF, DType
from kbuild.description.graph import ELEMENTWISE, Op, Tensor

Axes = tuple[int | None, ...]  # the loop that runs along each axis of a tensor
Use = tuple[Tensor, Axes, int]  # and, of a complex tensor, 0 for the real part and 1 for the imaginary
Step = Callable[[list[Value]], list[Value]]


class Place(NamedTuple):
    pointer: Value
    strides: list[Index]  # along each loop


class Write(NamedTuple):
    tensor: Tensor
    pointer: Value
    reduction: Op | None = None  # that reduces `tensor` on its way
    part: int = 0


class DynamicNest:
    """Vectors run along the last loop if, at run time, every operand is contiguous there. What is left is scalar."""

    def __init__(
        self, code: Code, extents: Extents, inlined: Mapping[int, Op], memory: Mapping[int, Value], writes: list[Write]
    ) -> None:
        """A tensor is loaded if it is in `memory`, and else is a constant or is computed by its op in `inlined`."""
        writes = [write._replace(part=part) for write in writes for part in range(_parts(write.tensor))]
        self._code, self._extents, self._inlined, self._memory, self._writes = code, extents, inlined, memory, writes
        self._shape = shape = extents.of(writes[0].tensor)
        self._reductions = [write for write in writes if write.reduction]
        self._reduced = next((write.reduction.attrs["axes"] for write in writes if write.reduction), ())
        self._axes = tuple(range(len(shape)))
        self._last = max((axis for axis, extent in enumerate(shape) if extent != 1), default=0)
        self._indices: list[Index] = [0] * len(shape)
        self._width = self._used = 1

        self._uses: dict[Use, list[Use]] = {}  # operands come before what reads them
        self._loads: dict[Use, Place] = {}
        for write in writes:
            self._visit((write.tensor, self._axes, write.part))
        results = (write.reduction.output if write.reduction else write.tensor for write in writes)
        self._stores = [self._place(w.pointer, (x, self._axes, w.part)) for w, x in zip(writes, results)]
        widest = max(conversions.computed_size(_real_type(tensor)) for tensor, _, _ in self._uses)
        self._lanes = code.target.vector_bytes // widest

    def emit(self) -> None:
        order = sorted(self._axes, key=lambda axis: (axis in self._reduced, axis == self._last))
        self._kept(order)

    def _visit(self, use: Use) -> None:
        tensor, axes, part = use
        if use in self._uses:
            return
        operands: list[Use] = []
        if tensor.id in self._memory:
            self._loads[use] = self._place(self._memory[tensor.id], use)
        elif tensor.value is None and self._inlined[tensor.id].name != "Iota":
            op = self._inlined[tensor.id]
            if op.name == "Complex":
                operands = [(op.inputs[part], _operand_axes(op, op.inputs[part], axes), 0)]
            else:
                operands = [(x, _operand_axes(op, x, axes), part or int(op.name == "CImag")) for x in op.inputs]
            for operand in operands:
                self._visit(operand)
        self._uses[use] = operands

    def _place(self, pointer: Value, use: Use) -> Place:
        tensor, axes, part = use
        strides: list[Index] = [0] * len(self._shape)
        stride: Index = _parts(tensor)
        for extent, loop in zip(reversed(self._extents.of(tensor)), reversed(axes)):
            if loop is not None and extent != 1:
                strides[loop] = stride
                if isinstance(extent, Value) and extent is not self._shape[loop]:
                    strides[loop] = extent.equals(1).select(0, as_value(self._code, stride))
            stride = times(stride, extent)
        return Place(self._code.offset(pointer, part, conversions.stored_element(_real_type(tensor))), strides)

    def _address(self, place: Place, element: str) -> Value:
        offset = functools.reduce(plus, map(times, self._indices, place.strides))
        return self._code.offset(place.pointer, offset, element)

    def _range(self, axis: int, start: Index, stop: Index, width: int, step: Step, carried: list[Value]) -> list[Value]:
        def iteration(index: Index, now: list[Value]) -> list[Value]:
            self._indices[axis] = index
            if axis == self._last:
                self._width, self._used = power_of_two_above(width), width
            return step(now)

        def loop() -> list[Value]:
            return count(self._code, start, stop, width, iteration, carried)

        if isinstance(start, int) and isinstance(stop, int):
            return loop() if start < stop else carried
        return self._code.when(as_value(self._code, start) < stop, loop, carried)

    def _loop(self, axis: int, step: Step, carried: list[Value]) -> list[Value]:
        extent, lanes = self._shape[axis], self._lanes
        if axis != self._last:
            return self._range(axis, 0, extent, 1, step, carried)
        whole = extent & -lanes
        strides = [place.strides[axis] for place in self._loads.values()]
        doubtful = [stride for stride in strides if isinstance(stride, Value)]
        for stride in doubtful:
            whole = stride.equals(1).select(as_value(self._code, whole), 0)
        carried = self._range(axis, 0, whole, lanes, step, carried)
        rest = extent % lanes if isinstance(extent, int) and not doubtful else 1
        return self._range(axis, whole, extent, max(1, rest), step, carried)

    def _kept(self, order: Sequence[int]) -> list[Value]:
        if order and order[0] not in self._reduced:
            return self._loop(order[0], lambda _: self._kept(order[1:]), [])
        across = self._last in self._reduced
        totals = [self._empty_total(write, self._lanes if across else self._width) for write in self._reductions]
        totals = self._within(order, totals)
        for write, place in zip(self._writes, self._stores):
            if write.reduction:
                name, dtype = write.reduction.name, write.tensor.dtype
                total = elementwise.fold(name, totals.pop(0), dtype, 1) if across else totals.pop(0)
                self._store(place, total.convert("fptrunc", conversions.held_element(dtype)))
        return []

    def _empty_total(self, write: Write, lanes: int) -> Value:
        assert write.reduction
        name, dtype = write.reduction.name, write.tensor.dtype
        element = "double" if name == "ReduceSum" and dtype == FLOAT32 else conversions.held_element(dtype)
        return self._code.constant(elementwise.identity_of(name, dtype), element, lanes)

    def _within(self, order: Sequence[int], totals: list[Value]) -> list[Value]:
        if order:
            return self._loop(order[0], lambda now: self._within(order[1:], now), totals)
        values: dict[Use, Value] = {}
        for use, operands in self._uses.items():
            values[use] = self._compute(use, [values[operand] for operand in operands])
        following: list[Value] = []
        for write, place in zip(self._writes, self._stores):
            x = values[write.tensor, self._axes, write.part]
            if write.reduction:
                total, used = totals[len(following)], self._used if self._last in self._reduced else x.lanes
                following.append(elementwise.accumulate(write.reduction.name, total, x, write.tensor.dtype, used))
            else:
                self._store(place, x)
        return following

    def _store(self, place: Place, x: Value) -> None:
        x = conversions.to_stored(x)
        stride, used = (place.strides[self._last], self._used) if x.lanes > 1 else (1, 1)
        assert isinstance(stride, int), "a result is dense"
        vector_memory.store(self._address(place, x.element), x, stride, used)

    def _compute(self, use: Use, operands: list[Value]) -> Value:
        tensor = use[0]
        if use in self._loads:
            place, element = self._loads[use], conversions.stored_element(_real_type(tensor))
            stride, address = place.strides[self._last], self._address(place, element)
            if stride == 0:
                return conversions.from_stored(self._code.load(address, element), tensor.dtype).splat(self._width)
            loaded = vector_memory.load(
                address, element, stride if isinstance(stride, int) else 1, self._used, self._width
            )
            return conversions.from_stored(loaded, tensor.dtype)
        if tensor.value is not None:
            return conversions.constant(self._code, tensor.value[0], tensor.dtype, self._width)
        op = self._inlined[tensor.id]
        if op.name == "Iota":
            (loop,) = use[1]
            first = as_value(self._code, 0 if loop is None else self._indices[loop])
            return vector_memory.ramp(
                first, int(loop == self._last), conversions.stored_element(tensor.dtype), self._used, self._width
            )
        if op.name in ELEMENTWISE - {"Complex", "CReal", "CImag"}:
            last = op.inputs[-1]
            known = last.value[0] if last.value and len(last.value) == 1 else None
            return elementwise.apply(op.name, operands, last.dtype, tensor.dtype, known)
        return operands[0]


def _real_type(tensor: Tensor) -> DType:
    return PART_OF.get(tensor.dtype, tensor.dtype)


def _parts(tensor: Tensor) -> int:
    return 2 if tensor.dtype.kind == "c" else 1


def _operand_axes(op: Op, operand: Tensor, axes: Axes) -> Axes:
    if op.name == "Transpose":
        return tuple(axes[op.attrs["perm"].index(axis)] for axis in range(len(axes)))
    if op.name == "Reshape":  # which only adds and drops axes of 1
        moving = [loop for loop, extent in zip(axes, op.output.shape) if extent != 1]
        return tuple(None if extent == 1 else moving.pop(0) for extent in operand.shape)
    return axes[len(axes) - len(operand.shape) :]
