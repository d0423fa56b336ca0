"""Emits a task where it stands, or as a call of a function that equal tasks share."""

from collections.abc import Hashable

from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.program import Task
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, as_value
from kbuild.compiler.llvm.sized_code import SizedCode


def emit_task(task: Task, frame: Frame, first: Index, stop: Index) -> None:
    if not task.guards:
        task.loops.emit(frame, first, stop)
        return
    inner = task._replace(guards=task.guards[1:])
    frame.code.only_if(as_value(frame.code, task.guards[0]) > 0, lambda: emit_task(inner, frame, first, stop))


def call_task(task: Task, key: Hashable, frame: Frame, first: Index, stop: Index) -> None:
    """Tasks with one key differ only in their buffers."""
    code, buffers = frame.code, list(dict.fromkeys(task.buffers))
    sizes = [Value(code, "%arguments", "ptr")] * isinstance(code, SizedCode)
    bounds = [] if isinstance(first, int) else [first, as_value(code, stop)]  # a fixed range is part of the function
    parameters = dict.fromkeys(("first", "stop") if bounds else (), "i64") | ({"arguments": "ptr"} if sizes else {})
    parameters |= {f"buffer{position}": "ptr" for position in range(len(buffers))}

    def body(own: Code) -> None:
        pointers = {buffer: Value(own, f"%buffer{position}", "ptr") for position, buffer in enumerate(buffers)}
        given = [Value(own, name, "i64") for name in ("%first", "%stop") if bounds]
        emit_task(task, Frame(own, pointers.__getitem__, frame.functions), *given or (first, stop))

    name = frame.functions.named((key, not bounds and (first, stop)), code, parameters, body)
    code.invoke(name, [*bounds, *(frame.sizes or x for x in sizes), *map(frame.pointer, buffers)])
