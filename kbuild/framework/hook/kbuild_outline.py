"""What a graph's MindIR says apart from its names, which differ from run to run. It finds a plan in a frozen folder.

The model is a protobuf message, of MindSpore's class or of kbuild's.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

PLANS = ".kbuild/plans"  # in the kernel folder
_CLOSURES = range(26, 30)  # the types of attribute that hold the names of nodes
_FIELDS = ("type", "f", "i", "d", "s"), ("floats", "doubles", "ints", "strings")


def digest_of(model: Any) -> str:
    graphs, digest = (model.graph, *model.functions), hashlib.sha256(model.model_version.encode())
    members = (member for graph in graphs for member in (graph, *graph.input, *graph.parameter, *graph.node))
    known: dict[str, object] = {member.name: number for number, member in enumerate(members)}
    for primitive in model.primitives:
        known[primitive.name] = primitive.op_type, sorted((x.name, _attribute(x)) for x in primitive.attribute)
    for graph in graphs:
        parts = [[_tensor(x) for x in graph.parameter], [known.get(x.name) for x in graph.output]]
        parts += [[*map(_tensor, x.tensor), _attribute(x.attr_info)] for x in graph.input]
        for node in graph.node:
            names = (node.op_type.removeprefix("REF::"), *node.input)
            parts.append([*map(known.get, names), *map(_attribute, node.attribute)])
        digest.update(repr(parts).encode())
    return digest.hexdigest()


def _tensor(message: Any) -> object:
    key = "" if message.ref_key.startswith("0x") else message.ref_key  # the first is an address, and no name
    return list(message.dims), message.data_type, key, hashlib.sha256(message.raw_data).digest()


def _attribute(message: Any) -> Any:
    if message.type in _CLOSURES:
        return None
    numbers = [getattr(message, name) for name in _FIELDS[0]], [list(getattr(message, name)) for name in _FIELDS[1]]
    return numbers, list(map(_tensor, message.tensors)), list(map(_attribute, message.values))


def constant_at(model: Any, path: Sequence[int]) -> bytes:
    """`path` has the graph, the node, and then the tensor's place in any sequences."""
    message = [model.graph, *model.functions][path[0]].node[path[1]].attribute[0]
    for position in path[2:]:
        message = message.values[position]
    return bytes(message.tensors[0].raw_data)
