"""The early stages of a compile as text, for `--dump` and `--profile`."""

import reprlib
from collections.abc import Iterator, Sequence

from kbuild.compiler.ir import terms
from kbuild.compiler.ir.layout import Access
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer, Contraction
from kbuild.compiler.ir.stages import Part, Routine, Stage, Tiled, body_of, nests_of, points_of
from kbuild.compiler.ir.sweeps import Sweep
from kbuild.description import Graph, Tensor
from kbuild.description.sizes import hint


def describe_graph(graph: Graph) -> str:
    def shown(tensor: Tensor) -> str:
        return f"t{tensor.id}" if tensor.value is None else reprlib.repr(list(tensor.value))

    lines = [f"{shown(x)}: {x.dtype}{list(x.shape)} = input {position}" for position, x in enumerate(graph.inputs)]
    for op in graph.ops:
        operands = ", ".join([*map(shown, op.inputs), *(f"{name}={value}" for name, value in op.attrs.items())])
        declared = f"{shown(op.output)}: {op.output.dtype}{list(op.output.shape)}"
        lines.append(f"{declared} = {op.name}({operands})  # op_desc[{op.origin}]")
    lines += [f"output {n} = {shown(output.source)}" for n, output in enumerate(graph.outputs) if output.source]
    lines += [f"input {position} = {shown(tensor)}" for position, tensor in graph.writes.items()]
    lines += [f"status = {shown(graph.status)}"] if graph.status else []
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

    def lines_of(part: Part) -> Iterator[str]:
        if isinstance(part, Routine):
            yield f"{named(part.result)} = {_routine_label(part)} of {', '.join(map(named, part.operands))}"
        for nest in nests_of(part):
            yield f"for {', '.join(f'i{dim} < {extent}' for dim, extent in enumerate(nest.extents))}"
            names = {term: f"v{position}" for position, term in enumerate(nest.terms)}
            for term, name in names.items():
                source = element(term.buffer, term.access) if isinstance(term, terms.Read) else str(term.key)
                yield " ".join([f"  {name}: {term.dtype} =", source, *map(names.__getitem__, term.operands)])
            for store in nest.stores:
                yield f"  {element(store.buffer, store.access)} {store.reduction}= {names[store.term]}"

    lines = []
    for level, stages in enumerate(levels):
        for stage in stages:
            body = [f"  {line}" for part in body_of(stage) for line in lines_of(part)]
            heading = f"level {level}"
            if isinstance(stage, Tiled):
                heading += f", in {stage.tiles} tiles; local: {', '.join(sorted(map(named, stage.local))) or 'none'}"
            lines += [heading, *body]
    return "\n".join(lines) + "\n"


def _routine_label(routine: Routine) -> str:
    if isinstance(routine.operation, Sweep):
        return "{} over {}x{}x{}".format(routine.operation.kind, *routine.operation.grid)
    if not isinstance(shape := routine.operation, Contraction):
        return f"{type(shape).__name__.lower()} into {routine.result.size}"
    batches = f"{shape.a_batches.size} of " * (shape.a_batches.size != 1)
    return f"product {batches}{shape.a_rows.size}x{shape.a_depth.size}x{shape.columns}"


def label_of(stages: Sequence[Stage]) -> str:
    """A few words on the largest of the stages that run together."""
    parts = [part for stage in stages for part in body_of(stage)]
    if not parts:
        return "nothing"
    part, more = max(parts, key=lambda x: hint(points_of(x))), f", and {len(parts) - 1} more" if len(parts) > 1 else ""
    if isinstance(stages[0], Tiled):
        more += f" in {stages[0].tiles} tiles"
    names = [store.reduction for nest in nests_of(part) for store in nest.reductions]
    names += [term.op for nest in nests_of(part) for term in nest.terms if isinstance(term, terms.Apply)]
    names = list(dict.fromkeys(names))
    ops = " ".join(names[:4]) + "..." * (len(names) > 4)
    if isinstance(part, Nest):
        return f"{ops or 'copy'} over {'x'.join(map(str, part.extents))}{more}"
    return f"{_routine_label(part)}{ops and f', then {ops}'}{more}"
