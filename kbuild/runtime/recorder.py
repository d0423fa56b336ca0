"""A library that stands in for a kernel under `--check`. It saves the inputs of its first calls, and passes each on."""

import ctypes
import os
import struct
from collections.abc import Sequence

from kbuild.compiler.cpu import elf, syscalls, target
from kbuild.compiler.cpu.entry_points import RUNTIME_TABLE
from kbuild.compiler.cpu.link import link
from kbuild.compiler.llvm import codegen
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, count
from kbuild.framework.hook.kbuild_runtime import State
from kbuild.runtime.state import REFERENCE, StateAccess

HEADER = struct.Struct("=qq")  # of a saved call: the seconds and nanoseconds of its start. Each input's bytes follow
_CLOCK_MONOTONIC = 1


def recorder_library(name: str, kernel_path: str, input_bytes: Sequence[int], call_paths: Sequence[str]) -> bytes:
    """A call is saved in the first of `call_paths` that does not exist yet."""
    code = Code(target.LEAST[target.HOST_ARCH])
    code.lines.append(f"@{REFERENCE} = external hidden constant i64")
    recorder = _Recorder(code)

    def body() -> None:
        recorder.save(input_bytes, call_paths)
        recorder.pass_on(kernel_path, f"{name}_kernel")

    code.function("void @entry(ptr %arguments)", body)
    linked = link(codegen.object_code(code.text(), code.target), end_symbol=REFERENCE)
    state = elf.SharedData(RUNTIME_TABLE, ctypes.sizeof(State), len(linked.code))
    exports = {f"{name}_kernel": linked.functions["entry"]}
    return elf.shared_library(elf.Image(code.target.arch, linked.code + bytes(8), exports, state))


class _Recorder(StateAccess):
    def _text(self, *texts: str, width: int = 0) -> Value:
        return self._code.table([byte for x in texts for byte in (os.fsencode(x) + b"\0").ljust(width, b"\0")], "i8")

    def save(self, input_bytes: Sequence[int], call_paths: Sequence[str]) -> None:
        code, width = self._code, 1 + max(len(os.fsencode(path)) for path in call_paths)
        paths = self._text(*call_paths, width=width)

        def attempt(number: Index, found: list[Value]) -> list[Value]:
            path = code.offset(paths, number * width, "i8")
            return code.when(found[0] < 0, lambda: [syscalls.create_file(path)], found)

        def write() -> None:
            now = code.stack(f"[{HEADER.size} x i8]")
            code.invoke(self._read("clock_gettime", "ptr").name, [code.constant(_CLOCK_MONOTONIC, "i32"), now], "i32")
            syscalls.write_all(file, now, HEADER.size)
            for position, size in enumerate(input_bytes, 1):
                syscalls.write_all(
                    file, code.load(code.offset(self._parameter("arguments"), position, "ptr"), "ptr"), size
                )
            syscalls.close_file(file)

        (file,) = count(code, 0, len(call_paths), 1, attempt, [code.constant(-1, "i64")])
        code.only_if(file >= 0, write)

    def pass_on(self, kernel_path: str, symbol: str) -> None:
        code, now = self._code, self._code.constant(os.RTLD_NOW, "i32")
        library = code.invoke(self._read("open_library", "ptr").name, [self._text(kernel_path), now], "ptr")

        def fail() -> None:
            syscalls.print_error(code, f"kbuild: error: {symbol} does not load\n")
            syscalls.exit_with_failure(code)

        code.only_if(library.is_null(), fail)
        kernel = code.invoke(self._read("find_symbol", "ptr").name, [library, self._text(symbol)], "ptr")
        code.invoke(kernel.name, [self._parameter("arguments")])
