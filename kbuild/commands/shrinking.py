"""Cuts a call that shows a fault down to the few ops that still show it."""

import json
from collections.abc import Callable
from typing import Any

from kbuild.commands.calls import Call
from kbuild.description import DescriptionError, parse
from kbuild.description.json_reader import read_inputs, read_op, read_outputs
from kbuild.description.order import in_dependency_order
from kbuild.reference import evaluate
from kbuild.reference.arrays import Array

Written = dict[str, Any]  # an op or a tensor, as the description spells it
_MOST_TRIALS = 150


def shrink(call: Call, shows_fault: Callable[[Call], bool]) -> Call:
    """Drops runs of ops, long ones first. What a dropped op made becomes an input, with the reference's value."""
    document = call.description.document
    read = [read_op(op, position) for position, op in enumerate(document["op_desc"])]
    ordered = in_dependency_order(read_inputs(document), read, read_outputs(document))
    ops = [document["op_desc"][op.position] for op in ordered]
    values, trials, length = _values(call, ops), 0, len(ops)
    while len(ops) > 1 and trials < _MOST_TRIALS:
        length, before = max(1, min(length, len(ops)) // 2), len(ops)
        for stop in range(before, 0, -length):  # from the end, since an op may go only once its readers have
            rest, trials = ops[: max(0, stop - length)] + ops[stop:], trials + 1
            if rest and trials <= _MOST_TRIALS and (smaller := _part(document, rest, values)) and shows_fault(smaller):
                call, ops = smaller, rest
        if length == 1 and len(ops) == before:
            break
    return call


def _operands(op: Written) -> list[Written]:
    return [x for group in op["input_desc"] or () for x in group if x.get("value") is None]


def _values(call: Call, ops: list[Written]) -> dict[str, Array]:
    document = call.description.document
    made = [x for op in ops for x in op["output_desc"]]
    graph = parse(json.dumps(document | {"output_desc": made}).encode()).graph
    assert graph
    found = {
        x["tensor_name"]: value for x, value in zip(made, evaluate(graph, call.inputs).outputs) if value is not None
    }
    return found | {x.name: value for x, value in zip(read_inputs(document), call.inputs)}


def _part(document: Written, ops: list[Written], values: dict[str, Array]) -> Call | None:
    """None if these ops do not make a description on their own."""
    made = {x["tensor_name"]: x for op in ops for x in op["output_desc"]}
    used = {x["tensor_name"]: x for op in ops for x in _operands(op)}
    inputs, shown = [x for name, x in used.items() if name not in made], {x.name for x in read_outputs(document)}
    outputs = [x for name, x in made.items() if name not in used or name in shown]
    part = document | {"input_desc": [[x] for x in inputs], "op_desc": ops, "output_desc": outputs}
    try:
        description = parse(json.dumps(part).encode())
        arrays = [values[x["tensor_name"]].reshape(x["shape"] or 1) for x in inputs]
    except (DescriptionError, KeyError, ValueError):
        return None
    return Call(description, arrays) if description.graph else None
