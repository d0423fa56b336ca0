"""Follows a graph's tuples, loads and tokens, until only ops on tensors and calls are left."""

import re
from collections.abc import Container
from typing import Any

from kbuild.model import mindir
from kbuild.model.errors import ModelError
from kbuild.model.in_place import without_writes_into_results
from kbuild.model.mindir import Data
from kbuild.model.operands import WRITTEN_OPERANDS
from kbuild.model.ordering import Ordering
from kbuild.model.schema import Kind
from kbuild.model.values import (
    Choice,
    Closure,
    Constant,
    Function,
    Literal,
    Op,
    Pack,
    Result,
    Storage,
    Tensor,
    Token,
    Value,
    leaves,
    new_value,
)

# These act outside the graph, call into Python, or give another name to their operand's memory.
_UNPLANNED = re.compile(
    r"Py[A-Z]\w+|\w*Hook\w*|Custom\w*|GetNext|\w*Summary|TensorDump|Send|Receive|Broadcast|Reduce(Scatter)?|Barrier|"
    r"All(Reduce|Gather|toAll)\w*|Collective\w+|Dist\w+|MapTensor\w+|\w*View\w*|NPU\w+|Environ\w+|[Rr]aise|Buffer\w+|"
    r"TensorArray\w*|TensorsQueue\w+|Generator"
)
_IN_PLACE = re.compile(r"Inplace\w+")  # the result is the first operand, which it has written
SEQUENCES, _ITEMS = ("MakeTuple", "make_list", "MakeList"), ("TupleGetItem", "list_getitem", "ListGetItem")
_Primitives = dict[str, tuple[str, dict[str, Any]]]  # the name and attributes for each `op_type`


def functions_of(model: Any) -> list[Function]:
    """The first is the graph itself."""
    graphs = (model.graph, *model.functions)
    primitives, shared = primitives_of(model), constants_of(model)
    readers = [_Reader(graph, primitives, shared, len(graphs) > 1) for graph in graphs]
    writes = (x for reader in readers[1:] for op in reader.ops for x in op.writes)
    written_in_calls = {x.type.parameter for x in writes if isinstance(x, Storage)}
    if "" in written_in_calls:
        raise ModelError("writes into an argument of a branch or a loop")
    return [reader.function(written_in_calls) for reader in readers]


def primitives_of(model: Any) -> _Primitives:
    return {
        f"REF::{x.name}": (str(x.op_type), {str(one.name): mindir.constant_of(one) for one in x.attribute})
        for x in model.primitives
    }


def constants_of(model: Any) -> dict[str, Value]:
    """With the graphs, by name. MindIR has each constant once, in the first graph that uses it."""
    graphs = (model.graph, *model.functions)
    shared: dict[str, Value] = {graph.name: Closure(number, []) for number, graph in enumerate(graphs)}
    for number, graph in enumerate(graphs):
        for position, node in enumerate(graph.node):
            if node.op_type == "Constant" and node.attribute:
                shared[node.name] = _constant(node.attribute[0], (number, position))
    return shared


def _constant(message: Any, path: tuple[int, ...]) -> Value:
    if message.type in (Kind.MEMORY_ORDER, Kind.OUTPUT_ORDER):
        return Token()
    if message.type in (Kind.TUPLE, Kind.LIST):
        items = [_constant(item, (*path, position)) for position, item in enumerate(message.values)]
        if not all(isinstance(item, Literal) for item in items):
            return Pack(items, message.type == Kind.LIST)
    value = mindir.constant_of(message)
    return Constant(value.type, value.raw, path) if isinstance(value, Data) else Literal(value, message)


class _Reader:
    def __init__(self, graph: Any, primitives: _Primitives, shared: dict[str, Value], has_calls: bool) -> None:
        self._primitives, self._shared, self._ordering = primitives, shared, Ordering()
        self._leaving = _leaving(graph, primitives) if has_calls else set()
        self._values = {x.name: new_value(mindir.input_type(x), None) for x in graph.input}
        self._inputs = list(self._values.values())
        self._parameters = [Storage(mindir.tensor_type(x)) for x in graph.parameter]
        self._values.update(zip((x.name for x in graph.parameter), self._parameters))
        self.ops: list[Op] = []
        for number, node in enumerate(node for node in graph.node if node.op_type != "Constant"):
            self._values[node.name] = self._read(node, f"{graph.name}:%{number}")
        self._result = self._value(graph.output[0].name)
        mindir.input_type(graph.output[0])  # for its refusals: a constant has no type of its own

    def function(self, written_in_calls: Container[str]) -> Function:
        """`written_in_calls` has the names of the parameters that any function but the first may write."""
        given = [x for value in (*self._inputs, *self._parameters) for x in leaves(value) if isinstance(x, Storage)]
        named = [x.type.parameter for x in given if x.type.parameter]
        if len(set(named)) < len(named):
            raise ModelError("reaches one parameter by two ways, or has two parameters of one name")
        for call in (op for op in self.ops if not op.name):
            if any(isinstance(x, Token) for x in call.uses()):
                call.writes = [x for x in given if x.type.parameter in written_in_calls]
        self._ordering.order_uses(self.ops)
        result = without_writes_into_results(self.ops, self._result, self._ordering.precedes)
        return Function(self._inputs, self._parameters, self.ops, result)

    def _value(self, name: str) -> Value:
        if not (value := self._values.get(name) or self._shared.get(name)):
            raise ModelError(f"uses {name[:80]!r} where it is not defined")
        return value

    def _read(self, node: Any, identity: str) -> Value:
        name, attributes = self._primitives.get(node.op_type, ("", {}))
        names = [*node.input] if name else [str(node.op_type).removeprefix("REF::"), *node.input]
        operands = list(map(self._value, names))
        kind = next((mindir.type_of(x) for x in node.attribute if x.name == "shape"), mindir.OPAQUE)
        if name == "Load" and node.name in self._leaving:  # another function could not tell it from the parameter
            name, attributes, operands = "TensorMove", {}, operands[:1]
        if value := structure(name, operands, kind):
            self._ordering.add(node.name, names, None)
            return value
        op = self._add(Op(name, attributes, operands, node, identity), names, kind)
        value = with_effects(op) if name else _of_call(op)
        if _IN_PLACE.fullmatch(name) and isinstance(value, Storage):  # it becomes a plain op and an assignment
            assignment = self._add(Op("Assign", {}, [value, op.result], node, identity), [node.name], kind)
            assignment.writes, op.writes = op.writes, []
        return value

    def _add(self, op: Op, waits_for: list[str], kind: mindir.Type) -> Op:
        op.result = new_value(kind, op)
        self.ops.append(op)
        self._ordering.add(op.message.name, waits_for, op)
        return op


