"""The functions of a kernel's steps and tasks, each written once: in one module, or in many that compile apart."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping

from kbuild.compiler.llvm.builder import Code, module_text

Parameters = Mapping[str, str]  # the type of each, by its name
_UNNAMED = "@unnamed"
_MODULE_BYTES = 1 << 16  # of IR, on average; each module costs LLVM a few milliseconds of its own


class Functions:
    """All in the module of their callers."""

    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}

    def named(self, key: Hashable, caller: Code, parameters: Parameters, body: Callable[[Code], None]) -> str:
        """The name of the function with this key, which `caller` can then call. `body` writes it, if it is new."""
        if key not in self._names:
            name = self._names[key] = caller.fresh("@function")
            caller.function(_header(name, parameters), lambda: body(caller))
        return self._names[key]

    def modules(self) -> Iterator[str]:
        """Beside the callers' own. Each comes after those that it calls."""
        return iter(())


class FunctionsApart(Functions):
    """Each is named by its own code, so its object serves any kernel that has the same stage."""

    def __init__(self, new_code: Callable[[], Code]) -> None:
        super().__init__()
        self._new_code = new_code
        self._written: dict[str, tuple[Mapping[str, str], str]] = {}  # by name: its declarations and its definitions

    def named(self, key: Hashable, caller: Code, parameters: Parameters, body: Callable[[Code], None]) -> str:
        if key not in self._names:
            code = self._new_code()
            code.function(_header(_UNNAMED, parameters), lambda: body(code))
            text = code.definitions()
            name = self._names[key] = f"@f{hashlib.sha256(text.encode()).hexdigest()[:24]}"
            self._written[name] = code.declarations, text.replace(_UNNAMED, name).replace("@function", f"{name}.")
        name = self._names[key]
        caller.declarations[name] = f"declare hidden void {name}({', '.join(parameters.values())})"
        return name

    def modules(self) -> Iterator[str]:
        """Short functions share a module. Its end depends on its last one alone, so an edit changes few modules."""
        names: list[str] = []
        for position, (name, (_, text)) in enumerate(self._written.items(), 1):
            names.append(name)
            if int(name[-4:], 16) % _MODULE_BYTES < len(text) or position == len(self._written):
                declared = {x: line for own in names for x, line in self._written[own][0].items() if x not in names}
                yield module_text(self._new_code().target, declared, "".join(self._written[x][1] for x in names))
                names = []


def _header(name: str, parameters: Parameters) -> str:
    return f"void {name}({', '.join(f'{kind} %{parameter}' for parameter, kind in parameters.items())})"
