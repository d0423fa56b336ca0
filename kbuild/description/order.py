"""Checks the names in a description: each is defined once, and no op depends on itself."""

from kbuild.description.errors import DescriptionError
from kbuild.description.json_reader import WrittenOp, WrittenTensor

_INPUT = -1


def in_dependency_order(
    inputs: list[WrittenTensor], ops: list[WrittenOp], outputs: list[WrittenTensor]
) -> list[WrittenOp]:
    producers = dict.fromkeys((tensor.name for tensor in inputs), _INPUT)
    for op in ops:
        for position, tensor in enumerate(op.outputs):
            if tensor.name in producers:
                first = "an input" if producers[tensor.name] == _INPUT else f"op_desc[{producers[tensor.name]}]"
                place = f"op_desc[{op.position}].output_desc[{position}]"
                raise DescriptionError(place, f"{tensor.name!r} is already defined, by {first}")
            producers[tensor.name] = op.position

    ordered = True
    for op in ops:
        for tensor in op.inputs:
            if tensor.name in producers:
                ordered &= producers[tensor.name] < op.position
            elif tensor.value is None and not (op.name == "Reshape" and tensor.group):
                raise _undefined(tensor, f"op_desc[{op.position}].input_desc[{tensor.group}]")
    for position, tensor in enumerate(outputs):
        if tensor.name not in producers and tensor.value is None:
            raise _undefined(tensor, f"output_desc[{position}]")
    return ops if ordered else _sorted(ops, producers)


def _undefined(tensor: WrittenTensor, place: str) -> DescriptionError:
    return DescriptionError(place, f"{tensor.name!r} is undefined: it is not an input, a constant or any op's output")


def _sorted(ops: list[WrittenOp], producers: dict[str, int]) -> list[WrittenOp]:
    import graphlib

    needs = {op.position: [producers.get(tensor.name, _INPUT) for tensor in op.inputs] for op in ops}
    try:
        return [ops[position] for position in graphlib.TopologicalSorter(needs).static_order() if position != _INPUT]
    except graphlib.CycleError as error:
        cycle = error.args[1]
        path = " -> ".join(repr(ops[position].outputs[0].name) for position in cycle[:8])
        raise DescriptionError(f"op_desc[{cycle[0]}]", f"the ops form a cycle: {path}") from None
