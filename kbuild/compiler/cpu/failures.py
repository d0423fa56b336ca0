"""How a call fails: its messages, and the way from a kernel to its caller's handler."""

import itertools
import struct
from collections.abc import Sequence

from kbuild.compiler.cpu import syscalls
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.description import Graph

# A process that has loaded kbuild's runtime may set these two words, each to a function that takes a message and does
# not return. The second is for sizes that do not fit, since MindSpore raises another type of error for them.
RAISER, RAISERS = "kbuild_raise_1", 2
# Each message starts with one of these, and no two with the same letter.
NO_MEMORY, UNFIT_SIZES, BAD_INDEX = "out of memory", "sizes do not fit", "index out of range"
# A call ends with 0, or with the number of a message. Those of the graph's checks come after these.
MEMORY_FAILURE, SIZES_FAILURE = 1, 2


def messages_of(name: str, graph: Graph, workspace_bytes: int | None = None) -> list[str]:
    amount = "its workspace" if workspace_bytes is None else f"{workspace_bytes:,} bytes for its workspace"
    return [
        f"{NO_MEMORY}: the kernel {name} was refused {amount}",
        f"{UNFIT_SIZES}: the kernel {name} was given sizes that do not fit one another",
        *(f"{BAD_INDEX}: {check.cause}, in the kernel {name}" for check in graph.checks),
    ]


def packed(messages: Sequence[str]) -> bytes:
    """The distance from the table to each text, and then the texts."""
    texts = [message.encode() + b"\0" for message in messages]
    starts = itertools.accumulate(map(len, texts[:-1]), initial=8 * len(texts))
    table = struct.pack(f"<{len(texts)}q", *starts) + b"".join(texts)
    return table + bytes(-len(table) % 8)


def number_of(is_refused: Value, status: Value) -> Value:
    """From whether the workspace was refused, and the graph's status."""
    return is_refused.select(status.like(MEMORY_FAILURE), (status > 0).select(status + SIZES_FAILURE, 0))


def message_at(table: Value, number: Value) -> Value:
    """Null for 0."""
    code = table.code

    def look_up() -> list[Value]:
        distance = code.load(code.offset(table, number.convert("sext", "i64") - 1, "i64"), "i64")
        return [code.offset(table, distance, "i8")]

    return code.when(number > 0, look_up, [Value(code, "null", "ptr")])[0]


def raiser_or_exit(code: Code, usual: Value, for_sizes: Value) -> Value:
    """The body of `ptr @raiser(ptr %message)`. With nobody to tell, to return would pass garbage on as a result."""
    message = Value(code, "%message", "ptr")
    raiser = code.load(message, "i8").equals(ord(UNFIT_SIZES[0])).select(for_sizes, usual)

    def stop() -> None:
        syscalls.print_error(code, "kbuild: error: ")
        syscalls.print_text(message)
        syscalls.print_error(code, "\n")
        syscalls.exit_with_failure(code)

    code.only_if(raiser.is_null(), stop)
    return raiser


def raise_if_any(message: Value, parameters: int) -> None:
    """Ends an entry point with so many parameters. It jumps, since an exception could not unwind a kernel's frame."""
    code, unused = message.code, [Value(message.code, "null", "ptr")] * (parameters - 1)
    code.only_if(~message.is_null(), lambda: code.jump_to(code.invoke("@raiser", [message], "ptr"), [message, *unused]))
