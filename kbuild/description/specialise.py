"""Gives the unknown dimensions of a description their values."""

import copy
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kbuild.description import named_sizes
from kbuild.description.errors import DescriptionError
from kbuild.description.graph import UNKNOWN
from kbuild.description.json_reader import read_inputs, read_op, read_outputs
from kbuild.description.parse import DYNAMIC_ATTRIBUTES, Description
from kbuild.description.sizes import is_known
from kbuild.description.translate import Translation


class Dimension(NamedTuple):
    """An unknown extent of an input."""

    place: str
    group: int  # in `input_desc`
    axis: int
    names: tuple[str, ...]  # `<tensor>.<axis>`, and its symbol if it has one
    constraints: Mapping[str, int]  # of id, min, max, divisor and remainder


def unknown_dimensions(description: Description) -> list[Dimension]:
    found = []
    for group, (tensor, *_) in enumerate(filter(None, description.document["input_desc"] or ())):
        symbols = tensor.get("symbolic_shape")
        for axis in (axis for axis, extent in enumerate(tensor["shape"]) if extent in (UNKNOWN, f"n{group}_{axis}")):
            symbol = symbols[axis] if isinstance(symbols, list) and axis < len(symbols) else None
            symbol = symbol if tensor["shape"][axis] == UNKNOWN else tensor["shape"][axis]
            written = symbol if isinstance(symbol, dict) else {"name": symbol}
            constraints = {key: value for key, value in written.items() if type(value) is int}
            name = written.get("name") or (f"s{constraints['id']}" if "id" in constraints else None)
            names = (f"{tensor['tensor_name']}.{axis}", *([str(name)] if name else ()))
            found.append(Dimension(f"input_desc[{group}].shape[{axis}]", group, axis, names, constraints))
    return found


def specialise(description: Description, values: Mapping[str, int]) -> bytes:
    """The static description for these values, by any name of each dimension. Raises `DescriptionError`."""
    document = copy.deepcopy(description.document)
    dimensions = unknown_dimensions(description)
    groups = list(filter(None, document["input_desc"] or ()))
    chosen = list(zip(dimensions, _chosen(dimensions, values, description.name)))
    for dimension, value in chosen:
        groups[dimension.group][0]["shape"][dimension.axis] = value
    if document.pop(named_sizes.KEY, None):
        document.pop("model", None)  # which states other shapes
        names = {dimension.names[-1]: value for dimension, value in chosen}
        for tensor in _tensors_of(document):
            tensor |= {key: named_sizes.with_values(tensor[key], names) for key in ("shape", "value") if key in tensor}

    ops = [read_op(op, position) for position, op in enumerate(document["op_desc"])]
    translation = Translation(read_inputs(document), ops, read_outputs(document), description.target_info)
    translation.run()
    for tensor in _tensors_of(document):
        tensor.pop("symbolic_shape", None)
        if min(tensor["shape"], default=0) < 0:
            known = translation.tensors.get(tensor["tensor_name"])
            if known is None or not is_known(*known.shape):
                cause = f"the sizes of {tensor['tensor_name']!r} do not follow from those given"
                raise DescriptionError("", f"{cause}: {translation.unsupported}".rstrip(": "), description.name)
            tensor["shape"] = list(known.shape)
    document.pop("symbol_calc_expr", None)
    for op in document["op_desc"]:
        op["attr"] = [attr for attr in op.get("attr") or () if attr["name"] not in DYNAMIC_ATTRIBUTES] or None
    return json.dumps(document).encode()


def _tensors_of(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for owner in (document, *document["op_desc"]):
        for group in (*(owner["input_desc"] or ()), owner["output_desc"]):
            yield from group


def _chosen(dimensions: list[Dimension], values: Mapping[str, int], kernel: str) -> list[int]:
    """Dimensions with one id or one symbol have one value, which any of them may be given."""

    def identity(dimension: Dimension) -> object:
        return dimension.constraints.get("id", dimension.names[-1])

    given: dict[object, tuple[str, int]] = {}
    for dimension in dimensions:
        for name in (name for name in dimension.names if name in values):
            other, value = given.setdefault(identity(dimension), (name, values[name]))
            if value != values[name]:
                cause = f"{name} = {values[name]} and {other} = {value}, but they are the same dimension"
                raise DescriptionError(dimension.place, cause, kernel)
    for dimension in dimensions:
        if identity(dimension) not in given:
            raise DescriptionError(
                dimension.place, f"has no value; give one with --dim {dimension.names[-1]}=N", kernel
            )
        name, value = given[identity(dimension)]
        if broken := _broken(value, dimension.constraints):
            raise DescriptionError(dimension.place, f"{name} = {value}, but {broken}", kernel)
    return [given[identity(dimension)][1] for dimension in dimensions]


def _broken(value: int, constraints: Mapping[str, int]) -> str:
    if value < constraints.get("min", 0):
        return f"its min is {constraints.get('min', 0)}"
    if 0 < constraints.get("max", 0) < value:
        return f"its max is {constraints['max']}"
    if "divisor" in constraints or "remainder" in constraints:
        divisor, remainder = max(1, constraints.get("divisor", 1)), constraints.get("remainder", 0)
        if value < divisor + remainder or (value - remainder) % divisor:
            return f"its divisor and remainder make it {divisor} * N + {remainder}, for an N of at least 1"
    return ""
