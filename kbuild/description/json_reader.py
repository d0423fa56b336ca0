"""Tensors and ops as a description spells them.

These readers accept just what `schema.json` accepts. They raise a bare `MalformedError` on anything else, so that the
schema, which costs more than the rest of parsing, runs only to explain a fault.
"""

import re
from types import MappingProxyType
from typing import Any, NamedTuple

from kbuild.description.dtypes import DTYPES, DType
from kbuild.description.errors import DescriptionError, MalformedError
from kbuild.description.graph import Shape
from kbuild.description.named_sizes import Names, with_values
from kbuild.description.sizes import Size

MAX_RANK = 32
_NUMBERS = (int, float, bool, Size)
_NO_NAMES: Names = MappingProxyType({})


class WrittenTensor(NamedTuple):
    name: str
    shape: Shape  # a scalar's is (1,)
    type_name: str
    format: str
    value: Any  # None unless it is a constant
    group: int  # its position in the op's `input_desc`
    symbols: Any = None  # its `symbolic_shape`, unchecked


class WrittenOp(NamedTuple):
    name: str
    inputs: list[WrittenTensor]
    outputs: list[WrittenTensor]
    attrs: dict[str, Any]
    position: int  # in `op_desc`


def field(owner: Any, key: str, kind: type) -> Any:
    value = owner.get(key) if type(owner) is dict else None
    if type(value) is not kind:
        raise MalformedError
    return value


def read_tensor(written: Any, group: int = 0, names: Names = _NO_NAMES) -> WrittenTensor:
    shape = field(written, "shape", list)
    for extent in shape:
        if (type(extent) is not int or extent < -2) and not (type(extent) is str and re.search("n[0-9]", extent)):
            raise MalformedError
    layout, value = written.get("format", ""), written.get("value")
    if names or str in map(type, shape):
        shape, value = with_values(shape, names), with_values(value, names, is_shape=False)
    if len(shape) > MAX_RANK or type(layout) is not str or type(value) is dict:
        raise MalformedError
    name, type_name = field(written, "tensor_name", str), field(written, "data_type", str)
    return WrittenTensor(name, tuple(shape) or (1,), type_name, layout, value, group, written.get("symbolic_shape"))


def read_inputs(owner: dict[str, Any], names: Names = _NO_NAMES) -> list[WrittenTensor]:
    groups = owner.get("input_desc", False)
    if groups is None:
        return []
    if type(groups) is not list or any(type(group) is not list for group in groups):
        raise MalformedError
    return [read_tensor(tensor, position, names) for position, group in enumerate(groups) for tensor in group]


def read_outputs(owner: dict[str, Any], names: Names = _NO_NAMES) -> list[WrittenTensor]:
    outputs = [read_tensor(tensor, 0, names) for tensor in field(owner, "output_desc", list)]
    if not outputs:
        raise MalformedError
    return outputs


def read_op(written: Any, position: int, names: Names = _NO_NAMES) -> WrittenOp:
    name = field(written, "name", str)
    listed = written.get("attr")
    attrs = {}
    if type(listed) is list:
        attrs = {field(attr, "name", str): attr.get("value") for attr in listed}
    elif listed is not None and listed != {}:
        raise MalformedError
    return WrittenOp(name, read_inputs(written, names), read_outputs(written, names), attrs, position)


def constant_elements(value: Any) -> list[Any] | None:
    """A constant's numbers in row-major order, or None if it holds anything else."""
    elements = [value]
    while elements and all(type(element) is list for element in elements):
        elements = [inner for element in elements for inner in element]
    return elements if all(type(element) in _NUMBERS for element in elements) else None


def dtype_of(written: WrittenTensor, place: str) -> DType:
    if written.type_name not in DTYPES:
        raise DescriptionError(place, f"{written.type_name[:40]!r} is not a type; the types are {', '.join(DTYPES)}")
    return DTYPES[written.type_name]
