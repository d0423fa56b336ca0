"""Code in which an unknown size can stand wherever a constant can."""

import functools
from collections.abc import Callable, Iterable

from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.target import Target
from kbuild.description.sizes import Atom, Condition, Size


class SizedCode(Code):
    """Each function works out the sizes that it uses once, at its start."""

    def __init__(self, target: Target, read_extent: Callable[[Code, int, int], Value]) -> None:
        """`read_extent(code, argument, axis)` gives an extent that the caller passed, in any function."""
        super().__init__(target)
        self._read_extent = read_extent
        self._values: dict[object, Value] = {}

    def function(
        self, header: str, body: Callable[[], object], result: str | None = "void", attributes: str = ""
    ) -> None:
        outer, self._values = self._values, {}
        super().function(header, body, result, attributes)
        self._values = outer

    def constant(self, number: float, element: str, lanes: int = 1) -> Value:
        if not isinstance(number, Size):
            return super().constant(number, element, lanes)
        inner, self.lines = self.lines, self._prologue
        value = self._once(number, lambda: self._polynomial(number))
        self.lines = inner
        return value.convert("trunc", element).splat(lanes)

    def broken(self, conditions: Iterable[Condition]) -> Value:
        """Whether this call breaks one of them."""
        faults = []
        for condition in conditions:
            left, right = self.constant(condition.left, "i64"), self.constant(condition.right, "i64")
            fault = left.compare("ne", right)
            faults.append(fault & left.compare("ne", 1) & right.compare("ne", 1) if condition.broadcasts else fault)
        return functools.reduce(Value.__or__, faults) if faults else self.constant(False, "i1")

    def _once(self, key: object, compute: Callable[[], Value]) -> Value:
        if key not in self._values:
            self._values[key] = compute()
        return self._values[key]

    def _polynomial(self, size: Size) -> Value:
        terms = [
            self.constant(n, "i64") if not atoms else self._product(atoms) * n if n != 1 else self._product(atoms)
            for atoms, n in size.terms.items()
        ]
        return functools.reduce(Value.__add__, terms)

    def _product(self, atoms: tuple[Atom, ...]) -> Value:
        if len(atoms) == 1:
            return self._once(atoms, lambda: self._atom(atoms[0]))
        return self._once(atoms, lambda: self._product(atoms[:-1]) * self._product(atoms[-1:]))

    def _atom(self, atom: Atom) -> Value:
        if atom.kind == "extent":
            return self._read_extent(self, *atom.operands)
        operands = [self.constant(x, "i64") for x in atom.operands]
        return functools.reduce(functools.partial(self._combined, atom.kind), operands)

    def _combined(self, kind: str, left: Value, right: Value) -> Value:
        def compute() -> Value:
            if kind == "broadcast":
                return left.equals(1).select(right, left)
            if kind == "div":
                return left.binary("udiv", right if right.name.isdecimal() else right.intrinsic("smax", 1))
            if kind == "differs":
                return left.compare("ne", right).convert("zext", "i64")
            return left.intrinsic(f"s{kind}", right)

        return self._once((kind, left.name, right.name), compute)
