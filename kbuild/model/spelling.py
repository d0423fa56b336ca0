"""Decides which ops are kbuild's, by asking their rules, and spells each as a description does."""

import json
from collections.abc import Callable, Container, Mapping
from typing import Any

from kbuild.description import DescriptionError, parse
from kbuild.description.dtypes import INT64
from kbuild.description.sizes import Size
from kbuild.model.describing import Spelling, describe, inlined
from kbuild.model.errors import ModelError
from kbuild.model.mindir import TensorType, Unread
from kbuild.model.operands import FIRST_RESULT_ONLY, ONLY_ON_FLOATS, RULE_NAMES, SIGNATURES, WRITTEN_OPERANDS
from kbuild.model.values import Literal, Op, Pack, Result, Storage, Tensor, Token, Value, leaves


class Speller:
    def __init__(self, is_unwanted: Callable[[Op], bool]) -> None:
        self._is_unwanted = is_unwanted
        self._refusals: dict[str, str] = {}  # by all that a rule sees of an op, since deep models repeat theirs
        self.generators: dict[Tensor, list[int]] = {}  # the seeds of each

    def decide(self, op: Op, used: Container[Value]) -> None:
        """Sets its `spelling` or its `refusal`. `used` has all that the function reads or returns."""
        self._decide(op, used)
        if op.refusal and not op.can_run_alone:
            raise ModelError(f"has the op {op.name[:80]}, which {op.refusal}")

    def _decide(self, op: Op, used: Container[Value]) -> None:
        if self._is_unwanted(op) and op.can_run_alone:
            op.refusal = "was left unfused, as asked"
        elif op.name not in SIGNATURES:
            op.refusal = "has no rule"
        elif op.name in ONLY_ON_FLOATS and any(isinstance(x, Tensor) and x.type.dtype.kind != "f" for x in op.operands):
            op.refusal = "is on integers"
        elif op.name in WRITTEN_OPERANDS and any(x in used for x in leaves(op.result)):
            op.refusal = "has a result that is read"
        elif not (spelling := spelled(op, SIGNATURES)):
            op.refusal = "has operands that its rule does not know"
        else:
            op.spelling = drawing(spelling) if op.name == "Dropout" else spelling
            op.refusal = self._refusal(op)
            if op.refusal:
                op.spelling = None
            elif op.name == "Dropout":
                self.generators[op.spelling.writes[0]] = [spelling.attributes[name] for name in ("Seed0", "Seed1")]

    def _refusal(self, op: Op) -> str:
        spelling: Spelling = op.spelling
        operands = [(x.type[:2], inlined(x)) if isinstance(x, Tensor) else x for x in spelling.operands]
        key = repr((spelling.name, spelling.attributes, operands, [x.type[:2] for x in spelling.results]))
        if key not in self._refusals:
            try:
                cause = parse(json.dumps(describe([op], spelling.results).document).encode()).unsupported
            except DescriptionError as error:
                cause = error.cause
            self._refusals[key] = cause.partition(f"{spelling.name}' ")[2] or cause
        return self._refusals[key]


def spelled(op: Op, signatures: Mapping[str, list[str]]) -> Spelling | None:
    signature, given = signatures[op.name], [x for x in op.operands if not isinstance(x, Token)]
    results = [x for x in leaves(op.result) if isinstance(x, Result)]
    results = results[:1] if op.name in FIRST_RESULT_ONLY else results
    is_complex = any(isinstance(x, Tensor) and x.type.dtype.kind == "c" for x in (*op.uses(), *results))
    if len(given) != len(signature) or is_complex:
        return None
    attributes, operands = dict(op.attributes), list[Any]()
    for role, operand in zip(signature, given):
        if role == "*" and isinstance(operand, Pack):
            operands += [x if isinstance(x, Tensor) else None for x in operand.items]
        elif role in "1?" and isinstance(operand, Literal) and operand.value is None:
            operands += [_as_constant(Literal(1.0, None))] * (role == "1")
        elif role in ".1?":
            operands.append(operand if isinstance(operand, Tensor) else _as_constant(operand))
        elif role in "#=" and (number := _as_constant(operand)) and type(number["value"]) is not list:
            like = results[0] if role == "#" else given[0]
            if isinstance(like, Tensor) and (role == "#" or like.type.dtype.kind == "f"):
                number["data_type"] = like.type.dtype.name
            operands.append(number)
        elif role[0].isalpha() and isinstance(operand, Literal):
            attributes[role] = operand.value
        elif role != "_":
            return None
    if None in operands or any(type(attributes[role]) is not int for role in signature if role.startswith("Seed")):
        return None
    plain = {name: _as_json(value) for name, value in attributes.items() if value is not None}
    return Spelling(
        RULE_NAMES.get(op.name, op.name), plain, operands, [] if op.name in WRITTEN_OPERANDS else results, op.writes
    )


def _as_json(value: Any) -> Any:
    if type(value) in (tuple, list):
        return list(map(_as_json, value))
    return value if isinstance(value, int | float | str) else repr(Unread())


def _as_constant(operand: Value) -> dict[str, Any] | None:
    """A number, or a sequence of integers."""
    value = operand.value if isinstance(operand, Literal) else None
    if type(value) in (bool, int, float, Size):
        dtype = "bool" if type(value) is bool else "float32" if type(value) is float else "int64"
        return {"shape": [1], "data_type": dtype, "value": value}
    if isinstance(value, tuple | list) and all(type(item) in (int, Size) for item in value):
        return {"shape": [len(value)], "data_type": "int64", "value": list(value)}
    return None


def drawing(dropout: Spelling) -> Spelling:
    """Each Dropout has a generator of its own, whose state the plan keeps."""
    state = Storage(TensorType((1,), INT64))
    attributes = {name: value for name, value in dropout.attributes.items() if name not in ("Seed0", "Seed1")}
    return Spelling("DropoutWithState", attributes, [*dropout.operands, state], dropout.results, [state])
