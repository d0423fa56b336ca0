"""Turns a graph into a plan of calls, and the descriptions of the kernels that it calls.

A plan is JSON. Its first function is the graph, and the others are its branches and loops. A function keeps tensors in
numbered slots, and has steps of three kinds: a kernel, a remainder of ops that MindSpore runs, and a call.
What a call or a function is given, and what it returns, is a tree:

| tree | stands for |
|---|---|
| a number | that slot |
| a list; `{"list": [...]}` | a tuple; a list |
| `{"value": x}`; null | a number, a string or None; a token |
| `{"copy": slot}` | a copy, since the program must not be handed memory that is used for more |
| `{"function": f, "arguments": [...]}` | a closure over the function of that number, or over `{"closure": tree}` |
| `{"if": tree, "then": tree, "else": tree}` | one of two closures |
"""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.description import named_sizes
from kbuild.description.sizes import extents_in, is_known
from kbuild.model.dataflow import functions_of
from kbuild.model.describing import describe
from kbuild.model.errors import ModelError
from kbuild.model.exported import accepted, ranges_of, read_exported
from kbuild.model.grouping import groups_of, reads_of
from kbuild.model.mindir import Unread, tensor_type
from kbuild.model.remainders import remainder_of
from kbuild.model.scalars import Undecided
from kbuild.model.scratch import Scratch
from kbuild.model.spelling import Speller, drawing
from kbuild.model.values import (
    Choice,
    Closure,
    Constant,
    Function,
    Literal,
    Op,
    Pack,
    Result,
    Storage,
    Tensor,
    Token,
    Value,
    leaves,
)

VERSION = 1


class Planned(NamedTuple):
    plan: dict[str, Any]
    descriptions: dict[str, bytes]  # by the kernel's name
    fused_ops: int
    refusals: Counter[tuple[str, str]]  # how many ops of each name are MindSpore's, and why


def plan_of(model: Any, is_unwanted: Callable[[Op], bool] = lambda op: False) -> Planned:
    """`model` is from `read_model`. Raises `ModelError`."""
    functions, speller = functions_of(model), Speller(is_unwanted)
    for function in functions:
        used = {*leaves(function.result), *(x for op in function.ops for x in op.uses())}
        for op in (op for op in function.ops if op.name):
            speller.decide(op, used)
    return _written(model, functions, speller.generators, {})


def plan_for_any_sizes(
    model: Any, shapes: Sequence[Sequence[Any]], hints: Mapping[str, int], is_unwanted: Callable[[Op], bool]
) -> Planned:
    """One kernel for a graph of unknown sizes. `shapes` has its inputs', with names such as `n0_1` from `hints`.

    In the plan, `{"size": text}` stands for each number that depends on them. Raises `ModelError`.
    """
    names = named_sizes.names_in({named_sizes.KEY: dict(hints)})
    given = [tuple(named_sizes.with_values(list(shape), names)) for shape in shapes]
    parameters = [Storage(tensor_type(x)) for x in model.graph.parameter]
    graph = read_exported(model, {}, parameters, given)
    if [x.type.shape for x in graph.inputs.values()] != given or any(
        len(extents_in(b - a)) > 1 for a, b in graph.limits
    ):
        raise ModelError("takes only some pairs of sizes")
    ops, generators = accepted(graph), {}
    for op in ops:
        if op.refusal or is_unwanted(op):
            raise ModelError(f"has the op {op.name[:80]}, which {op.refusal or 'was left unfused, as asked'}")
        if op.name == "Dropout":
            seeds = [op.spelling.attributes[name] for name in ("Seed0", "Seed1")]
            op.spelling = drawing(op.spelling)
            generators[op.spelling.writes[0]] = seeds
    function = Function(list(graph.inputs.values()), parameters, ops, graph.result)
    planned = _written(model, [function], generators, graph.hints)
    return planned._replace(plan=planned.plan | {"sizes": ranges_of(graph)})


