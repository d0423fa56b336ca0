"""One op's result for operands of new types, formats and shapes."""

import functools
import math
from collections.abc import Sequence

from kbuild.ascend.architectures import DEFAULT_CHIP, architecture_of
from kbuild.ascend.tensors import BLOCK, ND, NZ, Placed
from kbuild.description import Description
from kbuild.description.builder import broadcast_shapes, normal_axis
from kbuild.description.errors import InvalidOpError
from kbuild.description.graph import ELEMENTWISE, REDUCTIONS, Shape, Tensor
from kbuild.description.json_reader import WrittenOp
from kbuild.description.rules import RULES, Call
from kbuild.description.translate import Translation

PRODUCTS = frozenset({"MatMul", "BatchMatMul"})
REDUCING = REDUCTIONS | {"ReduceMean", "ReduceAll", "ReduceAny"}
POINTWISE = ELEMENTWISE | {
    "AddN", "Assign", "FastGeLU", "GeLU", "LogicalAnd", "LogicalNot", "LogicalOr", "RealDiv", "Reciprocal", "ReLU",
    "Rsqrt", "Sigmoid", "Square", "TensorAdd",
}  # fmt: skip


class Step:
    def __init__(self, description: Description, op: WrittenOp, operands: Sequence[Placed]) -> None:
        """`operands` are the op's inputs other than constants, as they now are."""
        self.op, self.operands = op, operands
        self.declared = [tensor for tensor in op.inputs if tensor.value is None]
        self.uses_library = bool(description.document.get("enable_cce_lib"))  # hand-written kernels, in ND
        on_910b = architecture_of(description.target_info.get("arch") or DEFAULT_CHIP) == "ascend910b"
        floats = all(tensor.type_name in ("float16", "float32") for tensor in self.declared)
        self.multiplies_into_float32 = op.name in PRODUCTS and on_910b and floats and not self.uses_library

    @property
    def is_packed_already(self) -> bool:
        """Its axes and shapes then speak of the packed layout."""
        return any(Placed.declared(tensor).format != ND for tensor in (*self.declared, *self.op.outputs))

    def follower_type(self, declared_type: str, operand_types: Sequence[str]) -> str:
        """A constant or a result changes type along with the first operand that was of its type."""
        pairs = zip(self.declared, operand_types)
        return next((new for tensor, new in pairs if tensor.type_name == declared_type), declared_type)

    def result_types(self, operand_types: Sequence[str]) -> list[str]:
        if self.multiplies_into_float32:
            return ["float32"]
        declared = [tensor.type_name for tensor in self.op.outputs]
        return declared if self.op.name == "Cast" else [self.follower_type(name, operand_types) for name in declared]

    def results(self) -> list[Placed]:
        """Raises `InvalidOpError` or `UnsupportedOpError`."""
        types = self.result_types([operand.dtype for operand in self.operands])
        as_declared = [Placed.declared(tensor)._replace(dtype=dtype) for tensor, dtype in zip(self.op.outputs, types)]
        unmoved = all(new.lies_like(Placed.declared(old)) for new, old in zip(self.operands, self.declared))
        if unmoved and all(min(result.shape) >= 0 for result in as_declared):
            return as_declared
        if self.is_packed_already and self.op.name not in POINTWISE | PRODUCTS:
            raise InvalidOpError("was written for one packed layout, and takes no other format or shape")
        return [self._laid_out(dtype, shape or (1,)) for dtype, shape in zip(types, self._logical_shapes())]

    def reduced_axes(self) -> list[int]:
        rank = len(self.operands[0].logical)
        return sorted({normal_axis(axis, rank) for axis in self._call.integers("axis", 1, []) or range(rank)})

    @functools.cached_property
    def _call(self) -> Call:
        """The op on row-major operands of the logical shapes."""
        shapes = {tensor.name: operand.logical for tensor, operand in zip(self.declared, self.operands)}
        inputs = [old._replace(shape=shapes.get(old.name, old.shape), format=ND) for old in self.op.inputs]
        translation = Translation([tensor for tensor in inputs if tensor.value is None], [], [], {})
        translation.run()
        outputs = [tensor._replace(format=ND) for tensor in self.op.outputs]
        return Call(self.op._replace(inputs=inputs, outputs=outputs), translation)

    def _logical_shapes(self) -> list[Shape]:
        name, call = self.op.name, self._call
        if not call.op.inputs:
            raise InvalidOpError("has no input to give its shape")
        first = call.op.inputs[0].shape
        if name == "Assign" or (name not in RULES and call.declared_shape == self.op.inputs[0].shape):
            return [first]
        if name in POINTWISE:
            return [broadcast_shapes([tensor.shape for tensor in call.op.inputs])]
        if name in REDUCING:
            axes, keeps = self.reduced_axes(), call.flag("keep_dims", 2)
            if call.flag("skip_mode", 3) and call.declared_shape == self.op.inputs[0].shape:
                return [first]
            return [tuple(1 if axis in axes else n for axis, n in enumerate(first) if keeps or axis not in axes)]
        if name in _RESHAPINGS:
            return [_RESHAPINGS[name](call, first)]
        if name not in RULES:
            raise InvalidOpError("is an unknown op, so its shapes cannot change")
        produced = RULES[name].expand(call)
        return [tensor.shape for tensor in ([produced] if isinstance(produced, Tensor) else produced)]

    def _laid_out(self, dtype: str, logical: Shape) -> Placed:
        packed = [operand for operand in self.operands if operand.format != ND]
        if not packed:
            return Placed(dtype, ND, logical, logical)
        name, formats, lead = self.op.name, [operand.format for operand in self.operands], packed[0]
        if name in PRODUCTS and formats in ([NZ, NZ], [NZ, NZ, ND]):
            rows, columns = (math.ceil(extent / BLOCK) for extent in logical[-2:])
            return Placed(dtype, NZ, (*logical[:-2], columns, rows, BLOCK, BLOCK), logical)
        if name in POINTWISE and all(other.lies_like(lead) for other in self.operands):
            return lead._replace(dtype=dtype)
        keeps_matrices = name in POINTWISE or (name in REDUCING and self.reduced_axes()[-1] < len(lead.logical) - 2)
        if keeps_matrices and all(other.format == NZ and other.logical[-2:] == logical[-2:] for other in packed):
            return Placed(dtype, NZ, (*logical[:-2], *lead.shape[-4:]), logical)
        raise InvalidOpError(f"does not take operands in {', '.join(formats)}")


