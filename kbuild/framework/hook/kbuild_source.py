"""Writes a tape as a Python function with no branches, for MindSpore's front end to differentiate.

Only numbers and names made here go into the text. All else that the program gave is a global of that function.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from .kbuild_callees import SYMBOLS, Role
from .kbuild_keys import NUMBER, SIZE, SIZE_TENSOR, VALUES, constant_of, slots_in
from .kbuild_plans import NoPlanError
from .kbuild_sizes import Formula
from .kbuild_tape import Entry, Step, Tape
from .kbuild_tensors import Kind

FUNCTION = "traced"
_OPERATORS = {"__mod__": "%", "__pow__": "**", "__and__": "&", "__or__": "|", "__xor__": "^"}
_OPERATORS |= {name: symbol for name, symbol in SYMBOLS.items() if name.startswith("__")}
_BROADCASTS, _LOOKUPS = (
    re.compile(r"(?i)broadcast\w*|expand(_?as)?"),
    re.compile(r"(?i).*(gather|embedding|index|item).*"),
)
_PRECISIONS = {"FP16": "float16", "FP32": "float32", "BF16": "bfloat16"}


class Source(NamedTuple):
    text: str
    names: dict[str, Any]  # its globals, but for the parameters that it updates, which are named as their slots are
    legend: list[str]  # what those are, in the same words in every run
    inputs: list[int]  # the slots that it takes; after them, each entry's number
    outputs: list[int]
    shaped: list[int]  # the slots whose shapes it returns last


class _Line(NamedTuple):
    text: str
    reads: list[str]
    gives: list[str]
    has_effect: bool = False
    is_shape: bool = False


class _Block:
    """What runs for one gradient, or the whole tape."""

    def __init__(self, function: Any = None) -> None:
        self.function, self.outputs = function, None  # as keys
        self.lines: list[_Line] = []


def source_of(tape: Tape, outputs: Collection[int], package: Any, keys: Mapping[Step, Any] | None) -> Source:
    """It returns those slots, and with a pattern's `keys` then every result's shape. Raises `NoPlanError`."""
    _refuse_shared_memory(tape, outputs)
    writer = _Writer(tape, outputs, package, keys)
    for number, entry in enumerate(tape.entries):
        writer.add(number, entry)
    return writer.finish()


def twins_of(tape: Tape) -> dict[int, int]:
    """The gradients that are only another name for an earlier one, as those of `a + b` are."""
    aliases = (pair for entry in tape.entries if entry.step.key[0].name == "grad" for pair in entry.step.aliases)
    return {slot: other for slot, other in aliases if tape.kinds[slot] == tape.kinds[other]}


def _refuse_shared_memory(tape: Tape, outputs: Collection[int]) -> None:
    """A graph's values do not share memory, so no write may show in another tensor: neither now, nor later."""
    owners: dict[int, int] = {}
    last_reads = {slot: number for number, entry in enumerate(tape.entries) for slot in entry.step.operands}
    last_reads |= dict.fromkeys(outputs, len(tape.entries))
    for number, entry in enumerate(tape.entries):
        for slot in tape.written_by(entry):
            owner = owners.get(slot, slot)
            others = [x for x in (owner, *(x for x in owners if owners[x] == owner)) if x != slot]
            if any(x in tape.inputs or last_reads.get(x, 0) > number for x in others):
                raise NoPlanError("writes in place into a tensor that has a view")
        if entry.step.key[0].name != "grad":
            owners |= {slot: owners.get(other, other) for slot, other in entry.step.aliases}
        if entry.step.aliases and _BROADCASTS.fullmatch(entry.step.key[0].name) and entry.first_slot in outputs:
            raise NoPlanError("leaves the program with a broadcast view")
    kept = [owners.get(slot, slot) for slot in outputs]
    if len(set(kept)) < len(kept) or any(slot in tape.inputs for slot in kept):
        raise NoPlanError("leaves the program with a tensor and a view of it")


