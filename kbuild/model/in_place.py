"""Turns writes into an op's result, as by `x += y`, into ops that give a new result."""

from collections.abc import Callable, Sequence

from kbuild.model.errors import ModelError
from kbuild.model.values import Choice, Closure, Op, Pack, Result, Value

# MindSpore's back end may give the result of one of these its operand's own memory.
_RESHAPINGS = ("Reshape", "ExpandDims", "Squeeze", "Flatten", "FlattenExt", "Identity")


def without_writes_into_results(ops: Sequence[Op], result: Value, precedes: Callable[[Op, Op], bool]) -> Value:
    """Changes the ops, whose uses are already ordered. Gives the function's result as they leave it."""
    if not any(isinstance(x, Result) for op in ops for x in op.writes):
        return result
    _refuse_shared_memory(ops, result, precedes)
    latest: dict[Value, Value] = {}
    for op in ops:
        op.operands = [_renamed(operand, latest) for operand in op.operands]
        if op.writes and isinstance(op.writes[0], Result):
            latest[op.writes.pop()] = op.result
    return _renamed(result, latest)


def _refuse_shared_memory(ops: Sequence[Op], result: Value, precedes: Callable[[Op, Op], bool]) -> None:
    """Whether such a write shows in a reshaped tensor is up to the back end."""
    origins: dict[Value, Value] = {}
    for op in (op for op in ops if op.name in _RESHAPINGS and op.operands):
        origins[op.result] = origins.get(op.operands[0], op.operands[0])
    writers: dict[Value, list[Op]] = {}
    for op in (op for op in ops if op.writes and isinstance(op.writes[0], Result)):
        origin = origins.get(op.writes[0], op.writes[0])
        if not isinstance(origin, Result) or not origin.op.name or origin.op.writes:
            raise ModelError(f"has the op {op.name[:80]}, which may write into memory that is not its operand's alone")
        writers.setdefault(origin, []).append(op)
    returned = Op("", {}, [result], None, "")
    for op in (*ops, returned):
        for x in op.uses():
            for writer in writers.get(origins.get(x, x), ()):
                if x is not writer.writes[0] and (op is returned or not precedes(op, writer)):
                    raise ModelError(f"has the op {writer.name[:80]}, which writes into a tensor that is also reshaped")


def _renamed(value: Value, latest: dict[Value, Value]) -> Value:
    match value:
        case Pack(items, is_list):
            return Pack([_renamed(item, latest) for item in items], is_list)
        case Closure(function, arguments):
            callee = function if isinstance(function, int) else _renamed(function, latest)
            return Closure(callee, [_renamed(argument, latest) for argument in arguments])
        case Choice(condition, if_true, if_false):
            return Choice(*(_renamed(part, latest) for part in (condition, if_true, if_false)))
    return latest.get(value, value)
