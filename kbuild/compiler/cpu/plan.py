"""The table that a kernel's entry points follow: its workspace, and its steps in order."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.compiler.llvm.builder import Value

MOST_THREADS = 2048  # whose claims are on the caller's stack
MOST_SHARES = 8  # for each thread in a step


class Header(NamedTuple):
    shared_bytes: int  # of the workspace, for all threads
    workspace_bytes: int  # with each thread's private part
    threads: int  # the most that any step can use
    worthwhile_threads: int  # the most that are worth waking in the middle of a model
    steps: int
    tensors: int = 0  # the count of the caller's, if the steps take one more, for a status
    messages: int = 0  # the distance to a `failures.packed` table
    runtime: int = 0  # the distance to the address of the runtime's table; see `elf.SharedData`
    raiser: int = 0  # likewise, of the function that raises a failure


class Step(NamedTuple):
    """Its function is `f(arguments, shared, private, share, shares, places)`, for one of `threads * shares` shares."""

    function: int  # its distance from the plan
    threads: int
    shares: int
    private_bytes: int  # from one thread's private workspace to the next one's
    places: int  # the distance to some words that say where its buffers are, if other steps have the same function


def packed(header: Header, steps: Sequence[Step], places: Sequence[int] = ()) -> bytes:
    words = [*header, *(word for step in steps for word in step), *places]
    return struct.pack(f"<{len(words)}q", *words)


def size_of(steps: int, places: int = 0) -> int:
    return 8 * (len(Header._fields) + steps * len(Step._fields) + places)


def place_of(field: str) -> int:
    return 8 * Header._fields.index(field)


def read_header(plan: Value, field: str) -> Value:
    return plan.code.load(plan.code.offset(plan, place_of(field), "i8"), "i64")


def read_step(plan: Value, number: Value, field: str) -> Value:
    word = number * len(Step._fields) + (len(Header._fields) + Step._fields.index(field))
    return plan.code.load(plan.code.offset(plan, word, "i64"), "i64")


def call_step(plan: Value, number: Value, operands: Sequence[Value]) -> None:
    function, places = (plan.code.offset(plan, read_step(plan, number, x), "i8") for x in ("function", "places"))
    plan.code.invoke(function.name, [*operands, places])
