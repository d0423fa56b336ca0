"""Checks what a description means, and translates its ops into primitives."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from kbuild.description.builder import Builder
from kbuild.description.dtypes import INT32
from kbuild.description.errors import DescriptionError, InvalidOpError, UnsupportedOpError
from kbuild.description.graph import UNKNOWN, Check, Graph, Output, Shape, Tensor, as_written, same_layout
from kbuild.description.json_reader import (
    WrittenOp,
    WrittenTensor,
    constant_elements,
    dtype_of,
    read_inputs,
    read_op,
    read_outputs,
)
from kbuild.description.named_sizes import Names, names_in
from kbuild.description.order import in_dependency_order
from kbuild.description.rules import RULES, Call
from kbuild.description.sizes import Condition, UnknownSizeError, differs, is_known, only_atom, unknown_extent

# In any other layout, an op's shapes follow the vendor's rules, and a mismatch is no proof of a fault.
_PLAIN_FORMATS = frozenset({"", "DefaultFormat", "ND", "NCHW", "NHWC", "NCDHW", "NDHWC"})
# The sign of a zero operand of these can change only the sign of a zero result.
_PASSING_ZEROS_ON = ("Add", "Sub", "Cast", "Reshape", "BroadcastTo")
_LIKELY_ELEMENTS, _LEAST_HINT = 1 << 20, 32


def _agree(left: Shape, right: Shape) -> bool:
    """Of a real shape and a declared one."""
    pairs = zip(left, as_written(left), right)
    return len(left) == len(right) and all(
        a == b or (UNKNOWN in (written, b) and is_known(b)) for a, written, b in pairs
    )


def _filled_in(declared: Shape, shape: Shape) -> Shape | None:
    """The declared shape with the extents of the real one, if they differ only in axes of 1."""
    if _agree(shape, declared):
        return shape
    moving = [extent for extent in shape if extent != 1]
    if declared.count(UNKNOWN) == 1 and is_known(*declared) and same_layout(shape, ones := tuple(map(abs, declared))):
        return ones
    if not _agree(tuple(moving), tuple(extent for extent in declared if extent != 1)):
        return None
    return tuple(1 if extent == 1 else moving.pop(0) for extent in declared)


def _hint_for(tensors: Sequence[WrittenTensor]) -> int:
    """One guess for every unknown extent, at which the largest tensor is of a usual size."""
    guesses = [
        (_LIKELY_ELEMENTS / abs(math.prod(x.shape))) ** (1 / x.shape.count(UNKNOWN))
        for x in tensors
        if UNKNOWN in x.shape and 0 not in x.shape
    ]
    return max(_LEAST_HINT, int(min(guesses, default=0)))


class Translation:
    def __init__(
        self,
        inputs: list[WrittenTensor],
        ops: list[WrittenOp],
        outputs: list[WrittenTensor],
        target_info: Mapping[str, Any],
        version: int = 0,
        process: str = "cpu",
        names: Names | None = None,
    ) -> None:
        self.names = names or {}  # the sizes that the description spells out
        self._inputs, self._ops, self._outputs = inputs, ops, outputs
        self.target_info, self.version, self.process = target_info, version, process
        self.builder = Builder()
        self.unsupported = ""  # the first cause
        self.refused_ops: list[str] = []
        self.checks: list[Check] = []
        every = (*inputs, *(tensor for op in ops for tensor in (*op.inputs, *op.outputs) if tensor.value is None))
        shapes = (filter(is_known, tensor.shape) if names else tensor.shape for tensor in every)
        self._least_extent = min((min(shape, default=0) for shape in shapes), default=0)
        self.dynamic = self._least_extent < 0 or bool(names)
        self._hint = _LEAST_HINT if names else _hint_for(every) if self.dynamic else 0
        self._by_symbol: dict[str, int] = {}
        self.tensors: dict[str, Tensor] = {}
        self._storage: dict[str, int] = {}  # the input that a name is, or is a reshaping of
        self._writes: dict[int, Tensor] = {}
        self.unwritten: set[str] = set()  # results that stand for a written input, whose declared shapes may be false
        self.assign_results: set[str] = set()  # those of them that a model can read: the results of `Assign`
        self.integer_quotients: dict[str, tuple[Tensor, Tensor]] = {}  # the operands of each `Div` into an integer
        self.wrapped_indices: dict[str, Tensor] = {}  # what the unfused `GatherD` leaves in its tensor of indices
        self.lstm_runs: dict[tuple[Tensor, ...], Any] = {}  # by their operands
        self.atomic_sums: set[str] = set()
        self.sticky_flags: set[str] = set()  # the results of `ElemAny`: several kernels set one flag, none clears it
        self._accumulators: set[int] = set()
        self.subtrahends = {op.inputs[1].name for op in ops if op.name == "Sub" and len(op.inputs) == 2}

    @classmethod
    def of(cls, document: dict[str, Any]) -> "Translation":
        """Raises `MalformedError` or `DescriptionError`."""
        names = names_in(document)
        ops = [read_op(op, position, names) for position, op in enumerate(document["op_desc"])]
        facts = document.get("target_info") or {}, document.get("version", 0), document["process"]
        return cls(read_inputs(document, names), ops, read_outputs(document, names), *facts, names)

    def run(self, shapes: Sequence[Shape] = (), is_fragment: bool = False) -> Graph | None:
        """`shapes` stand for those of the inputs. Of a fragment of a model, only `tensors` is worked out."""
        ordered = in_dependency_order(self._inputs, self._ops, self._outputs)
        if self._least_extent < UNKNOWN:
            self.unsupported = "the rank of a tensor is unknown (-2)"
            return None
        inputs = []
        for position, written in enumerate(self._inputs):
            shaped = written._replace(shape=shapes[position]) if shapes else written
            inputs.append(self._declare(shaped, f"input_desc[{written.group}]", position))
            self._learn_symbols(written, inputs[-1])
            self.tensors.setdefault(written.name, inputs[-1])
            self._storage.setdefault(written.name, position)
        for op in ordered:
            self._translate(op)
        if is_fragment:
            return None
        self._hold_to_named_sizes()
        outputs = tuple(self._output(written, position) for position, written in enumerate(self._outputs))
        assign_results = frozenset(n for n, written in enumerate(self._outputs) if written.name in self.assign_results)
        b, status, writes = self.builder, self._status(), self._writes
        if status:
            has_failed = b.apply("NotEqual", status, 0)
            writes = {
                position: b.select(has_failed, b.reshape(inputs[position], x.shape), x)
                for position, x in writes.items()
            }
        graph = Graph(
            tuple(inputs),
            tuple(b.ops),
            outputs,
            writes,
            assign_results,
            frozenset(self._accumulators),
            tuple(b.conditions),
        )
        return None if self.unsupported else graph._replace(status=status, checks=tuple(self.checks))

    def _hold_to_named_sizes(self) -> None:
        """A call must have the shapes that the description spells out."""
        conditions, tensors = self.builder.conditions, (*self._inputs, *self._outputs)
        for name, size in self.names.items():
            atom = only_atom(size, "extent")
            assert atom
            position, axis = atom.operands
            if position >= len(self._inputs) or self._inputs[position].shape[axis : axis + 1] != (size,):
                raise DescriptionError("sizes", f"axis {axis} of input {position} must be {name!r}")
            conditions[Condition(differs(size, 0), 1)] = None
        for position, tensor in enumerate(tensors if self.names else ()):
            for axis, extent in enumerate(tensor.shape):
                if not is_known(extent) and extent != (given := unknown_extent(position, axis, 1, self._hint)):
                    conditions[Condition(given, extent)] = None

    @functools.cached_property
    def signed_zeros(self) -> set[str]:
        """The tensors in which -0.0 for 0.0 could change a result. The maximum of a softmax is not among them."""
        names = {written.name for written in self._outputs}
        for op in reversed(in_dependency_order(self._inputs, self._ops, self._outputs)):
            if op.name != "Exp" and (op.name not in _PASSING_ZEROS_ON or any(x.name in names for x in op.outputs)):
                names.update(x.name for x in op.inputs)
        return names

    def _status(self) -> Tensor | None:
        b, status = self.builder, None
        for number, (is_wrong, _) in reversed(list(enumerate(self.checks, 1))):
            has_failed = b.reshape(b.reduce("ReduceMax", is_wrong, range(len(is_wrong.shape))), (1,))
            status = b.select(has_failed, b.constant([number], INT32), status or 0)
        return status

    def _translate(self, op: WrittenOp) -> None:
        place = f"op_desc[{op.position}]"
        self.builder.origin = op.position
        try:
            if op.name not in RULES:
                raise UnsupportedOpError("is an unknown op")
            expand, attributes, _ = RULES[op.name]
            attributes.check(op.attrs)
            produced = expand(Call(op, self, attributes))
            results = [produced] if isinstance(produced, Tensor) else produced
            if len(results) != len(op.outputs):
                raise InvalidOpError(f"has {len(results)} outputs, but {len(op.outputs)} are declared")
            for result, declared in zip(results, op.outputs):
                self.tensors[declared.name] = self._as_declared(result, declared, place)
                self._learn_symbols(declared, self.tensors[declared.name])
        except (InvalidOpError, UnsupportedOpError) as error:
            plain = all(tensor.format in _PLAIN_FORMATS for tensor in (*op.inputs, *op.outputs))
            if isinstance(error, InvalidOpError) and plain and not self.dynamic:
                raise DescriptionError(place, f"{op.name}: {error}", op=op.name) from None
            self.unsupported = self.unsupported or f"{place}: {op.name[:80]!r} {error}"
            self.refused_ops.append(op.name)
            for position, declared in enumerate(op.outputs):
                self.tensors[declared.name] = self._declare(declared, f"{place}.output_desc[{position}]", UNKNOWN)

    def _learn_symbols(self, written: WrittenTensor, tensor: Tensor) -> None:
        if type(written.symbols) is list and len(written.symbols) == len(tensor.shape):
            for symbol, extent in zip(written.symbols, tensor.shape):
                self._by_symbol.setdefault(str(symbol), extent)

    def shape_by_symbols(self, written: WrittenTensor) -> Shape:
        """Its declared shape, in which each unknown extent must bear the symbol of one that came earlier."""
        if UNKNOWN not in written.shape:
            return written.shape
        symbols = written.symbols if type(written.symbols) is list else []
        found = (self._by_symbol.get(str(symbol), UNKNOWN) for symbol in symbols)
        shape = tuple(by_symbol if extent == UNKNOWN else extent for extent, by_symbol in zip(written.shape, found))
        if UNKNOWN in shape or len(shape) != len(written.shape):
            raise UnknownSizeError
        return shape

    def _shaped_as(self, tensor: Tensor, declared: Shape) -> Tensor | None:
        if self.dynamic:
            shape = _filled_in(declared, tensor.shape)
            return self.builder.reshape(tensor, shape) if shape else None
        return self.builder.reshape(tensor, declared) if same_layout(tensor.shape, declared) else None

    def _as_declared(self, result: Tensor, declared: WrittenTensor, place: str) -> Tensor:
        if declared.name in self.unwritten:
            return result
        shaped = self._shaped_as(result, declared.shape)
        if shaped is None:
            raise InvalidOpError(
                f"the inputs give shape {list(as_written(result.shape))}, but {list(declared.shape)} is declared"
            )
        return self.builder.cast(shaped, dtype_of(declared, f"{place}.output_desc"))

    def _declare(self, written: WrittenTensor, place: str, argument: int) -> Tensor:
        shape = written.shape
        if UNKNOWN in shape:
            shape = tuple(
                unknown_extent(argument, a, 0, self._hint) if n == UNKNOWN else n for a, n in enumerate(shape)
            )
        try:
            return self.builder.tensor(shape, dtype_of(written, place))
        except InvalidOpError as error:
            raise DescriptionError(place, str(error)) from None

    def _output(self, written: WrittenTensor, position: int) -> Output:
        place = f"output_desc[{position}]"
        declared = self._declare(written, place, len(self._inputs) + position)
        source = self._source(written, place)
        if source and not is_known(source.size, declared.size):
            self.builder.can_equal(source.size, declared.size)
        return Output(declared, source)

    def _source(self, written: WrittenTensor, place: str) -> Tensor | None:
        if written.name not in self.unwritten:
            return self.operand(written, place)
        # From version 2, a result that nothing reads is declared [1]. Before, all were at their size, and unread.
        value = self.tensors[written.name]
        is_whole = value.size == 1 if written.shape == (1,) and self.dynamic else _agree(value.shape, written.shape)
        may_be_read = self.version >= 2 and written.name in self.assign_results and is_whole
        return self.builder.cast(value, dtype_of(written, place)) if may_be_read else None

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
                f"{written.name!r} is {tensor.dtype} {list(as_written(tensor.shape))}, "
                f"but is declared here as {written.type_name} {list(written.shape)}",
            )
        return shaped

    def _constant(self, written: WrittenTensor, place: str) -> Tensor:
        elements = constant_elements(written.value)
        if elements is None:
            raise DescriptionError(place, f"the value of the constant {written.name!r} must hold only numbers")
        size = math.prod(written.shape)
        if not is_known(size) or len(elements) != size or min(written.shape) < 0:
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