def _leaving(graph: Any, primitives: _Primitives) -> set[str]:
    """The names of the nodes whose values go to another function as they are."""
    names = {graph.output[0].name}
    for node in reversed(graph.node):
        op = primitives.get(node.op_type, ("",))[0]
        if op in ("", "Partial") or (op in SEQUENCES and node.name in names):
            names.update(node.input)
        elif op in ("Depend", *_ITEMS) and node.name in names:
            names.update(node.input[:1])
    return names


def structure(name: str, operands: list[Value], kind: mindir.Type) -> Value | None:
    """The value of a node that computes nothing."""
    match name, operands:
        case "UpdateState", _:
            return Token()
        case "Load" | "Depend", [first, _]:
            return first
        case "Partial", [callee, *arguments]:
            return Closure(callee, arguments)
        case "Switch", [condition, Closure() as if_true, Closure() as if_false]:
            return Choice(condition, if_true, if_false)
        case _ if name in SEQUENCES:
            return Pack(operands, isinstance(kind, mindir.SequenceType) and kind.is_list)
        case _, [Pack(items), Literal(int(position))] if name in _ITEMS and -len(items) <= position < len(items):
            return items[position]
        case _, [Literal(tuple(items) | list(items), message), Literal(int(position))] if name in _ITEMS:
            return Literal(items[position], message.values[position]) if 0 <= position < len(items) else None
    return None


def _of_call(call: Op) -> Value:
    if any(isinstance(x, Tensor) and x.type.parameter for x in leaves(call.result)):
        raise ModelError("has a branch or a loop that returns a parameter itself")
    return call.result


def with_effects(op: Op) -> Value:
    """Notes what the op writes. A result that is only another name for that tensor becomes that tensor."""
    if _UNPLANNED.fullmatch(op.name) or op.attributes.get("side_effect_io") or op.attributes.get("graph_view"):
        raise ModelError(f"has the op {op.name[:80]}")
    if not all(map(_is_data, op.operands)):
        raise ModelError(f"has the op {op.name[:80]} on something that is not a tensor")
    results = op.result.items if isinstance(op.result, Pack) else [op.result]
    if not results or not all(isinstance(x, Tensor) for x in results):
        raise ModelError(f"has the op {op.name[:80]}, whose result is not a tensor")
    op.writes = _written_by(op)
    if op.writes and (op.name in ("Assign", "AssignAdd", "AssignSub") or _IN_PLACE.fullmatch(op.name)):
        return op.writes[0]
    return op.result


def _is_data(value: Value) -> bool:
    return all(map(_is_data, value.items)) if isinstance(value, Pack) else isinstance(value, Tensor | Literal | Token)


def _written_by(op: Op) -> list[Tensor]:
    if _IN_PLACE.fullmatch(op.name) and op.attributes.get("side_effect_mem") and isinstance(op.result, Result):
        if op.operands and isinstance(op.operands[0], Result | Storage):
            return [op.operands[0]]
        raise ModelError(f"has the op {op.name[:80]}, which writes into a constant")
    if op.name == "BatchNorm":
        is_training = len(op.operands) > 5 and getattr(op.operands[5], "value", True)
        targets = op.operands[3:5] if is_training else []
    elif op.name in WRITTEN_OPERANDS:
        targets = [x for position, x in enumerate(op.operands) if position in WRITTEN_OPERANDS[op.name]]
    elif op.attributes.get("side_effect_mem") or any(isinstance(x, Token) for x in op.operands):
        others = op.operands[1:] if not op.name.startswith(("Inplace", "Scatter")) else []
        targets = [*op.operands[:1], *(x for x in others if isinstance(x, Storage) and x.type.parameter)]
    else:
        targets = []
    storages: list[Tensor] = [x for x in targets if isinstance(x, Storage)]
    if len(set(storages)) < len(targets):
        raise ModelError(f"has the op {op.name[:80]}, which writes into a result or twice into one tensor")
    return storages
