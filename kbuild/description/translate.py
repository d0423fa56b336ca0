"""Checks what a description means, and translates its ops into primitives."""

import math
from collections.abc import Mapping
from typing import Any

from kbuild.description.builder import Builder
from kbuild.description.errors import DescriptionError, InvalidOpError, UnsupportedOpError
from kbuild.description.graph import UNKNOWN, Graph, Output, Shape, Tensor, same_layout
from kbuild.description.json_reader import WrittenOp, WrittenTensor, constant_elements, dtype_of
from kbuild.description.order import in_dependency_order
from kbuild.description.rules import FOR_UNKNOWN_EXTENTS, RULES, Call

# In any other layout, an op's shapes follow the vendor's rules, and a mismatch is no proof of a fault.
_PLAIN_FORMATS = frozenset({"", "DefaultFormat", "ND", "NCHW", "NHWC", "NCDHW", "NDHWC"})


def _agree(left: Shape, right: Shape) -> bool:
    return len(left) == len(right) and all(a == b or UNKNOWN in (a, b) for a, b in zip(left, right))


class Translation:
    def __init__(
        self,
        inputs: list[WrittenTensor],
        ops: list[WrittenOp],
        outputs: list[WrittenTensor],
        target_info: Mapping[str, Any],
        version: int = 0,
        process: str = "cpu",
    ) -> None:
        self._inputs, self._ops, self._outputs = inputs, ops, outputs
        self.target_info, self.version, self.process = target_info, version, process
        self.builder = Builder()
        self.unsupported = ""
        every = (*inputs, *(tensor for op in ops for tensor in (*op.inputs, *op.outputs) if tensor.value is None))
        self._least_extent = min((min(tensor.shape) for tensor in every), default=0)
        self.dynamic = self._least_extent < 0
        self.tensors: dict[str, Tensor] = {}
        self._storage: dict[str, int] = {}  # the input that a name is, or is a reshaping of
        self._writes: dict[int, Tensor] = {}
        self.unwritten: set[str] = set()  # results that stand for a written input, whose declared shapes may be false
        self.echoes: set[str] = set()  # those of them that a model can read: the results of `Assign`
        self.integer_quotients: dict[str, tuple[Tensor, Tensor]] = {}  # the operands of each `Div` into an integer
        self.atomic_sums: set[str] = set()
        self.sticky_flags: set[str] = set()  # the results of `ElemAny`: several kernels set one flag, none clears it
        self._accumulators: set[int] = set()

    def run(self) -> Graph | None:
        ordered = in_dependency_order(self._inputs, self._ops, self._outputs)
        if self._least_extent < UNKNOWN:
            self.unsupported = "the rank of a tensor is unknown (-2)"
            return None
        inputs = []
        for position, written in enumerate(self._inputs):
            inputs.append(self._declare(written, f"input_desc[{written.group}]"))
            self.tensors.setdefault(written.name, inputs[-1])
            self._storage.setdefault(written.name, position)
        for op in ordered:
            self._translate(op)
        outputs = tuple(self._output(written, position) for position, written in enumerate(self._outputs))
        echoes = frozenset(n for n, written in enumerate(self._outputs) if written.name in self.echoes)
        graph = Graph(
            tuple(inputs), tuple(self.builder.ops), outputs, self._writes, echoes, frozenset(self._accumulators)
        )
        return None if self.unsupported else graph

    def _translate(self, op: WrittenOp) -> None:
        place = f"op_desc[{op.position}]"
        self.builder.origin = op.position
        try:
            if op.name not in RULES:
                raise UnsupportedOpError("is an unknown op")
            if self.dynamic and op.name not in FOR_UNKNOWN_EXTENTS and self._has_unknown_operand(op):
                raise UnsupportedOpError("needs known sizes; --dim gives them")
            produced = RULES[op.name](Call(op, self))
            results = [produced] if isinstance(produced, Tensor) else produced
            if len(results) != len(op.outputs):
                raise InvalidOpError(f"has {len(results)} outputs, but {len(op.outputs)} are declared")
            for result, declared in zip(results, op.outputs):
                self.tensors[declared.name] = self._as_declared(result, declared, place)
        except (InvalidOpError, UnsupportedOpError) as error:
            plain = all(tensor.format in _PLAIN_FORMATS for tensor in (*op.inputs, *op.outputs))
            if isinstance(error, InvalidOpError) and plain and not self.dynamic:
                raise DescriptionError(place, f"{op.name}: {error}") from None
            self.unsupported = self.unsupported or f"{place}: {op.name[:80]!r} {error}"
            for position, declared in enumerate(op.outputs):
                self.tensors[declared.name] = self._declare(declared, f"{place}.output_desc[{position}]")

    def _has_unknown_operand(self, op: WrittenOp) -> bool:
        return any(UNKNOWN in self.tensors[x.name].shape for x in op.inputs if x.name in self.tensors)

    def _shaped_as(self, tensor: Tensor, declared: Shape) -> Tensor | None:
        if self.dynamic and _agree(tensor.shape, declared):
            return tensor
        return self.builder.reshape(tensor, declared) if same_layout(tensor.shape, declared) else None

    def _as_declared(self, result: Tensor, declared: WrittenTensor, place: str) -> Tensor:
        if declared.name in self.unwritten:
            return result
        shaped = self._shaped_as(result, declared.shape)
        if shaped is None:
            raise InvalidOpError(f"the inputs give shape {list(result.shape)}, but {list(declared.shape)} is declared")
        return self.builder.cast(shaped, dtype_of(declared, f"{place}.output_desc"))

    def _declare(self, written: WrittenTensor, place: str) -> Tensor:
        try:
            return self.builder.tensor(written.shape, dtype_of(written, place))
        except InvalidOpError as error:
            raise DescriptionError(place, str(error)) from None

    def _output(self, written: WrittenTensor, position: int) -> Output:
        place = f"output_desc[{position}]"
        declared = self._declare(written, place)
        if written.name not in self.unwritten:
            return Output(declared, self.operand(written, place))
        # From version 2, a result that nothing reads is declared [1]. Before, all were at their size, and unread.
        value = self.tensors[written.name]
        may_be_read = self.version >= 2 and written.name in self.echoes and value.shape == declared.shape
        return Output(declared, self.builder.cast(value, declared.dtype) if may_be_read else None)

    def operand(self, written: WrittenTensor, place: str) -> Tensor:
        """The tensor that an op or the kernel's outputs name."""
        if written.value is not None and written.name not in self.tensors:
            return self._constant(written, place)
        tensor = self.tensors[written.name]
        if tensor.shape == written.shape and tensor.dtype.name == written.type_name:
            return tensor
        if written.name in self.unwritten and written.shape == (1,):
            return tensor
        shaped = self._shaped_as(tensor, written.shape)
        if tensor.dtype != dtype_of(written, place) or shaped is None:
            raise DescriptionError(
                place,
                f"{written.name!r} is {tensor.dtype} {list(tensor.shape)}, "
                f"but is declared here as {written.type_name} {list(written.shape)}",
            )
        return shaped

    def _constant(self, written: WrittenTensor, place: str) -> Tensor:
        elements = constant_elements(written.value)
        if elements is None:
            raise DescriptionError(place, f"the value of the constant {written.name!r} must hold only numbers")
        size = math.prod(written.shape)
        if len(elements) != size or min(written.shape) < 0:
            shape = list(written.shape)
            raise DescriptionError(place, f"the constant has {len(elements)} values, but shape {shape} needs {size}")
        try:
            return self.builder.constant(elements, dtype_of(written, place), written.shape)
        except InvalidOpError as error:
            raise DescriptionError(place, str(error)) from None

    def share_storage(self, name: str, original: str) -> None:
        if original in self._storage:
            self._storage[name] = self._storage[original]

    def accumulate_into(self, name: str) -> None:
        if name in self._storage:
            self._accumulators.add(self._storage[name])

    def write(self, name: str, value: Tensor) -> None:
        """An `Assign` to anything but an input has no effect that could be seen."""
        if name in self._storage:
            self._writes[self._storage[name]] = value
