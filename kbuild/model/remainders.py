"""Writes MindIR for a group of ops that MindSpore is to run itself. Each op's messages are copied as they came."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from kbuild.model import schema
from kbuild.model.schema import Kind
from kbuild.model.values import Constant, Literal, Op, Pack, Result, Tensor, Token, Value, leaves

_LARGEST_COPIED = 1024  # bytes of a constant; some ops need a small one's value to work out their shapes


class Remainder(NamedTuple):
    mindir: bytes
    inputs: list[Tensor]
    outputs: list[Tensor]


def remainder_of(model: Any, ops: Sequence[Op], wanted: Container[Tensor]) -> Remainder:
    """It returns a tuple: its `outputs`, which are the results in `wanted`, then one that keeps each other op alive."""
    writer = _Writer(model, {x for op in ops for x in op.writes})
    for op in ops:
        writer.add(op)
    read, outputs, unread = {x for op in ops for x in op.uses()}, list[Tensor](), list[Tensor]()
    for op in ops:
        results = [x for x in leaves(op.result) if isinstance(x, Result)]
        outputs += [x for x in results if x in wanted]
        if not any(x in wanted or x in read for x in results):
            unread += results[:1]
    return Remainder(writer.finish(Pack([*outputs, *unread])), writer.inputs, outputs)


def _set_tensor(message: Any, x: Tensor) -> None:
    message.dims.extend(x.type.shape)
    message.data_type = schema.TYPE_NUMBERS[x.type.dtype.name]


def _set_type(message: Any, value: Value) -> None:
    if isinstance(value, Tensor):
        message.type = Kind.TENSORS
        _set_tensor(message.tensors.add(), value)
    elif isinstance(value, Pack):
        message.type = Kind.TUPLE
        for item in value.items:
            _set_type(message.values.add(), item)
    elif isinstance(value, Literal):
        message.type = Kind.SCALAR
        message.tensors.add(dims=[0], data_type=value.message.type)


class _Writer:
    def __init__(self, source: Any, targets: Container[Tensor]) -> None:
        """`targets` are the tensors that its ops write."""
        self._targets = targets
        header = ("ir_version", "producer_name", "model_version", "little_endian", "mind_ir_version")
        self._model = schema.Model(**{name: getattr(source, name) for name in header})
        self._graph, self._primitives = self._model.graph, {f"REF::{x.name}": x for x in source.primitives}
        self._graph.name = "unfused"
        self._names: dict[Value, str] = {}
        self._written: dict[str, str] = {}  # the names of the primitives that are in the model
        self.inputs: list[Tensor] = []

    def add(self, op: Op) -> None:
        operands = list(map(self._operand, op.operands))
        name = self._node(op.message.op_type, operands, op.result, op.place)
        if not isinstance(op.result, Pack):
            self._names[op.result] = name
            return
        for position, item in enumerate(op.result.items):
            index = self._constant(type=Kind.INT64, i=position)[0]
            self._names[item] = self._node("TupleGetItem", [name, index], item)

    def finish(self, result: Pack) -> bytes:
        _set_type(self._graph.output.add(name=self._operand(result), denotation="Tuple").attr_info, result)
        return bytes(self._model.SerializeToString())

    def _operand(self, value: Value) -> str:
        if isinstance(value, Pack):
            return self._node("MakeTuple", list(map(self._operand, value.items)), value)
        if isinstance(value, Token):
            return self._constant(type=Kind.MEMORY_ORDER)[0]
        if isinstance(value, Literal):
            name, message = self._constant()
            message.CopyFrom(value.message)
            message.name = "value"
            for many, one in (("ints", "i"), ("floats", "f"), ("doubles", "d"), ("strings", "s")):
                for item in getattr(message, many)[:1]:  # it came out of a sequence
                    setattr(message, one, item)
            return name
        assert isinstance(value, Tensor)
        if value in self._names:
            return self._names[value]
        if isinstance(value, Constant) and len(value.raw) <= _LARGEST_COPIED:
            self._names[value], message = self._constant(type=Kind.TENSORS)
            _set_tensor(message.tensors.add(name="value0", raw_data=value.raw), value)
        else:
            self._names[value] = f"input{len(self.inputs)}"
            self.inputs.append(value)
            _set_tensor(message := self._graph.input.add(name=self._names[value]).tensor.add(), value)
            if value in self._targets:  # or MindSpore may write into a copy
                message.ref_key = value.type.parameter or self._names[value]
        return self._names[value]

    def _constant(self, **fields: int) -> tuple[str, Any]:
        name = f"node{len(self._graph.node)}"
        node = self._graph.node.add(name=name, output=[name], op_type="Constant")
        return name, node.attribute.add(name="value", **fields)

    def _node(self, primitive: str, operands: list[str], result: Value, place: str = "") -> str:
        if primitive not in self._written:
            message = self._model.primitives.add(op_type=primitive, prim_type=1)
            if primitive in self._primitives:
                message.CopyFrom(self._primitives[primitive])
            message.name = self._written[primitive] = f"{message.op_type}:{len(self._written)}"
        name = f"node{len(self._graph.node)}"
        node = self._graph.node.add(
            name=name, output=[name], input=operands, op_type=f"REF::{self._written[primitive]}"
        )
        node.domain = place or f"Default/{primitive}-op{len(self._graph.node)}"
        _set_type(node.attribute.add(name="shape"), result)
        return name
