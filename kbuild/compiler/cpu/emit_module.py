"""Emits a function for each step of a program."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from kbuild.compiler.cpu.emit_tasks import call_task, emit_task
from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.program import Program, StageTask, Step
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import FUNCTION_LINES, Code, Value
from kbuild.compiler.llvm.index_math import Index
from kbuild.description.sizes import is_known

_SMALL_TASK_CYCLES = 2_000  # a call would cost more than a copy of its code
_PARAMETERS = {"arguments": "ptr", "shared": "ptr", "private": "ptr", "share": "i64", "shares": "i64", "places": "ptr"}


class StepCode(NamedTuple):
    function: str  # see `plan.Step`
    # Where its buffers are, if other steps have the same function: an offset in the shared workspace, or minus an index
    # in `%arguments`, which start with the callbacks.
    places: Sequence[int]


def write_program(code: Code, program: Program, prefix: str = "step") -> list[StepCode]:
    """Equal steps, such as those of equal layers, share a function. The names start with `prefix`."""
    keys = [_key_of(step) if len(program.steps) > 1 else None for step in program.steps]
    distinct, copies = dict(zip(keys, program.steps)), Counter(keys)
    writer = _Writer(code, program, Counter(x.key for step in distinct.values() for x in step.tasks))
    names: dict[Hashable, str] = {}
    written = []
    for number, (key, step) in enumerate(zip(keys, program.steps)):
        placed = list(dict.fromkeys(_movable(step.tasks))) if copies[key] > 1 else []
        if key not in names:
            names[key] = f"{prefix}{number}"
            writer.write_step(names[key], step, {buffer: position for position, buffer in enumerate(placed)})
        places = [program.offsets[x] if x.argument is None else -1 - x.argument for x in placed]
        written.append(StepCode(names[key], places))
    return written


def _movable(tasks: Iterable[StageTask]) -> list[Buffer]:
    """The buffers that lie elsewhere for an equal task, each as often as it is named."""
    return [buffer for x in tasks for buffer in x.task.buffers if not buffer.is_private and buffer.values is None]


def _key_of(step: Step) -> Hashable:
    """Equal for steps that can have the same code."""
    numbers: dict[Buffer, int] = {}
    pattern = tuple(numbers.setdefault(buffer, len(numbers)) for buffer in _movable(step.tasks))
    constants = tuple(repr(buffer.values) for x in step.tasks for buffer in x.task.buffers)
    return tuple(x.key for x in step.tasks), step.threads, pattern, constants


class _Writer:
    def __init__(self, code: Code, program: Program, repeats: Counter[Hashable]) -> None:
        self._code, self._offsets, self._repeats = code, program.offsets, repeats
        self._functions: dict[Hashable, str] = {}
        self._parameters = {name: Value(code, f"%{name}", element) for name, element in _PARAMETERS.items()}

    def write_step(self, name: str, step: Step, places: Mapping[Buffer, int]) -> None:
        """A long step's function does its first tasks itself, and calls further functions for the others."""
        code, waiting, parameters = self._code, list(step.tasks)[::-1], list(self._parameters.values())
        listed = ", ".join(map(str, parameters))

        def whole() -> None:
            self._emit_some(waiting, step.threads, places)
            while waiting:
                further = code.fresh(f"@{name}.")
                code.function(f"void {further}({listed})", lambda: self._emit_some(waiting, step.threads, places))
                code.invoke(further, parameters)

        code.function(f"void @{name}({listed})", whole)

    def _emit_some(self, waiting: list[StageTask], threads: int, places: Mapping[Buffer, int]) -> None:
        """Takes tasks from the end of `waiting` until the function is long enough."""
        limit = self._code.length + FUNCTION_LINES
        placed: dict[Buffer, Value] = {}
        frame = Frame(self._code, lambda buffer: placed.get(buffer) or self._pointer(buffer), self._functions)
        while waiting and self._code.length < limit:
            x = waiting.pop()
            for buffer in x.task.buffers:
                if buffer in places and buffer not in placed:
                    placed[buffer] = self._placed_pointer(places[buffer])
            if threads != 1:
                self._emit_share(x, frame)
            else:
                self._emit(x, frame, 0, x.task.blocks)

    def _pointer(self, buffer: Buffer) -> Value:
        code = self._code
        if buffer.argument is not None:  # the first argument is the callbacks
            return code.load(code.offset(self._parameters["arguments"], 1 + buffer.argument, "ptr"), "ptr")
        if buffer.values is not None:
            return conversions.table(code, buffer.values, buffer.dtype)
        return code.offset(self._parameters["private" if buffer.is_private else "shared"], self._offsets[buffer], "i8")

    def _placed_pointer(self, number: int) -> Value:
        code = self._code
        place = code.load(code.offset(self._parameters["places"], number, "i64"), "i64")
        argument = code.load(code.offset(self._parameters["arguments"], (-place).intrinsic("smax", 1), "ptr"), "ptr")
        return (place < 0).select(argument, code.offset(self._parameters["shared"], place, "i8"))

    def _emit_share(self, x: StageTask, frame: Frame) -> None:
        code, shares, start = self._code, self._parameters["shares"], self._parameters["share"] * x.task.blocks
        bounds = [start, start + x.task.blocks]

        def divided() -> list[Value]:
            return [bound.binary("udiv", shares) for bound in bounds]

        # A branch costs LLVM time. It pays only for unknown sizes, where a call may be so small that a division counts.
        first, stop = divided() if is_known(x.task.blocks) else code.when(shares > 1, divided, bounds)
        code.only_if(first < stop, lambda: self._emit(x, frame, first, stop))

    def _emit(self, x: StageTask, frame: Frame, first: Index, stop: Index) -> None:
        if self._repeats[x.key] == 1 or x.task.cycles < _SMALL_TASK_CYCLES:
            emit_task(x.task, frame, first, stop)
        else:
            call_task(x.task, x.key, frame, first, stop)