def _reshaped(call: Call, shape: Shape) -> Shape:
    """The declared shape is trusted wherever it is enough, since the operand may be uninitialised memory."""
    declared = call.declared_shape
    wanted = list(declared) if -2 not in declared and declared.count(-1) < 2 else call.integers("shape", 1)
    size = math.prod(shape)
    if -1 not in wanted and math.prod(wanted) != size:
        wanted = call.integers("shape", 1)
    known = math.prod(extent for extent in wanted if extent != -1)
    result = tuple(size // max(known, 1) if extent == -1 else extent for extent in wanted)
    if math.prod(result) != size:
        raise InvalidOpError(f"{list(shape)} cannot be reshaped to {wanted}")
    return result


def _broadcast(call: Call, shape: Shape) -> Shape:
    wanted = call.integers("shape", 1)
    padded = (1,) * (len(wanted) - len(shape)) + shape
    return broadcast_shapes([shape, tuple(own if extent == -1 else extent for extent, own in zip(wanted, padded))])


def _expanded(call: Call, shape: Shape) -> Shape:
    for axis in call.integers("axis", 1):
        position = normal_axis(axis, len(shape) + 1)
        shape = (*shape[:position], 1, *shape[position:])
    return shape


def _squeezed(call: Call, shape: Shape) -> Shape:
    axes = {normal_axis(axis, len(shape)) for axis in call.integers("axis", 1, [])}
    return tuple(extent for axis, extent in enumerate(shape) if extent != 1 or (axes and axis not in axes))


# The rules for these take the declared shape as given, and here it is the question.
_RESHAPINGS = {"Reshape": _reshaped, "BroadcastTo": _broadcast, "ExpandDims": _expanded, "Squeeze": _squeezed}
