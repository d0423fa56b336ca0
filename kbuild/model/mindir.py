"""Reads MindIR's messages: the model, and the types and constants in it."""

import math
import re
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from kbuild.description.dtypes import DTYPES, DType
from kbuild.description.graph import Shape
from kbuild.description.json_reader import MAX_RANK
from kbuild.model import schema
from kbuild.model.errors import ModelError
from kbuild.model.schema import Kind

MAX_BYTES = 1 << 30
MAX_NODES = 200_000
UNKNOWN_RANK = (-2,)
_VERSION = 3
_ADDRESS = re.compile(r"0x[0-9a-f]{8,}")
_INTEGERS = {number for number, name in schema.TYPE_NAMES.items() if "int" in name}


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType
    parameter: str = ""  # the name of the parameter whose memory it is

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


class SequenceType(NamedTuple):
    items: tuple["Type", ...]
    is_list: bool


# The other types are these: a token that only orders effects, and all that is just passed on, such as a closure.
TOKEN, OPAQUE = "token", "opaque"
Type = TensorType | SequenceType | str


class Unread:
    """A constant of a kind that no rule reads, such as a type."""

    def __repr__(self) -> str:
        return "?"


class Data(NamedTuple):
    """A constant tensor."""

    type: TensorType
    raw: bytes


def read_model(data: bytes) -> Any:
    if len(data) > MAX_BYTES:
        raise ModelError(f"is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        model = schema.Model.FromString(data)
    except DecodeError:
        raise ModelError("is not MindIR, or is cut or damaged") from None
    if not all(isinstance(text, str) for text in (model.ir_version, model.producer_name, model.model_version)):
        raise ModelError("is not MindIR, or is damaged")
    if model.mind_ir_version > _VERSION:
        raise ModelError(f"is MindIR of version {model.mind_ir_version}, and this kbuild reads only version {_VERSION}")
    if model.mind_ir_version != _VERSION or not model.little_endian:
        raise ModelError(f"is not little-endian MindIR of version {_VERSION}, or is cut")
    graphs = (model.graph, *model.functions)
    if sum(len(graph.node) for graph in graphs) > MAX_NODES:
        raise ModelError(f"has more than the limit of {MAX_NODES:,} nodes")
    if any(len(graph.output) != 1 or graph.map_parameter for graph in graphs):
        raise ModelError("has a hash table, or a function without one result")
    return model


def tensor_type(message: Any, allows_unknown: bool = False) -> TensorType:
    shape = tuple(message.dims)
    if message.data_type not in schema.TYPE_NAMES:
        raise ModelError("has a tensor of bfloat16, of strings or of another type that NumPy lacks")
    if min(shape, default=0) < 0 and not (allows_unknown and (min(shape) == -1 or shape == UNKNOWN_RANK)):
        raise ModelError("has a tensor of unknown size")
    if len(shape) > MAX_RANK:
        raise ModelError(f"has a tensor of more than {MAX_RANK} axes")
    key = str(message.ref_key)  # for a tensor that is written and is no parameter, an address
    return TensorType(shape, DTYPES[schema.TYPE_NAMES[message.data_type]], "" if _ADDRESS.fullmatch(key) else key)


def type_of(attribute: Any, allows_unknown: bool = False) -> Type:
    if attribute.type == Kind.TENSORS and len(attribute.tensors) == 1:
        return tensor_type(attribute.tensors[0], allows_unknown)
    if attribute.type in (Kind.CSR_TENSOR, Kind.COO_TENSOR, Kind.ROW_TENSOR):
        raise ModelError("has a sparse tensor")
    if attribute.type in (Kind.TUPLE, Kind.LIST):
        if attribute.seq_info.is_dyn_len and not allows_unknown:
            raise ModelError("has a sequence of unknown length")
        return SequenceType(tuple(type_of(x, allows_unknown) for x in attribute.values), attribute.type == Kind.LIST)
    return TOKEN if attribute.type in (Kind.MEMORY_ORDER, Kind.OUTPUT_ORDER) else OPAQUE


def input_type(message: Any, allows_unknown: bool = False) -> Type:
    is_tensor = message.tensor and not message.denotation
    return tensor_type(message.tensor[0], allows_unknown) if is_tensor else type_of(message.attr_info, allows_unknown)


def constant_of(attribute: Any) -> Any:
    """A number, a string, None, `Data`, `Unread`, or a tuple or list of those. A sequence's items use other fields."""
    kind = attribute.type
    if kind in (Kind.TUPLE, Kind.LIST):
        return (list if kind == Kind.LIST else tuple)(map(constant_of, attribute.values))
    if kind == Kind.BOOL or kind in _INTEGERS:
        return (bool if kind == Kind.BOOL else int)(attribute.ints[0] if attribute.ints else attribute.i)
    if kind in (Kind.FLOAT, Kind.DOUBLE):
        return [*attribute.floats, *attribute.doubles, attribute.f if kind == Kind.FLOAT else attribute.d][0]
    if kind == Kind.STRING:
        return (attribute.strings[0] if attribute.strings else attribute.s).decode(errors="replace")
    if kind == Kind.FUNCTOR:
        return str(attribute.functor.name)
    if kind == Kind.TENSORS and len(attribute.tensors) == 1 and attribute.tensors[0].HasField("raw_data"):
        data = Data(tensor_type(attribute.tensors[0]), attribute.tensors[0].raw_data)
        if len(data.raw) != data.type.nbytes:
            raise ModelError("has a constant whose data does not fit its shape")
        return data
    return None if kind == Kind.NONE else Unread()
