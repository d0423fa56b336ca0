"""The early stages of a compile as text, for `--dump` and `--profile`."""

import math

from kbuild.compiler.ir import nodes
from kbuild.compiler.ir.layout import Access
from kbuild.compiler.ir.nest import Chain, Nest, Routine, Stage, nests_of
from kbuild.compiler.ir.nodes import Buffer, Contraction
from kbuild.description import Graph, Tensor


def describe_graph(graph: Graph) -> str:
    def shown(tensor: Tensor) -> str:
        return f"t{tensor.id}" if tensor.value is None else str(list(tensor.value))

    lines = [f"{shown(x)}: {x.dtype}{list(x.shape)} = input {position}" for position, x in enumerate(graph.inputs)]
    for op in graph.ops:
        operands = ", ".join([*map(shown, op.inputs), *(f"{name}={value}" for name, value in op.attrs.items())])
        declared = f"{shown(op.output)}: {op.output.dtype}{list(op.output.shape)}"
        lines.append(f"{declared} = {op.name}({operands})  # op_desc[{op.origin}]")
    lines += [f"output {n} = {shown(output.source)}" for n, output in enumerate(graph.outputs) if output.source]
    lines += [f"input {position} = {shown(tensor)}" for position, tensor in graph.writes.items()]
    return "\n".join(lines) + "\n"


def describe_stages(levels: list[list[Stage]]) -> str:
    numbers: dict[object, int] = {}

    def named(buffer: Buffer) -> str:
        if buffer.argument is not None:
            return f"argument{buffer.argument}"
        return f"{'scratch' if buffer.is_scratch else 'table'}{numbers.setdefault(buffer, len(numbers))}"

    def element(buffer: Buffer, access: Access) -> str:
        parts = [f"{stride}*i{dim}" for dim, stride in enumerate(access.strides) if stride]
        return f"{named(buffer)}[{' + '.join([*parts, str(access.offset)] if access.offset or not parts else parts)}]"

    lines = []
    for level, stages in enumerate(levels):
        for stage in stages:
            if isinstance(stage, Routine):
                operands = ", ".join(map(named, stage.operands))
                lines.append(f"level {level}: {named(stage.result)} = {stage.detail} of {operands}")
            elif isinstance(stage, Chain):
                lines.append(f"level {level}: a chain of {len(stage.nests)} nests over {stage.rows} rows")
            for nest in nests_of(stage):
                lines.append(f"level {level}: for {', '.join(f'i{d} < {n}' for d, n in enumerate(nest.extents))}")
                names = {term: f"v{position}" for position, term in enumerate(nest.terms)}
                for term, name in names.items():
                    what = term.detail if term.kind in (nodes.APPLY, nodes.CONSTANT) else term.kind
                    source = element(term.buffer, term.access) if term.buffer else str(what)
                    lines.append(
                        " ".join([f"    {name}: {term.dtype} =", source, *map(names.__getitem__, term.operands)])
                    )
                for store in nest.stores:
                    lines.append(f"    {element(store.buffer, store.access)} {store.reduction}= {names[store.term]}")
    return "\n".join(lines) + "\n"


def label_of(stages: list[Stage]) -> str:
    """A few words on the largest of the stages that run together."""
    if not stages:
        return "nothing"
    stage = max(stages, key=lambda x: math.inf if isinstance(x, Routine) else sum(nest.size for nest in nests_of(x)))
    nests, more = nests_of(stage), f", and {len(stages) - 1} more" if len(stages) > 1 else ""
    names = [term.detail for nest in nests for term in nest.terms if term.kind == nodes.APPLY]
    names = list(dict.fromkeys([*(store.reduction for nest in nests for store in nest.reductions), *names]))
    ops = " ".join(names[:4]) + "..." * (len(names) > 4)
    if not isinstance(stage, Routine):
        extents = stage.extents if isinstance(stage, Nest) else max(nests, key=lambda nest: nest.size).extents
        return f"{ops or 'copy'} over {'x'.join(map(str, extents))}{more}"
    if not isinstance(shape := stage.detail, Contraction):
        return f"{type(shape).__name__.lower()} into {stage.result.size}{more}"
    batches = f"{shape.a_batches.size} of " * (shape.a_batches.size > 1)
    return f"product {batches}{shape.a_rows.size}x{shape.a_depth.size}x{shape.columns}{ops and f', then {ops}'}{more}"
