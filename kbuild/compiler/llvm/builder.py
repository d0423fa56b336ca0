"""Writes LLVM IR as text, which takes a tenth of the time of `llvmlite.ir`.

No optimiser runs on the result: what is written here is what the code generator gets.
"""

import hashlib
import struct
from collections.abc import Callable, Mapping, Sequence

from kbuild.compiler.llvm.target import Target

FLOAT_BITS = {"half": 16, "float": 32, "double": 64}
FUNCTION_LINES = 600  # a function ends after this many, since LLVM's time grows faster than its length
_MANGLED = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}

Lines = list["str | Lines"]


def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def bits_of(element: str) -> int:
    return FLOAT_BITS.get(element) or int(element[1:])


class Value:
    """A scalar (one lane) or a vector. Operators emit instructions; integers are taken as signed.

    A plain number on either side becomes a constant of the other side's type. Comparisons are false for NaN.
    """

    __slots__ = ("code", "element", "lanes", "name", "type")

    def __init__(self, code: "Code", name: str, element: str, lanes: int = 1) -> None:
        self.code = code
        self.name = name
        self.element = element  # LLVM's name: i1, i8 ... i64, half, float, double or ptr
        self.lanes = lanes
        self.type = element if lanes == 1 else f"<{lanes} x {element}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def is_float(self) -> bool:
        return self.element in FLOAT_BITS

    def like(self, other: "Operand") -> "Value":
        """`other`, as a constant of this value's type if it is a number."""
        return other if isinstance(other, Value) else self.code.constant(other, self.element, self.lanes)

    def binary(self, opcode: str, other: "Operand") -> "Value":
        return self.code.emit(f"{opcode} {self.type} {self.name}, {self.like(other).name}", self.element, self.lanes)

    def compare(self, predicate: str, other: "Operand") -> "Value":
        """With one of LLVM's predicates, such as `olt`, `uno` or `ult`."""
        opcode = "fcmp" if self.is_float else "icmp"
        return self.code.emit(f"{opcode} {predicate} {self}, {self.like(other).name}", "i1", self.lanes)

    def select(self, if_true: "Operand", if_false: "Operand") -> "Value":
        """Of a condition. At least one side is a `Value`."""
        model = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(model, Value)
        sides = f"{model.like(if_true)}, {model.like(if_false)}"
        return self.code.emit(f"select {self}, {sides}", model.element, model.lanes)

    def convert(self, opcode: str, element: str) -> "Value":
        """With one of LLVM's casts, such as `bitcast`, `sext` or `fptrunc`, lane by lane."""
        if element == self.element:
            return self
        return self.code.emit(f"{opcode} {self} to {type_of(element, self.lanes)}", element, self.lanes)

    def intrinsic(self, name: str, *others: "Operand") -> "Value":
        """Calls `llvm.<name>`, whose operands and result all have this value's type."""
        operands = (self, *(self.like(other) for other in others))
        return self.code.call(f"llvm.{name}.{self.mangled}", operands, self.element, self.lanes)

    @property
    def mangled(self) -> str:
        element = _MANGLED.get(self.element, self.element)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def multiply_add(self, factor: "Operand", addend: "Operand") -> "Value":
        """Rounds once where the target has a fused instruction, and twice elsewhere."""
        if self.is_float and self.code.target.has_fma:
            return self.intrinsic("fma", factor, addend)
        return self * factor + addend

    def shuffle(self, picks: Sequence[int | None], other: "Value | None" = None) -> "Value":
        """The lanes at `picks`, counted through this vector and then `other`. None is a lane that nobody reads."""
        if self.lanes == 1:
            wide = self.code.emit(f"insertelement <2 x {self.element}> poison, {self}, i32 0", self.element, 2)
            return wide.shuffle([0] * len(picks))
        if len(picks) == 1 and other is None:
            return self.code.emit(f"extractelement {self}, i32 {picks[0]}", self.element)
        mask = ", ".join("i32 poison" if pick is None else f"i32 {pick}" for pick in picks)
        operands = f"{self}, {self.type} {other.name if other else 'poison'}"
        return self.code.emit(f"shufflevector {operands}, <{len(picks)} x i32> <{mask}>", self.element, len(picks))

    def lane(self, position: int) -> "Value":
        return self if self.lanes == 1 else self.shuffle([position])

    def splat(self, lanes: int) -> "Value":
        return self if self.lanes == lanes else self.shuffle([0] * lanes)

    def any(self) -> "Value":
        """Of a condition: whether it holds in some lane."""
        if self.lanes == 1:
            return self
        return self.code.call(f"llvm.vector.reduce.or.{self.mangled}", (self,), "i1")

    def __add__(self, other: "Operand") -> "Value":
        return self.binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self.binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.binary("fdiv", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self.code.emit(f"fneg {self}", self.element, self.lanes) if self.is_float else 0 - self

    def __and__(self, other: "Operand") -> "Value":
        return self.binary("and", other)

    def __or__(self, other: "Operand") -> "Value":
        return self.binary("or", other)

    def __xor__(self, other: "Operand") -> "Value":
        return self.binary("xor", other)

    def __invert__(self) -> "Value":
        return self.binary("xor", -1)

    def __lshift__(self, other: "Operand") -> "Value":
        return self.binary("shl", other)

    def __rshift__(self, other: "Operand") -> "Value":
        return self.binary("ashr", other)

    def __lt__(self, other: "Operand") -> "Value":
        return self.compare("olt" if self.is_float else "slt", other)

    def __le__(self, other: "Operand") -> "Value":
        return self.compare("ole" if self.is_float else "sle", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self.compare("ogt" if self.is_float else "sgt", other)

    def __ge__(self, other: "Operand") -> "Value":
        return self.compare("oge" if self.is_float else "sge", other)

    def is_null(self) -> "Value":
        return self.code.emit(f"icmp eq {self}, null", "i1")

    def equals(self, other: "Operand") -> "Value":
        return self.compare("oeq" if self.is_float else "eq", other)


Operand = Value | int | float


def literal(number: float, element: str) -> str:
    if element == "float":
        (number,) = struct.unpack("f", struct.pack("f", number))
    if element in FLOAT_BITS:
        return "0x" + struct.pack(">d", number).hex()
    if element == "i1":
        return "true" if number else "false"
    return str(int(number))


class Code:
    """One module under construction. Instructions go to `lines`, which callers may point at an enclosing scope."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lines: Lines = []
        self._top_level: Lines = self.lines
        self.declarations: dict[str, str] = {}  # of outside functions and of constant data, by name
        self._prologue: Lines = []  # of the function that is being written
        self.length = 0  # the names made so far, which is about the number of instructions

    def fresh(self, prefix: str) -> str:
        self.length += 1
        return f"{prefix}{self.length}"

    def emit(self, instruction: str, element: str, lanes: int = 1) -> Value:
        self.length += 1
        name = f"%v{self.length}"
        self.lines.append(f"{name} = {instruction}")
        return Value(self, name, element, lanes)

    def constant(self, number: float, element: str, lanes: int = 1) -> Value:
        text = literal(number, element)
        return Value(self, text if lanes == 1 else f"splat ({element} {text})", element, lanes)

    def vector(self, numbers: Sequence[float], element: str) -> Value:
        if len(numbers) == 1:
            return self.constant(numbers[0], element)
        lanes = ", ".join(f"{element} {literal(number, element)}" for number in numbers)
        return Value(self, f"<{lanes}>", element, len(numbers))

    def table(self, numbers: Sequence[float], element: str) -> Value:
        """A pointer to constant data."""
        items = ", ".join(f"{element} {literal(number, element)}" for number in numbers)
        data = f"[{len(numbers)} x {element}] [{items}]"
        name = f"@table{hashlib.sha256(data.encode()).hexdigest()[:24]}"
        self.declarations[name] = f"{name} = private constant {data}, align 16"
        return Value(self, name, "ptr")

    def call(self, intrinsic: str, operands: Sequence[Value], element: str, lanes: int = 1) -> Value:
        result = type_of(element, lanes)
        if intrinsic not in self.declarations:
            self.declarations[intrinsic] = f"declare {result} @{intrinsic}({', '.join(x.type for x in operands)})"
        return self.invoke(f"@{intrinsic}", operands, element, lanes)

    def invoke(self, function: str, operands: Sequence[Value], element: str = "void", lanes: int = 1) -> Value:
        instruction = f"call {type_of(element, lanes)} {function}({', '.join(map(str, operands))})"
        if element != "void":
            return self.emit(instruction, element, lanes)
        self.lines.append(instruction)
        return Value(self, "", element)

    # Memory. Nothing is taken to be aligned unless the caller says so.

    def stack(self, kind: str, alignment: int = 16) -> Value:
        """Room for one value of this LLVM type, for as long as the function runs."""
        name = self.fresh("%v")
        self._prologue.append(f"{name} = alloca {kind}, align {alignment}")
        return Value(self, name, "ptr")

    def offset(self, pointer: Value, index: "Value | int", element: str) -> Value:
        if not isinstance(index, Value):
            if not index:
                return pointer
            index = self.constant(index, "i64")
        return self.emit(f"getelementptr {element}, {pointer}, {index}", "ptr")

    def load(self, pointer: Value, element: str, lanes: int = 1, alignment: int = 1) -> Value:
        return self.emit(f"load {type_of(element, lanes)}, {pointer}, align {alignment}", element, lanes)

    def store(self, pointer: Value, value: Value, alignment: int = 1) -> None:
        self.lines.append(f"store {value}, {pointer}, align {alignment}")

    def load_atomic(self, pointer: Value) -> Value:
        """A word, and with it everything that its writer had stored before."""
        return self.emit(f"load atomic i64, {pointer} acquire, align 8", "i64")

    def update_atomic(self, operation: str, pointer: Value, operand: "Value | int") -> Value:
        """Applies `add`, `max` or `xchg` to a word, and gives what it held before."""
        word = operand if isinstance(operand, Value) else self.constant(operand, "i64")
        return self.emit(f"atomicrmw {operation} {pointer}, {word} acq_rel", "i64")

    def replace_zero(self, pointer: Value, word: Value) -> Value:
        """Atomically stores the word if 0 is there, and gives what was there."""
        pair = self.emit(f"cmpxchg {pointer}, i64 0, {word} acq_rel acquire", "{ i64, i1 }")
        return self.emit(f"extractvalue {pair}, 0", "i64")

    def pack(self, scalars: Sequence[Value], lanes: int) -> Value:
        """A vector that starts with these scalars, and repeats the first in the other lanes."""
        vector = scalars[0].splat(lanes)
        for position, scalar in enumerate(scalars[1:], 1):
            vector = self.emit(f"insertelement {vector}, {scalar}, i32 {position}", scalar.element, lanes)
        return vector

    # Control flow

    def function(
        self, header: str, body: Callable[[], object], result: str | None = "void", attributes: str = ""
    ) -> None:
        """Defines a function whose code `body` emits. It returns `result`, or if that is None, what `body` does."""
        outer, self.lines, self._prologue = (self.lines, self._prologue), [], []
        returned = body()
        result = result or str(returned)
        self._top_level.append(
            [
                f"define dso_local {header} nounwind {attributes or 'align 64'} {{",
                self._prologue,
                self.lines,
                f"ret {result}",
                "}",
            ]
        )
        self.lines, self._prologue = outer

    def jump_to(self, function: Value, operands: Sequence[Value]) -> None:
        """Ends this function, whose parameters must be of the operands' types. The other returns to its caller."""
        call = f"musttail call void {function.name}({', '.join(map(str, operands))})"
        self.lines.append(f"{call}\nret void\n{self.fresh('unreached')}:")

    def trap(self) -> None:
        self.call("llvm.trap", (), "void")

    def _label(self, name: str) -> None:
        self.lines.append(f"br label %{name}\n{name}:")

    def repeat(
        self, initial: Sequence[Value], body: Callable[[list[Value]], tuple[Sequence[Value], Value]]
    ) -> list[Value]:
        """A loop that runs at least once. `body` maps the carried values to their next ones and "go on?".

        While `body` runs, the scope that `lines` had before ends just ahead of the loop, so it takes hoisted values.
        """
        name = self.fresh("loop")
        carried = [Value(self, self.fresh("%v"), value.element, value.lanes) for value in initial]
        outer, self.lines = self.lines, []
        following, again = body(carried)
        inner, self.lines = self.lines, outer
        self._label(f"{name}.entry")
        self._label(name)
        for phi, first, later in zip(carried, initial, following, strict=True):
            outer.append(f"{phi.name} = phi {phi.type} [{first.name}, %{name}.entry], [{later.name}, %{name}.next]")
        # Instructions are selected a block at a time, so a comparison belongs in the block of its branch.
        test = [inner.pop()] if inner and str(inner[-1]).startswith(f"{again.name} = ") else []
        outer.append(inner)
        self._label(f"{name}.next")
        outer += test
        outer.append(f"br {again}, label %{name}, label %{name}.done\n{name}.done:")
        return list(following)

    def only_if(
        self, condition: Value, body: Callable[[], object], otherwise: Callable[[], object] = lambda: None
    ) -> str:
        """Branches on a scalar condition. The branches end in the blocks `<result>.then` and `<result>.else`."""
        name, outer = self.fresh("if"), self.lines
        branches: Lines = [f"br {condition}, label %{name}.then.start, label %{name}.else.start"]
        for label, emit in ((f"{name}.then", body), (f"{name}.else", otherwise)):
            self.lines = [f"{label}.start:"]
            emit()
            self._label(label)
            branches += [self.lines, f"br label %{name}.done"]
        self.lines = outer
        outer += [*branches, f"{name}.done:"]
        return name

    def when(self, condition: Value, body: Callable[[], Sequence[Value]], otherwise: Sequence[Value]) -> list[Value]:
        """The values of `body`, which runs only if a scalar condition holds, or else `otherwise`."""
        results: list[Value] = []
        name = self.only_if(condition, lambda: results.extend(body()))
        return [
            self.emit(f"phi {new.type} [{new.name}, %{name}.then], [{old.name}, %{name}.else]", new.element, new.lanes)
            for new, old in zip(results, otherwise, strict=True)
        ]

    def definitions(self) -> str:
        flat: list[str] = []
        _flatten(self._top_level, flat)
        return "\n".join(flat) + "\n"

    def text(self) -> str:
        return module_text(self.target, self.declarations, self.definitions())


def module_text(target: Target, declarations: Mapping[str, str], definitions: str) -> str:
    return "\n".join([f'target triple = "{target.triple}"', *declarations.values(), definitions])


def _flatten(lines: Lines, flat: list[str]) -> None:
    for line in lines:
        if isinstance(line, str):
            flat.append(line)
        else:
            _flatten(line, flat)
