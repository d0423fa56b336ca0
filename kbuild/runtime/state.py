"""Libraries whose functions reach the runtime's one `State`."""

import ctypes
from collections.abc import Callable, Mapping

from kbuild.compiler.cpu import elf, failures, target
from kbuild.compiler.cpu.entry_points import RUNTIME_TABLE, shared_data
from kbuild.compiler.cpu.link import link
from kbuild.compiler.llvm import codegen
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.framework.hook.kbuild_runtime import State

_REFERENCES = "references"  # the symbol at the end of the library's code, with a word for each piece of its data
STATE, RAISER, OWN_WORD = range(3)


def library_with_state(
    define: Callable[[Code], Mapping[str, str]],
    table: str = RUNTIME_TABLE,
    own_word: str = "",
    arch: str = target.HOST_ARCH,
) -> bytes:
    """`define` writes the functions, and gives the one for each exported symbol. `own_word` names more data."""
    code = Code(target.LEAST[arch])
    code.lines.append(f"@{_REFERENCES} = external hidden constant i64")
    symbols = define(code)
    linked = link(codegen.object_code(code.text(), code.target), end_symbol=_REFERENCES)
    sizes = {table: ctypes.sizeof(State), failures.RAISER: 8 * failures.RAISERS} | ({own_word: 8} if own_word else {})
    data = [elf.SharedData(name, size, len(linked.code) + 8 * n) for n, (name, size) in enumerate(sizes.items())]
    exports = {symbol: linked.functions[function] for symbol, function in symbols.items()}
    return elf.shared_library(elf.Image(code.target.arch, linked.code + bytes(8 * len(data)), exports, data))


class StateAccess:
    def __init__(self, code: Code) -> None:
        self._code = code

    def _parameter(self, name: str, element: str = "ptr") -> Value:
        return Value(self._code, f"%{name}", element)

    def _data(self, number: int) -> Value:
        return shared_data(self._code.offset(Value(self._code, f"@{_REFERENCES}", "ptr"), number, "i64"))

    def _place(self, field: str) -> Value:
        return self._code.offset(self._data(STATE), getattr(State, field).offset, "i8")

    def _read(self, field: str, element: str) -> Value:
        return self._code.load(self._place(field), element)

    def _words(self, pointer: Value, number: int) -> list[Value]:
        return [self._code.offset(pointer, position, "ptr") for position in range(number)]
