"""A description's graph, as lines of text and for Graphviz."""

import reprlib
from collections.abc import Iterator

from kbuild.cli.tables import printable
from kbuild.description import Description
from kbuild.description.json_reader import WrittenOp, WrittenTensor, read_inputs, read_op, read_outputs
from kbuild.description.named_sizes import names_in


def as_lines(description: Description) -> Iterator[str]:
    for tensor in read_inputs(description.document, names_in(description.document)):
        yield f"input {printable(tensor.name)}: {_type(tensor)}"
    for op in _ops(description):
        results = ", ".join(f"{printable(tensor.name)}: {_type(tensor)}" for tensor in op.outputs)
        yield f"{results} = {printable(op.name)}({', '.join(map(_operand, op.inputs))})"
    yield "return " + ", ".join(
        printable(tensor.name) for tensor in read_outputs(description.document, names_in(description.document))
    )


def as_dot(description: Description) -> str:
    lines: list[str] = []
    makers: dict[str, str] = {}
    for number, tensor in enumerate(read_inputs(description.document, names_in(description.document))):
        makers.setdefault(tensor.name, f"in{number}")
        lines.append(f"in{number} [label={_quoted(tensor.name)}]")
    ops = _ops(description)
    for op in ops:
        makers |= {tensor.name: f"op{op.position}" for tensor in op.outputs}
        constants = [_operand(tensor) for tensor in op.inputs if tensor.value is not None]
        lines.append(f"op{op.position} [shape=box, label={_quoted(' '.join([op.name, *constants]))}]")
    uses = [(tensor, f"op{op.position}") for op in ops for tensor in op.inputs]
    for number, tensor in enumerate(read_outputs(description.document, names_in(description.document))):
        lines.append(f"out{number} [peripheries=2, label={_quoted(tensor.name)}]")
        uses.append((tensor, f"out{number}"))
    lines += [f"{makers[t.name]} -> {user} [label={_quoted(_type(t))}]" for t, user in uses if t.name in makers]
    return f"digraph {_quoted(description.name)} {{\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _ops(description: Description) -> list[WrittenOp]:
    names = names_in(description.document)
    return [read_op(op, position, names) for position, op in enumerate(description.document["op_desc"])]


def _type(tensor: WrittenTensor) -> str:
    return f"{printable(tensor.type_name)}{list(tensor.shape)}"


def _operand(tensor: WrittenTensor) -> str:
    return printable(tensor.name) if tensor.value is None else reprlib.repr(tensor.value)


def _quoted(text: str) -> str:
    return '"' + printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + '"'