def _written(
    model: Any, functions: list[Function], generators: dict[Tensor, list[int]], hints: Mapping[str, int]
) -> Planned:
    main, shared = functions[0], _Shared(model, generators, len(functions) == 1 and not hints, hints)
    inputs = list(leaves(Pack([*main.inputs, *main.parameters])))
    given = [x for x in inputs if isinstance(x, Storage)]
    if len(given) < len(inputs):
        raise ModelError("has an input that is not a tensor")
    if any(function.parameters for function in functions[1:]):
        raise ModelError("has a branch or a loop with parameters of its own")
    written = {x for op in main.ops for x in op.writes}
    plan = {
        "version": VERSION,
        "functions": [_FunctionWriter(function, shared, function is main).write() for function in functions],
        "parameters": [x.type.parameter for x in main.parameters],
        "given": list(map(_type, given)),
        "written": [slot for slot, x in enumerate(given) if x in written],
        "kept": shared.kept,
        "constants": [[x.type.shape, hashlib.sha256(x.raw).hexdigest()] for x in _constants(functions)],
        "kernels": list(shared.descriptions),
        "remainders": shared.remainders,
        "scratch": shared.scratch.size,
    }
    ops = [op for function in functions for op in function.ops if op.name]
    refusals = Counter((op.name, op.refusal) for op in ops if op.refusal)
    return Planned(plan, shared.descriptions, len(ops) - refusals.total(), refusals)


def _constants(functions: list[Function]) -> list[Constant]:
    values = (x for f in functions for x in (*leaves(f.result), *(x for op in f.ops for x in op.uses())))
    return [x for x in dict.fromkeys(values) if isinstance(x, Constant)]


def _type(x: Tensor) -> list[Any]:
    return [list(map(_number, x.type.shape)), x.type.dtype.name]


def _number(value: Any) -> Any:
    return value if is_known(value) else {"size": str(value)}


class _Shared:
    """What all of a plan's functions refer to."""

    def __init__(
        self, model: Any, generators: dict[Tensor, list[int]], is_flat: bool, hints: Mapping[str, int]
    ) -> None:
        self.model, self._generators, self.is_flat, self.hints = model, generators, is_flat, hints
        self.descriptions: dict[str, bytes] = {}
        self.remainders: list[dict[str, Any]] = []
        self.kept: list[dict[str, Any]] = []  # the tensors that live as long as the plan
        self._numbers: dict[Value, int] = {}
        self.scratch = Scratch()

    def number_if_kept(self, value: Value) -> int | None:
        if value not in self._numbers:
            if isinstance(value, Constant):
                self.kept.append({"type": _type(value), "constant": value.path})
            elif isinstance(value, Storage) and value in self._generators:
                self.kept.append({"type": _type(value), "seeds": self._generators[value]})
            else:
                return None
            self._numbers[value] = len(self.kept) - 1
        return self._numbers[value]


