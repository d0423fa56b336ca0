"""A library that stands in for a kernel under `--check`, and passes each call on.

It saves the inputs of the kernel's first calls, and of the first that makes a NaN from inputs that have none.
"""

import functools
import os
import struct
from collections.abc import Sequence

from kbuild.compiler.cpu import entry_points, failures, syscalls
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, count
from kbuild.description import Graph, Tensor
from kbuild.description.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, PART_OF, DType
from kbuild.runtime.state import OWN_WORD, RAISER, StateAccess, library_with_state

# Of a saved call: the seconds and nanoseconds at which it was saved, and its number. Each input's bytes follow.
HEADER = struct.Struct("=qqq")
_CLOCK_MONOTONIC = 1
_INFINITIES = {FLOAT16: 0x7C00, BFLOAT16: 0x7F80, FLOAT32: 0x7F80 << 16, FLOAT64: 0x7FF0 << 48}  # as bits
_LANES = 16


def recorder_library(name: str, kernel_path: str, graph: Graph, call_paths: Sequence[str], nan_path: str) -> bytes:
    """A call is not saved where its file exists, as it does once another process has made that call."""

    def define(code: Code) -> dict[str, str]:
        recorder, arguments = _Recorder(code, graph), [Value(code, "%arguments", "ptr")]
        for dtype in _INFINITIES:
            code.function(f"i1 @has_nan_{dtype}(ptr %data, i64 %size)", functools.partial(recorder.scan, dtype), None)
        code.function("void @save(ptr %arguments, ptr %path, i64 %number)", recorder.save)
        code.function("ptr @raiser(ptr %message)", recorder.raiser, None)
        code.function(
            "ptr @watch(ptr %arguments)", lambda: recorder.watch(name, kernel_path, call_paths, nan_path), None
        )
        code.function("void @entry(ptr %arguments)", lambda: entry_points.raise_failure_of("@watch", arguments))
        return {f"{name}_kernel": "entry", f"{name}_checked": "watch"}

    return library_with_state(define, own_word=f"{name}_calls")


