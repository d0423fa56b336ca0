"""Writes the description of a kernel that runs some of a function's ops."""

import collections
import struct
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.description import canonical, named_sizes
from kbuild.description.sizes import is_known
from kbuild.model.values import Constant, Op, Result, Tensor

_MOST_INLINED, _MOST_NAMED_OPS = 16, 4
_FORMATS = {"b": "?", "i": ".bh.i...q", "u": ".BH.I...Q", "f": "..e.f...d"}  # for `struct`, by kind and size


class Spelling(NamedTuple):
    """An op as a description has it."""

    name: str
    attributes: dict[str, Any]
    operands: list[Tensor | dict[str, Any]]  # the second is a constant, as JSON
    results: list[Result]
    writes: list[Tensor]  # their new values follow the results

    def reads(self) -> list[Tensor]:
        return [x for x in self.operands if isinstance(x, Tensor)]


class Kernel(NamedTuple):
    document: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]  # one that is no `Result` is a place holder, for a kernel that only writes into inputs


def inlined(x: Tensor) -> list[Any] | None:
    """The elements of a small constant, or the one element of a constant that has no other."""
    if not isinstance(x, Constant) or not x.raw or x.type.dtype.kind == "c":
        return None
    size, formats = x.type.dtype.size, _FORMATS[x.type.dtype.kind]
    raw = x.raw if len(x.raw) <= _MOST_INLINED * size else x.raw[:size]
    if not x.raw.endswith(raw) or raw * (len(x.raw) // len(raw)) != x.raw:
        return None
    return list(struct.unpack(f"<{len(raw) // size}{formats[size % len(formats)]}", raw))


def describe(
    ops: Sequence[Op], wanted: Container[Tensor], first: Sequence[Tensor] = (), hints: Mapping[str, int] | None = None
) -> Kernel:
    """The results that are in `wanted` become its outputs. Its inputs start with `first`. `hints` are for its sizes."""
    writer = _Writer()
    for x in first:
        writer.read(x)
    for op in ops:
        writer.add(op)
    outputs: list[Tensor] = [x for op in ops for x in op.spelling.results if x in wanted]
    declared = [writer.current[x] for x in outputs]
    if not outputs:
        last = ops[-1].spelling
        outputs = [Tensor(last.writes[0].type._replace(shape=())) if last.writes else last.results[0]]
        declared = [writer.current[last.writes[0]] | {"shape": [1]} if last.writes else writer.current[outputs[0]]]
    document = {"op": "", "process": "cpu", "version": 2, "input_desc": [[x] for x in writer.inputs.values()]}
    document |= {"op_desc": writer.ops, "output_desc": declared}
    document |= {named_sizes.KEY: dict(hints)} if hints else {}
    commonest = collections.Counter(op.name for op in ops).most_common(_MOST_NAMED_OPS)
    number = int(canonical.digest(document)[:32], 16) % 10**30
    document["op"] = f"Fused_{'_'.join(name for name, _ in commonest)}_{number:030}"
    return Kernel(document, list(writer.inputs), outputs)


def _as_json(value: Any) -> Any:
    return list(map(_as_json, value)) if type(value) is list else value if is_known(value) else str(value)


class _Writer:
    def __init__(self) -> None:
        self.inputs: dict[Tensor, dict[str, Any]] = {}
        self.current: dict[Tensor, dict[str, Any]] = {}  # for a storage, its latest value
        self.ops: list[dict[str, Any]] = []
        self._names = 0

    def add(self, op: Op) -> None:
        spelling: Spelling = op.spelling
        operands = [self.read(x) if isinstance(x, Tensor) else self._named(x) for x in spelling.operands]
        results = {x: self._declare(x) for x in (*spelling.results, *spelling.writes)}
        self.current |= results
        self._append(spelling.name, operands, list(results.values()), spelling.attributes)
        self.ops[-1] |= {"ptr_address": op.place, "id": op.identity}

    def _append(self, name: str, operands: list[Any], results: list[Any], attributes: dict[str, Any]) -> None:
        listed = [{"name": key, "value": value} for key, value in sorted(attributes.items())]
        self.ops.append({"name": name, "attr": listed, "input_desc": [[x] for x in operands], "output_desc": results})

    def _named(self, tensor: dict[str, Any]) -> dict[str, Any]:
        self._names += 1
        return {"tensor_name": f"t{self._names}", **{key: _as_json(value) for key, value in tensor.items()}}

    def _declare(self, x: Tensor) -> dict[str, Any]:
        return self._named({"shape": list(x.type.shape) or [1], "data_type": x.type.dtype.name})

    def read(self, x: Tensor) -> dict[str, Any]:
        if x not in self.current:
            declared = self.current[x] = self._declare(x)
            if not (elements := inlined(x)):
                self.inputs[x] = declared
            elif len(elements) * x.type.dtype.size == x.type.nbytes:
                declared["value"] = elements
            else:
                element = self._named({"shape": [1], "data_type": x.type.dtype.name, "value": elements})
                self._append("BroadcastTo", [element], [declared], {})
        return self.current[x]