class _FunctionWriter:
    def __init__(self, function: Function, shared: _Shared, is_main: bool) -> None:
        self._function, self._shared, self._is_main = function, shared, is_main
        self._slots: dict[Value, int] = {}
        self._kept: list[tuple[int, int]] = []  # a slot, and the number of the kept tensor that is in it
        self._returned = set(leaves(function.result))

    def write(self) -> dict[str, Any]:
        function = self._function
        inputs = self._tree(Pack([*function.inputs, *function.parameters]))
        groups = [function.ops] if self._shared.hints and function.ops else list(groups_of(function.ops))
        last_read = {x: number for number, group in enumerate(groups) for op in group for x in reads_of(op)}
        steps = []
        for number, group in enumerate(groups):
            made = [x for op in group for x in leaves(op.result)]
            kept_on = (x for x in made if x in self._returned or last_read.get(x, number) > number)
            wanted = {x for x in kept_on if isinstance(x, Tensor)}
            write_step = self._kernel if group[0].spelling else self._remainder if group[0].name else self._call
            step = write_step(group, wanted)
            touched = dict.fromkeys((*(x for op in group for x in reads_of(op)), *made))
            ended = [x for x in touched if last_read.get(x, number) <= number and x not in self._returned]
            for value in ended:
                self._shared.scratch.free(value)
            steps.append(
                step | {"frees": [self._slots[x] for x in ended if x in self._slots and isinstance(x, Result)]}
            )
        result = self._tree(function.result, is_for_program=self._is_main)
        return {"inputs": inputs, "kept": self._kept, "steps": steps, "result": result, "slots": len(self._slots)}

    def _slot(self, value: Value) -> int:
        if value not in self._slots:
            self._slots[value] = len(self._slots)
            if (number := self._shared.number_if_kept(value)) is not None:
                self._kept.append((self._slots[value], number))
        return self._slots[value]

    def _kernel(self, ops: list[Op], wanted: Container[Tensor]) -> dict[str, Any]:
        sized = [x for x in self._function.inputs if isinstance(x, Tensor) and self._shared.hints]
        document, inputs, outputs = describe(ops, wanted, sized, self._shared.hints)
        self._shared.descriptions[document["op"]] = json.dumps(document, separators=(",", ":")).encode()
        placed = [[self._slot(x), *_type(x), self._offset(x)] for x in outputs]
        return {"kernel": document["op"], "inputs": list(map(self._slot, inputs)), "outputs": placed}

    def _offset(self, x: Tensor) -> int | None:
        """None for a tensor that needs memory of its own."""
        if not self._shared.is_flat or x in self._returned:
            return None
        return self._shared.scratch.place(x, x.type.nbytes)

    def _remainder(self, ops: list[Op], wanted: Container[Tensor]) -> dict[str, Any]:
        mindir, inputs, outputs = remainder_of(self._shared.model, ops, wanted)
        self._shared.remainders.append(
            {"mindir": base64.b64encode(mindir).decode(), "inputs": list(map(_type, inputs))}
        )
        slots = {"inputs": list(map(self._slot, inputs)), "outputs": [[self._slot(x), *_type(x)] for x in outputs]}
        return {"remainder": len(self._shared.remainders) - 1, **slots}

    def _call(self, ops: list[Op], wanted: Container[Tensor]) -> dict[str, Any]:
        (call,) = ops
        return {"call": self._tree(Closure(call.operands[0], call.operands[1:])), "outputs": self._tree(call.result)}

    def _tree(self, value: Value, is_for_program: bool = False) -> Any:
        match value:
            case Pack(items, is_list):
                trees = [self._tree(item, is_for_program) for item in items]
                return {"list": trees} if is_list else trees
            case Literal(constant, _):
                return _literal_tree(constant, is_for_program)
            case Closure() | Choice() | Token() if is_for_program:
                raise ModelError("returns a function")
            case Token():
                return None
            case Closure(function, arguments):
                callee = function if isinstance(function, int) else {"closure": self._tree(function)}
                return {"function": callee, "arguments": list(map(self._tree, arguments))}
            case Choice(condition, if_true, if_false):
                return dict(zip(("if", "then", "else"), map(self._tree, (condition, if_true, if_false))))
            case Tensor() if is_for_program:
                is_own = isinstance(value, Result) and value.op.name
                return self._slot(value) if is_own else {"copy": self._slot(value)}
        return self._slot(value)


def _literal_tree(constant: Any, is_for_program: bool) -> Any:
    if isinstance(constant, Unread | Undecided):
        raise ModelError("passes on a constant that is not a number")
    if isinstance(constant, tuple | list):
        trees = [_literal_tree(item, is_for_program) for item in constant]
        return {"list": trees} if isinstance(constant, list) else trees
    if is_for_program and isinstance(constant, float) and float(f"{constant:.6g}") != constant:
        raise ModelError("returns a Python float")  # 0.1 or 0.10000000149, by MindSpore's release
    return {"value": _number(constant)}
