"""Emits a function for each step of a program."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from kbuild.compiler.cpu import plan
from kbuild.compiler.cpu.emit_tasks import call_task, emit_task
from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.functions import Functions, FunctionsApart
from kbuild.compiler.cpu.program import Program, StageTask, Step
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import FUNCTION_LINES, Code, Value
from kbuild.compiler.llvm.index_math import Index
from kbuild.description.sizes import is_known

_SMALL_TASK_CYCLES = 2_000  # a call would cost more than a copy of its code
_MOST_STEPS_IN_MODULE = 24  # fewer take LLVM too little time to pay for modules of their own
_PARAMETERS = {"arguments": "ptr", "shared": "ptr", "private": "ptr", "share": "i64", "shares": "i64", "places": "ptr"}


class StepCode(NamedTuple):
    function: str  # see `plan.Step`
    # Where its buffers are, if other steps have the same function: an offset in the shared workspace, or an index in
    # `%arguments`, which start with the callbacks.
    places: Sequence[int]


def write_program(code: Code, program: Program, new_code: Callable[[], Code]) -> tuple[list[StepCode], list[str]]:
    """Equal steps, such as those of equal layers, share a function.

    A long program's functions are not in `code`, but in the modules that this gives too. Nothing in those says where a
    step stands in its kernel.
    """
    keys = [_key_of(step) if len(program.steps) > 1 else None for step in program.steps]
    distinct, copies = dict(zip(keys, program.steps)), Counter(keys)
    are_apart = len(distinct) > _MOST_STEPS_IN_MODULE
    functions = FunctionsApart(new_code) if are_apart else Functions()
    repeats, written = Counter(x.key for step in distinct.values() for x in step.tasks), []

    def write_step(step: Step, placed: list[Buffer], own: Code) -> None:
        places = {buffer: position for position, buffer in enumerate(placed)}
        _Writer(own, program.offsets, places, repeats, functions).write(step)

    for key, step in zip(keys, program.steps):
        placed = list(dict.fromkeys(_movable(step.tasks))) if copies[key] > 1 or are_apart else []
        name = functions.named(key, code, _PARAMETERS, functools.partial(write_step, step, placed))
        places = [program.offsets[x] if x.argument is None else 1 + x.argument for x in placed]
        written.append(StepCode(name.removeprefix("@"), places))
    return written, list(functions.modules())


def header_of(program: Program) -> plan.Header:
    sizes = program.shared_bytes, program.workspace_bytes
    return plan.Header(*sizes, program.threads, program.worthwhile_threads, len(program.steps))


def planned_steps(program: Program, functions: Sequence[StepCode]) -> list[plan.Step]:
    """With 0 for the distance to each one's function."""
    earlier_places = itertools.accumulate((len(x.places) for x in functions), initial=0)
    return [
        plan.Step(0, step.threads, step.shares, step.private_bytes, plan.size_of(len(functions), earlier))
        for step, earlier in zip(program.steps, earlier_places)
    ]


def _movable(tasks: Iterable[StageTask]) -> list[Buffer]:
    """The buffers that lie elsewhere for an equal task, each as often as it is named."""
    return [buffer for x in tasks for buffer in x.task.buffers if not buffer.is_private and buffer.values is None]


def _key_of(step: Step) -> Hashable:
    """Equal for steps that can have the same code."""
    numbers: dict[Buffer, int] = {}
    pattern = tuple((numbers.setdefault(buffer, len(numbers)), buffer.is_scratch) for buffer in _movable(step.tasks))
    constants = tuple(repr(buffer.values) for x in step.tasks for buffer in x.task.buffers)
    return tuple(x.key for x in step.tasks), step.threads != 1, pattern, constants


class _Writer:
    def __init__(
        self,
        code: Code,
        offsets: Mapping[Buffer, int],
        places: Mapping[Buffer, int],
        repeats: Counter[Hashable],
        functions: Functions,
    ) -> None:
        self._code, self._offsets, self._places, self._repeats, self._functions = (
            code,
            offsets,
            places,
            repeats,
            functions,
        )
        self._parameters = {name: Value(code, f"%{name}", element) for name, element in _PARAMETERS.items()}

    def write(self, step: Step) -> None:
        """A long step's function does its first tasks itself, and calls further functions for the others."""
        code, waiting, parameters = self._code, list(step.tasks)[::-1], list(self._parameters.values())
        self._emit_some(waiting, step.threads)
        while waiting:
            further = code.fresh("@function")
            header = f"void {further}({', '.join(map(str, parameters))})"
            code.function(header, lambda: self._emit_some(waiting, step.threads))
            code.invoke(further, parameters)

    def _emit_some(self, waiting: list[StageTask], threads: int) -> None:
        """Takes tasks from the end of `waiting` until the function is long enough."""
        limit = self._code.length + FUNCTION_LINES
        placed: dict[Buffer, Value] = {}
        frame = Frame(self._code, lambda buffer: placed.get(buffer) or self._pointer(buffer), self._functions)
        while waiting and self._code.length < limit:
            x = waiting.pop()
            for buffer in x.task.buffers:
                if buffer in self._places and buffer not in placed:
                    placed[buffer] = self._placed_pointer(buffer)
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

    def _placed_pointer(self, buffer: Buffer) -> Value:
        code = self._code
        place = code.load(code.offset(self._parameters["places"], self._places[buffer], "i64"), "i64")
        if buffer.is_scratch:
            return code.offset(self._parameters["shared"], place, "i8")
        return code.load(code.offset(self._parameters["arguments"], place, "ptr"), "ptr")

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
