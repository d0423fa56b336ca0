"""How the functions of the runtime library reach its one `State`."""

from kbuild.compiler.cpu.entry_points import shared_data
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.framework.hook.kbuild_runtime import State

REFERENCE = "reference"  # the symbol at the end of the library's code that leads to it


class StateAccess:
    def __init__(self, code: Code) -> None:
        self._code = code

    def _parameter(self, name: str, element: str = "ptr") -> Value:
        return Value(self._code, f"%{name}", element)

    def _place(self, field: str) -> Value:
        state = shared_data(Value(self._code, f"@{REFERENCE}", "ptr"))
        return self._code.offset(state, getattr(State, field).offset, "i8")

    def _read(self, field: str, element: str) -> Value:
        return self._code.load(self._place(field), element)

    def _words(self, pointer: Value, number: int) -> list[Value]:
        return [self._code.offset(pointer, position, "ptr") for position in range(number)]