class _Writer:
    def __init__(self, tape: Tape, outputs: Collection[int], package: Any, keys: Mapping[Step, Any] | None) -> None:
        self._tape, self._outputs, self._package, self._records_history = (
            tape,
            sorted(outputs),
            package,
            tape.path[0].key,
        )
        self._names = {"grad": package.grad, "stop_gradient": package.ops.stop_gradient, "cast": package.ops.Cast()}
        self._names |= {"zeros_like": package.ops.ZerosLike(), "select": package.ops.Select()}
        self._names |= {"gather": package.ops.Gather(), "to_tensor": package.ops.ScalarToTensor()}
        self._general = keys
        self._legend: list[str] = []
        self._blocks, self._precisions = [_Block()], list[Any]()
        self._functions: list[str] = []
        self._numbers: list[str] = []
        self._shaped: list[int] = []
        self._sizes: list[str] = []  # it returns them after the outputs
        self._reads: list[str] = []  # of the line at hand
        self._dropouts = 0
        self._last_reads = {f"v{x}": n for n, entry in enumerate(tape.entries) for x in entry.step.operands}
        self._last_reads |= {f"v{x}": len(tape.entries) for x in outputs}
        self._used = self._used_entries()

    def _used_entries(self) -> set[int]:
        """Those that the graph's result depends on."""
        slots, used = set(self._outputs), set()
        for number, entry in reversed(list(enumerate(self._tape.entries))):
            callee = entry.step.key[0]
            if (
                callee.name == "end_graph"
                or callee.role is Role.UPDATE
                or slots.intersection(self._tape.results_of(entry))
            ):
                used.add(number)
                slots.update(entry.step.operands)
        return used

    def add(self, number: int, entry: Entry) -> None:
        callee, keys, _ = entry.step.key
        results, block = list(self._tape.results_of(entry)), self._blocks[-1]
        if callee.name == "set_enable_grad":
            self._records_history = entry.receiver[0]
        elif callee.name == "set_mixed_precision_type":
            self._precisions.append(entry.receiver[0].name) if entry.receiver[1] else self._precisions.pop()
        elif callee.name == "new_graph":
            self._blocks.append(_Block(keys[0]))
        elif callee.name == "end_graph":
            block.outputs = keys[1] if keys[0] == block.function else None
        elif callee.name == "grad":
            self._close(number, entry, results)
            self._blocks[-1].lines += self._shapes(results)
        elif callee.name == "check_run" and results:  # it gives again what the function gave
            if len(earlier := list(slots_in(block.outputs))) != len(results):
                raise NoPlanError("asks for the result of a function that it did not just run")
            block.lines += [_Line(f"v{new} = v{old}", [f"v{old}"], [f"v{new}"]) for new, old in zip(results, earlier)]
            block.lines += self._shapes(results)
        elif callee.role is not Role.GRADIENT and (results or callee.role is Role.UPDATE):
            block.lines += [*self._op(number, entry, results), *self._shapes(results)]

    def _shapes(self, results: list[int]) -> list[_Line]:
        self._shaped += results if self._general else ()
        return [_Line(f"h{slot} = v{slot}.shape", [], [], is_shape=True) for slot in results if self._general]

    def _op(self, number: int, entry: Entry, results: list[int]) -> Iterator[_Line]:
        callee, self._reads, gives = entry.step.key[0], [], [f"v{slot}" for slot in results]
        if entry.number is not None:
            self._numbers.append(f"n{number}")
        text, is_cut_off = self._expression(entry), not self._records_history and len(self._blocks) > 1
        if callee.role is Role.IN_PLACE:
            if is_cut_off:
                raise NoPlanError("writes in place where it records no gradient")
            target, dtype = f"v{entry.step.key[1][0]}", self._global(self._tape.kinds[results[0]].dtype)
            is_set = callee.name == "__setitem__"
            text = f"{target}{text}\n{gives[0]} = {target}" if is_set else f"{gives[0]} = cast({text}, {dtype})"
        else:
            picks = (f"{name} = r{path}" for name, path in zip(gives, _paths(entry.step.outline)))
            text = "\n".join((f"r = {text}", *picks))
        yield _Line(text, self._reads, gives, callee.role is Role.UPDATE)
        for name, slot in zip(gives, results):
            if is_cut_off:
                yield _Line(f"{name} = stop_gradient({name})", [name], [])
            if number not in self._used:  # the program may have used its shape, so the graph must show that it is fixed
                self._sizes.append(size := f"s{slot}")
                self._last_reads[size] = len(self._tape.entries)
                can_fail = _LOOKUPS.fullmatch(callee.name) and len(entry.step.operands) > 1  # and then it must run
                yield _Line(f"{size} = {name}.size" + f", {name}" * bool(can_fail), [name], [size])

    def _expression(self, entry: Entry) -> str:
        callee, keys, names = self._general[entry.step] if self._general else entry.step.key
        is_cast = callee.role is not Role.UPDATE and callee.name not in ("Cast", "to", "type_as")
        precision = _PRECISIONS.get(self._precisions[-1]) if self._precisions and is_cast else None
        dtype = self._global(getattr(self._package, precision)) if precision else ""
        if callee.name == "__getitem__" and type(keys[1]) is int and "Int" in str(self._tape.kinds[keys[1]].dtype):
            return f"gather({self._operand(keys[0], '')}, {self._operand(keys[1], '')}, 0)"  # as in eager mode
        if callee.name in ("__getitem__", "__setitem__"):
            target, items = self._operand(keys[0], ""), keys[1][1] if _is_tuple(keys[1]) else None
            extents = (f"{target}.shape[{axis}]" for axis in range(len(self._tape.kinds[keys[0]].shape)))
            index = "".join(f"{self._index(x, extents)}, " for x in items) if items else self._index(keys[1], extents)
            return f"{target}[{index}]" if len(keys) == 2 else f"[{index}] = {self._operand(keys[2], '')}"
        texts = [self._operand(key, dtype) for key in keys]
        if symbol := callee.symbol if entry.number is not None else callee.is_method and _OPERATORS.get(callee.name):
            return f"{texts[0]} {symbol} {texts[1]}"
        if not all(name.isidentifier() for name in names):
            raise NoPlanError("names an operand oddly")
        count = len(texts) - len(names)
        texts[count:] = (f"{name}={text}" for name, text in zip(names, texts[count:]))
        if callee.is_method:
            return (
                texts[0]
                if callee.name == "contiguous"
                else f"{texts[0]}.{callee.name.strip('_')}({', '.join(texts[1:])})"
            )
        receiver = entry.receiver
        if callee.role is Role.DROPOUT:  # its first seed tells the plan's generators apart
            self._dropouts += 1
            receiver = self._package.ops.Dropout(receiver[0], self._dropouts, 1)
        return f"{self._global(receiver, callee.text)}({', '.join(texts)})"

    def _index(self, key: Any, extents: Iterator[str]) -> str:
        """`extents` are those of the axes that are yet to be indexed, as far as that is known."""
        is_tensor = type(key) is int
        if key == (type(...), ...) or (is_tensor and "Int" not in str(self._tape.kinds[key].dtype)):
            list(extents)
        extent = next(extents, None) if is_tensor or key[0] not in (type(None), bool) else None
        if is_tensor and extent and str(self._tape.kinds[key].dtype).startswith("Int"):
            name = self._operand(key, "")  # a graph counts a negative index from the end twice over
            return f"select({name} < -{extent}, zeros_like({name}) + {extent}, {name})"
        if type(key) is tuple and key[0] is slice:
            return ":".join("" if x == (type(None), None) else self._operand(x, "") for x in key[1])
        return self._operand(key, "")

    def _operand(self, key: Any, dtype: str) -> str:
        """A tensor of floats is cast to that type, if there is one."""
        if type(key) is int or key[0] is NUMBER:
            self._reads.append(name := f"v{key}" if type(key) is int else self._numbers[-1])
            is_float = type(key) is not int or "Float" in str(self._tape.kinds[key].dtype)
            return f"cast({name}, {dtype})" if dtype and is_float else name
        if key[0] in (tuple, list):
            items = "".join(f"{self._operand(item, dtype)}, " for item in key[1])
            return f"({items})" if key[0] is tuple else f"[{items}]"
        if key[0] is SIZE:
            return self._formula(key[1])
        if key[0] is SIZE_TENSOR:
            return f"to_tensor({self._formula(key[1][0])}, {self._global(getattr(self._package, key[1][1]))})"
        if key[0] is slice:
            raise NoPlanError("passes a slice to an op")
        value = constant_of(key, self._tape.tensors)
        if key[0] is VALUES:
            return self._global(value, repr(key))
        value = value.item() if hasattr(value, "item") else value
        return (
            "..." if value is ... else repr(value) if value is None or isinstance(value, int) else self._global(value)
        )

    def _formula(self, formula: Formula) -> str:
        factors, slots = [str(formula.factor)] * (formula.factor != 1), list(self._tape.inputs)
        for position, axis in (map(int, name[1:].split("_")) for name in formula.names):
            self._reads.append(f"v{slots[position]}")
            factors.append(f"{self._reads[-1]}.shape[{axis}]")
        return f"({' * '.join(factors)}{f' + {formula.offset}' * bool(formula.offset)})"

    def _global(self, value: Any, text: str = "") -> str:
        self._names[name := f"g{len(self._legend)}"] = value
        self._legend.append(text or repr(value))
        return name

    def _close(self, number: int, entry: Entry, results: list[int]) -> None:
        """Makes a function of the latest block, and calls its gradient."""
        block, keys = self._blocks.pop(), entry.step.key[1]
        if block.outputs is None or keys[1] != block.function:
            raise NoPlanError("takes the gradient of a function that it did not just run")
        parent, is_nested = self._blocks[-1], len(self._blocks) > 1
        target, variables = self._target_and_variables(block.outputs, keys)
        if self._tape.updated.keys() & set(variables):
            raise NoPlanError("updates a parameter by which it differentiates")
        if len(variables) != len(paths := list(_paths(entry.step.outline, with_known=True))):
            raise NoPlanError("asks for gradients in a way that the tracer does not know")
        given = {name for line in block.lines for name in line.gives} | {f"v{x}" for x in self._tape.updated}
        free = dict.fromkeys(
            (*(f"v{x}" for x in variables), *(x for line in (*block.lines, target) for x in line.reads))
        )
        parameters, kept = [x for x in free if x not in given], list[str]()
        if (
            is_nested or self._general
        ):  # for the outer gradient, or for their shapes, the values are worked out beside it
            if any(line.has_effect for line in block.lines):
                raise NoPlanError("updates a parameter inside a gradient that must be written twice")
            parent.lines += block.lines
        if not is_nested:
            later = (x for line in block.lines for x in line.gives if self._last_reads.get(x, 0) > number)
            kept = list(dict.fromkeys((*later, *(x for x in target.reads[:1] if x in given))))
        name, listed = f"f{len(self._functions)}", ", ".join(parameters)
        self._functions.append(
            _function(name, parameters, [x for x in block.lines if not x.is_shape], ", ".join((target.text, *kept)))
        )
        wanted = list(dict.fromkeys(parameters.index(f"v{x}") for x in variables))
        lines = [f"r = grad({name}, {tuple(wanted)}, None, {bool(kept)})({listed})"]
        lines += [f"{x} = r[1][{n}]" for n, x in enumerate(kept)]
        new = (x for x, path in zip(variables, paths) if path is not None)
        for slot, variable in zip(results, new):
            kind, pick = self._tape.kinds[variable], f"[{wanted.index(parameters.index(f'v{variable}'))}]"
            slope = f"r{'[0]' * bool(kept)}{pick * (len(wanted) > 1)}"
            is_frozen = kind.is_parameter and not kind.is_trainable
            lines.append(f"v{slot} = zeros_like(v{variable})" if is_frozen else f"v{slot} = {slope}")
            if kind[:2] != self._tape.kinds[slot][:2]:
                raise NoPlanError("gets a gradient of another shape or type than its variable")
        parent.lines.append(_Line("\n".join(lines), parameters, [*kept, *(f"v{x}" for x in results)]))

    def _target_and_variables(self, outputs: Any, keys: Any) -> tuple[_Line, list[int]]:
        """What is differentiated, and by which slots."""
        operation, objects = self._tape.objects[keys[0][1]], self._tape.objects
        arguments, has_aux = list(keys[5:]), objects[keys[4][1]]
        targets = list(slots_in(outputs[1][0] if has_aux else outputs))
        weights = list(slots_in(arguments.pop())) if operation.sens_param else []
        if not targets or (operation.sens_param and len(weights) != len(targets)):
            raise NoPlanError("has a gradient whose `sens` does not fit")
        terms = [f"(v{x} * stop_gradient(v{y})).sum()" for x, y in zip(targets, weights)]
        text = " + ".join(terms or [f"v{x}" + ".sum()" * (len(targets) > 1) for x in targets])
        if getattr(operation, "get_by_position", False):
            positions = [objects[key[1]] for key in (keys[3][1] if _is_tuple(keys[3]) else [keys[3]])]
        else:
            positions = list(range(len(arguments) if operation.get_all else not operation.get_by_list))
        variables = [x for position in positions for x in slots_in(arguments[position])]
        variables += slots_in(keys[2]) if operation.get_by_list else ()
        return _Line(text, [f"v{x}" for x in (*targets, *weights)], []), variables

    def finish(self) -> Source:
        if len(self._blocks) > 1:
            raise NoPlanError("runs a cell that has `set_grad`, and takes no gradient of it")
        lines = self._blocks[0].lines
        read = {name for line in lines for name in line.reads}
        inputs = [
            slot
            for slot in self._tape.inputs
            if (self._general or f"v{slot}" in read) and slot not in self._tape.updated
        ]
        result = (
            "("
            + "".join(
                f"{name}, "
                for name in (
                    *(f"v{slot}" for slot in self._outputs),
                    *self._sizes,
                    *(f"h{slot}" for slot in self._shaped),
                )
            )
            + ")"
        )
        main = _function(FUNCTION, [*(f"v{slot}" for slot in inputs), *self._numbers], lines, result)
        return Source(
            "\n".join((*self._functions, main)), self._names, self._legend, inputs, self._outputs, self._shaped
        )


def _is_tuple(key: Any) -> bool:
    return type(key) is tuple and key[0] is tuple


def _paths(outline: Any, with_known: bool = False, path: str = "") -> Iterator[str | None]:
    """How to reach each new tensor of a result. If asked, None for each that is not new."""
    if type(outline) is Kind:
        yield path
    elif type(outline) is int:
        yield from [None] * with_known
    elif outline[0] in (tuple, list):
        for position, item in enumerate(outline[1]):
            yield from _paths(item, with_known, f"{path}[{position}]")


def _function(name: str, parameters: list[str], lines: list[_Line], result: str) -> str:
    body = "\n".join((*(line.text for line in lines), f"return {result}")).replace("\n", "\n    ")
    return f"def {name}({', '.join(parameters)}):\n    {body}\n"