class _Recorder(StateAccess):
    def __init__(self, code: Code, graph: Graph) -> None:
        super().__init__(code)
        self._graph = graph

    def _text(self, *texts: str, width: int = 0) -> Value:
        return self._code.table([byte for x in texts for byte in (os.fsencode(x) + b"\0").ljust(width, b"\0")], "i8")

    def _tensor(self, arguments: Value, position: int) -> Value:
        return self._code.load(self._code.offset(arguments, 1 + position, "ptr"), "ptr")

    def _symbol(self, library: Value, name: str) -> Value:
        return self._code.invoke(self._read("find_symbol", "ptr").name, [library, self._text(name)], "ptr")

    def raiser(self) -> Value:
        code, words = self._code, self._data(RAISER)
        raisers = (code.load(code.offset(words, n, "ptr"), "ptr") for n in range(failures.RAISERS))
        return failures.raiser_or_exit(code, *raisers)

    def watch(self, name: str, kernel_path: str, call_paths: Sequence[str], nan_path: str) -> Value:
        """Gives the message of the kernel's failure, or null."""
        code, graph, arguments = self._code, self._graph, self._parameter("arguments")
        width, earlier = (
            1 + max(len(os.fsencode(x)) for x in call_paths),
            code.update_atomic("add", self._data(OWN_WORD), 1),
        )
        path, number = code.offset(self._text(*call_paths, width=width), earlier * width, "i8"), earlier + 1
        code.only_if(earlier < len(call_paths), lambda: code.invoke("@save", [arguments, path, number]))
        before, copies = self._inputs_as_they_are(arguments)
        message = self._pass_on(name, kernel_path)
        outputs = {position: x.declared for position, x in enumerate(graph.outputs, len(graph.inputs)) if x.source}

        def save_if_new() -> None:
            is_new = ~self._has_nan(before, dict(enumerate(graph.inputs)))
            code.only_if(is_new, lambda: code.invoke("@save", [before, self._text(nan_path), number]))

        results = outputs | {position: graph.inputs[position] for position in graph.writes}
        code.only_if(message.is_null() & self._has_nan(arguments, results), save_if_new)
        for copy, size in copies:
            syscalls.unmap_pages(copy, size)
        return message

    def _inputs_as_they_are(self, arguments: Value) -> tuple[Value, list[tuple[Value, Value]]]:
        """Arguments with a copy of each input that the kernel assigns to, and those copies with their sizes."""
        code, inputs, copies = self._code, self._graph.inputs, []
        kept = code.stack(f"[{1 + len(inputs)} x ptr]")
        entry_points.copy_pointers(kept, arguments, 1 + len(inputs))
        for position in (position for position in self._graph.writes if inputs[position].nbytes):
            size = code.constant(inputs[position].nbytes, "i64")
            copy = syscalls.map_pages(size)
            code.only_if(copy.is_null(), lambda: self._stop("there is no memory left for --check"))
            copier = self._symbol(Value(code, "null", "ptr"), "memcpy")
            code.invoke(copier.name, [copy, self._tensor(arguments, position), size], "ptr")
            code.store(code.offset(kept, 1 + position, "ptr"), copy)
            copies.append((copy, size))
        return kept, copies

    def _stop(self, cause: str) -> None:
        syscalls.print_error(self._code, f"kbuild: error: {cause}\n")
        syscalls.exit_with_failure(self._code)

    def _pass_on(self, name: str, kernel_path: str) -> Value:
        code, arguments, now = self._code, self._parameter("arguments"), self._code.constant(os.RTLD_NOW, "i32")
        library = code.invoke(self._read("open_library", "ptr").name, [self._text(kernel_path), now], "ptr")
        code.only_if(library.is_null(), lambda: self._stop(f"{name} does not load"))
        checked = self._symbol(library, f"{name}_checked")
        code.only_if(checked.is_null(), lambda: code.invoke(self._symbol(library, f"{name}_kernel").name, [arguments]))
        nothing = Value(code, "null", "ptr")
        return code.when(~checked.is_null(), lambda: [code.invoke(checked.name, [arguments], "ptr")], [nothing])[0]

    def _has_nan(self, arguments: Value, tensors: dict[int, Tensor]) -> Value:
        found = self._code.constant(False, "i1")
        for position, x in tensors.items():
            if (part := PART_OF.get(x.dtype, x.dtype)) in _INFINITIES:
                operands = [self._tensor(arguments, position), self._code.constant(x.nbytes // part.size, "i64")]
                found = found | self._code.invoke(f"@has_nan_{part}", operands, "i1")
        return found

    def scan(self, dtype: DType) -> Value:
        code, data, size, bits = self._code, self._parameter("data"), self._parameter("size", "i64"), 8 * dtype.size

        def look(lanes: int, start: Index, found: list[Value]) -> list[Value]:
            magnitude = code.load(code.offset(data, start, f"i{bits}"), f"i{bits}", lanes) & (1 << bits - 1) - 1
            return [found[0] | (magnitude > _INFINITIES[dtype]).any()]

        whole = size & -_LANES
        found = count(code, 0, whole, _LANES, functools.partial(look, _LANES), [code.constant(False, "i1")])
        return count(code, whole, size, 1, functools.partial(look, 1), found)[0]

    def save(self) -> None:
        code, file = self._code, syscalls.create_file(self._parameter("path"))

        def write() -> None:
            header = code.stack(f"[{HEADER.size} x i8]")
            code.invoke(
                self._read("clock_gettime", "ptr").name, [code.constant(_CLOCK_MONOTONIC, "i32"), header], "i32"
            )
            code.store(code.offset(header, 2, "i64"), self._parameter("number", "i64"))
            syscalls.write_all(file, header, HEADER.size)
            for position, x in enumerate(self._graph.inputs):
                syscalls.write_all(file, self._tensor(self._parameter("arguments"), position), x.nbytes)
            syscalls.close_file(file)

        code.only_if(file >= 0, write)
