"""Emits a task where it stands, or as a call of a function that equal tasks share."""

from collections.abc import Hashable

from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.program import Task
from kbuild.compiler.llvm.builder import Value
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
    key = key, not bounds and (first, stop)
    if key not in frame.functions:
        name = frame.functions[key] = code.fresh("@task")
        pointers = {buffer: Value(code, f"%buffer{position}", "ptr") for position, buffer in enumerate(buffers)}
        names = [Value(code, x, "i64") for x in ("%first", "%stop") if bounds]
        inner = frame._replace(pointer=pointers.__getitem__, sizes=None)
        parameters = ", ".join(map(str, [*names, *sizes, *pointers.values()]))
        code.function(f"void {name}({parameters})", lambda: emit_task(task, inner, *names or (first, stop)))
    code.invoke(frame.functions[key], [*bounds, *(frame.sizes or x for x in sizes), *map(frame.pointer, buffers)])
