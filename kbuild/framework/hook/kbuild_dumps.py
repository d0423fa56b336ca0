"""Reads the text in which MindSpore dumps a graph."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

_NODE = re.compile(
    r"^  (%\d+)\([^\n]*?\) = (?:PrimFunc_)?([^(\n]*)"
    r"(.*(?:\n(?!      [:#] |  %\d+\(|  Return\().*)*)"  # a matrix or a string among the operands takes several lines
    r"\n((?:      .*\n)*)",
    re.MULTILINE,
)
_ATTRIBUTES = re.compile(r" (?:\{instance name|primitive_attrs|cnode_attrs|cnode_primal_attrs):")
_OPERAND = re.compile(r"%para\d+|%\d+")
_PASSING_ON = ("Load", "Depend")  # the result is the first operand's own memory
_NOT_READING = ("UpdateState", "MakeTuple", "make_list", "Partial", "Switch", "SwitchLayer", "Shape", "TensorShape")
_FIRST_WRITTEN = {"BatchNorm": 3}  # it takes its weights as it takes the statistics that it updates


class Node(NamedTuple):
    name: str  # such as %7
    op: str  # for a call, what it calls
    operands: list[str]  # the nodes and parameters among them
    attributes: str
    notes: str  # its types, its scope, and any source lines


def nodes_of(subgraph: str) -> list[Node]:
    nodes = []
    for name, op, rest, notes in _NODE.findall(subgraph):
        operands, *attributes = _ATTRIBUTES.split(rest, maxsplit=1)
        nodes.append(Node(name, op, _OPERAND.findall(op + operands), "".join(attributes), notes))
    return nodes


def subgraphs_of(dump: str) -> list[str]:
    """Each starts with its name."""
    return [text.partition("\n}\n")[0] + "\n" for text in dump.split("\nsubgraph @")[1:]]


def calls_python_only_for_none(dump: str) -> bool:
    calls = re.findall(r"= Py[A-Z]\w+\((.{0,7})", dump)
    return bool(calls) and set(calls) == {'"None",'}


def unordered_write(dump: str) -> str:
    """Names a parameter that one op writes and another uses, with nothing to say which comes first.

    MindSpore's front end loses that order after a `vmap`. Unfused, the ops mostly still run as they were written.
    """
    for subgraph in subgraphs_of(dump) if "side_effect_mem" in dump else ():
        if found := _unordered(nodes_of(subgraph)):
            name = re.search(rf"{found}_([^\s,:)]+)", dump)
            return name[1] if name else found
    return ""


def _unordered(nodes: list[Node]) -> str:
    earlier: dict[str, int] = {}  # for each node, a bit for itself and for each that it waits for
    parameters: dict[str, str] = {}  # the one whose memory a node is
    uses: dict[str, list[tuple[int, str, bool]]] = defaultdict(list)  # the node's bit, its name, and whether it writes
    for number, node in enumerate(nodes):
        earlier[node.name] = 1 << number
        for position, operand in enumerate(node.operands):
            earlier[node.name] |= earlier.get(operand, 0)
            if not (parameter := operand if operand.startswith("%para") else parameters.get(operand)):
                continue
            if node.op in _PASSING_ON:
                parameters.update({node.name: parameter} if position == 0 else {})
            elif node.op.isidentifier() and node.op not in _NOT_READING:
                writes = "side_effect_mem" in node.attributes and _may_write(node, position)
                uses[parameter].append((1 << number, node.name, writes))
    for parameter, some in uses.items():
        for bit, writer in ((bit, name) for bit, name, writes in some if writes):
            if any(not (earlier[writer] & other_bit or earlier[other] & bit) for other_bit, other, _ in some):
                return parameter
    return ""


def _may_write(node: Node, position: int) -> bool:
    if node.op.startswith(("Assign", "Inplace", "Scatter")):
        return position == 0
    return node.operands[position].startswith("%para") and position >= _FIRST_WRITTEN.get(node.op, 0)
