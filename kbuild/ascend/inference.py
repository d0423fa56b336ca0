"""Infers a description again for the types, formats and shapes that the graph engine chose."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

from kbuild.ascend.step import PRODUCTS, REDUCING, Step
from kbuild.ascend.tensors import ND, EngineError, Placed
from kbuild.description import Description
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.json_reader import read_inputs, read_op, read_outputs
from kbuild.description.order import in_dependency_order


class Inference:
    """`arguments` are the engine's: the inputs, then the outputs. Raises `EngineError`."""

    def __init__(self, description: Description, arguments: Sequence[Any]) -> None:
        self._description, document = description, description.document
        self.inputs, self.outputs = read_inputs(document), read_outputs(document)
        if len(arguments) != len(self.inputs) + len(self.outputs):
            counts = f"{len(self.inputs)} inputs and {len(self.outputs)} outputs"
            raise EngineError(f"it has {counts}, but the engine passed {len(arguments)} tensors")
        given = list(map(Placed.given, arguments, (*self.inputs, *self.outputs)))
        self._expected = given[len(self.inputs) :]
        self.tensors = {tensor.name: Placed.declared(tensor) for tensor in self.outputs if tensor.value is not None}
        self.tensors.update(zip((tensor.name for tensor in self.inputs), given))
        self.steps: list[Step] = []
        ops = [read_op(op, position) for position, op in enumerate(document["op_desc"])]
        for op in in_dependency_order(self.inputs, ops, self.outputs):
            # Reshape's second operand is never read, and may be neither a constant nor defined.
            kept = [t._replace(value=[]) if t.value is None and t.name not in self.tensors else t for t in op.inputs]
            step = Step(description, op._replace(inputs=kept), [self.tensors[t.name] for t in kept if t.value is None])
            try:
                self.tensors.update(zip((tensor.name for tensor in op.outputs), step.results()))
            except (InvalidOpError, UnsupportedOpError) as error:
                raise EngineError(f"op_desc[{op.position}]: {op.name}: {error}") from None
            self.steps.append(step)

    def document(self, kernel_name: str) -> dict[str, Any]:
        """The description to build."""
        self._check_outputs()
        document = copy.deepcopy(self._description.document)
        for owner in (document, *document["op_desc"]):
            for tensor in (*_inputs_of(owner), *owner["output_desc"]):
                if tensor.get("value") is None and tensor["tensor_name"] in self.tensors:
                    tensor.update(self.tensors[tensor["tensor_name"]].written())
        for step in self.steps:
            _update_parameters(document["op_desc"][step.op.position], step, self.tensors[step.op.outputs[0].name])
        return document | {"op": kernel_name, "op_ori": document["op"], "backend": "GE"}

    def _check_outputs(self) -> None:
        """A kernel that writes something else than the engine allocates would corrupt the device's memory."""
        unread = {step.op.outputs[0].name for step in self.steps if step.op.name in ("Assign", "InplaceAssign")}
        for position, (tensor, expected) in enumerate(zip(self.outputs, self._expected)):
            found = self.tensors[tensor.name]
            sizes_agree = min(expected.shape) < 0 or math.prod(found.shape) == math.prod(expected.shape)
            if tensor.name not in unread and not (found[:2] == expected[:2] and sizes_agree):
                raise EngineError(
                    f"output_desc[{position}]: these inputs give {found.dtype} {list(found.shape)} in {found.format}, "
                    f"but the engine expects {expected.dtype} {list(expected.shape)} in {expected.format}"
                )


def _inputs_of(owner: dict[str, Any]) -> Iterator[dict[str, Any]]:
    return (tensor for group in owner["input_desc"] or () for tensor in group)


def _update_parameters(op: dict[str, Any], step: Step, result: Placed) -> None:
    """Constants and attributes that repeat a type, a format or a shape."""
    inputs = list(_inputs_of(op))
    is_arithmetic = op["name"] not in ("Cast", "Reshape", "BroadcastTo", *REDUCING)
    for constant in (tensor for tensor in inputs if is_arithmetic and tensor.get("value") is not None):
        if constant["data_type"].startswith(("float", "bfloat")):
            constant["data_type"] = step.follower_type(constant["data_type"], [x.dtype for x in step.operands])
    if op["name"] in PRODUCTS:
        left, right = (tensor.get("format", "DefaultFormat") for tensor in inputs[:2])
        _set_attributes(op, "str", left_format=left, right_format=right, dst_type=result.dtype)
    elif op["name"] in REDUCING and result.format != ND and not step.is_packed_already:
        _set_parameter(op, "axis", step.reduced_axes())  # the rank has grown, so none may count from the end
    elif op["name"] in ("Reshape", "BroadcastTo"):
        _set_parameter(op, "shape", list(result.shape))


def _set_parameter(op: dict[str, Any], name: str, values: list[int]) -> None:
    """It is the second operand in format version 2, and an attribute before that."""
    inputs = list(_inputs_of(op))
    if len(inputs) > 1:
        inputs[1].update(value=values, shape=[len(values)])
    else:
        _set_attributes(op, "listInt", **{name: values})


def _set_attributes(op: dict[str, Any], data_type: str, **values: Any) -> None:
    others = [attribute for attribute in op.get("attr") or () if attribute["name"] not in values]
    op["attr"] = others + [{"data_type": data_type, "name": name, "value": value} for name, value in values.items()]
