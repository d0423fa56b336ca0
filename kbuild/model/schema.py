"""The fields of MindIR that kbuild reads, as protobuf messages. Other fields survive a copy unread."""

import enum
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is `number name type`, with a star on the type if it is repeated.
_MESSAGES = {
    "Model": "1 ir_version string, 2 producer_name string, 5 model_version string, 7 graph Graph, "
    "8 functions Graph*, 10 little_endian bool, 12 primitives Primitive*, 13 mind_ir_version int64",
    "Graph": "1 node Node*, 2 name string, 3 parameter Tensor*, 5 input Value*, 6 output Value*, "
    "10 map_parameter bytes*",
    "Node": "1 input string*, 2 output string*, 3 name string, 4 op_type string, 5 attribute Attribute*, "
    "7 domain string",
    "Primitive": "1 name string, 2 op_type string, 3 attribute Attribute*, 5 prim_type int32",
    "Value": "1 name string, 2 tensor Tensor*, 4 denotation string, 5 attr_info Attribute",
    "Tensor": "1 dims int64*, 2 data_type int32, 7 name string, 9 raw_data bytes, 12 external_data Place, "
    "13 ref_key string, 16 compression_type int32",
    "Place": "1 location string, 2 offset int64, 3 length int64",
    "Attribute": "1 name string, 2 f float, 3 i int64, 4 d double, 5 s bytes, 8 floats float*, 9 doubles double*, "
    "10 ints int64*, 11 strings bytes*, 12 tensors Tensor*, 16 type int32, 17 values Attribute*, 18 seq_info Sequence, "
    "19 functor Functor",
    "Functor": "2 name string",
    "Sequence": "1 is_dyn_len bool",
}
# By the number that both a tensor's `data_type` and a scalar attribute's `type` use.
TYPE_NAMES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"}
TYPE_NAMES |= {10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128"}
TYPE_NUMBERS = {name: number for number, name in TYPE_NAMES.items()}


class Kind(enum.IntEnum):
    """An attribute's `type`."""

    FLOAT = 1
    INT64 = 7
    STRING = 8
    BOOL = 9
    DOUBLE = 11
    TENSORS = 19
    TUPLE = 20
    LIST = 21
    MEMORY_ORDER = 23
    OUTPUT_ORDER = 24
    NONE = 25
    CSR_TENSOR = 30
    COO_TENSOR = 31
    ROW_TENSOR = 32
    FUNCTOR = 38
    SCALAR = 39


def _model_class() -> Any:
    file, fields = descriptor_pb2.FileDescriptorProto(name="mindir.proto"), descriptor_pb2.FieldDescriptorProto
    for message_name, listed in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, written in map(str.split, listed.split(", ")):
            kind, label = written.rstrip("*"), fields.LABEL_REPEATED if "*" in written else fields.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = fields.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(fields, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


Model = _model_class()
