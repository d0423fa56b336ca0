"""The combinations of types and formats that a fused op offers the graph engine."""

from collections.abc import Callable, Sequence

from kbuild.ascend.inference import Inference
from kbuild.ascend.search import Row, Table, solutions
from kbuild.ascend.step import POINTWISE, PRODUCTS, REDUCING, Step
from kbuild.ascend.tensors import BLOCK, ND, NZ, EngineError, Placed, fills_blocks
from kbuild.description.graph import Shape
from kbuild.description.json_reader import constant_elements
from kbuild.description.rules import RULES

MAX_COMBINATIONS = 64  # of types, and of formats: independent parts of a graph multiply them
_LARGEST_FLOAT16 = 65504


def offers(inference: Inference) -> dict[str, dict[str, str]]:
    """The answer to `op_select_format`. Raises `EngineError`."""
    names = [tensor.name for tensor in (*inference.inputs, *inference.outputs)]
    types = _combinations(inference, _type_rows, {name: inference.tensors[name].dtype for name in names}, names)
    formats = _combinations(inference, _format_rows, dict.fromkeys(names, ND), names)
    if not types or not formats:
        raise EngineError(f"no choice of {'formats' if types else 'types'} suits all of its ops")
    labels = [(f"input{n}", f"x{n}") for n in range(len(inference.inputs))]
    labels += [(f"output{n}", f"y{n}") for n in range(len(inference.outputs))]
    return {
        key: {
            "name": name,
            "dtype": ",".join(row[column] for _ in formats for row in types),
            "format": ",".join(row[column] for row in formats for _ in types),
        }
        for column, (key, name) in enumerate(labels)
    }


def _combinations(
    inference: Inference, rows_of: Callable[[Step], list[Row]], unused: dict[str, str], names: Sequence[str]
) -> list[Row]:
    tables = [
        Table(tuple(tensor.name for tensor in (*step.declared, *step.op.outputs)), list(dict.fromkeys(rows_of(step))))
        for step in inference.steps
    ]
    found = (unused | solution for solution in solutions(tables, MAX_COMBINATIONS))
    return list(dict.fromkeys(tuple(values[name] for name in names) for values in found))


def _type_rows(step: Step) -> list[Row]:
    """The operands' types as they are, then all in float32, then all in float16."""
    name, current = step.op.name, tuple(operand.dtype for operand in step.operands)
    wide = tuple("float32" if dtype == "float16" else dtype for dtype in current)
    narrow = tuple("float16" if dtype == "float32" else dtype for dtype in current)
    if step.multiplies_into_float32:
        choices = [narrow[:2] + wide[2:]]
    elif name == "BatchMatMul" and step.uses_library:
        choices = [narrow]
    elif name == "Cast" or name not in RULES:
        choices = [current]
    elif name in REDUCING or _has_large_constant(step):
        choices = [current, wide]
    else:
        choices = [current, wide, narrow]
    return [(*types, *step.result_types(types)) for types in choices]


def _has_large_constant(step: Step) -> bool:
    floats = (tensor for tensor in step.op.inputs if tensor.type_name == "float32" and tensor.value is not None)
    return any(abs(value) > _LARGEST_FLOAT16 for tensor in floats for value in constant_elements(tensor.value) or ())


def _format_rows(step: Step) -> list[Row]:
    name, shapes = step.op.name, [operand.logical for operand in step.operands]
    width = len(shapes) + len(step.op.outputs)
    plain = (ND,) * width
    if name in PRODUCTS and len(shapes) > 1:
        bias_fits = all(len(bias) == 1 and (bias[0] == 1 or bias[0] % BLOCK == 0) for bias in shapes[2:])
        return [(NZ, NZ, *plain[3:], NZ) if bias_fits and not step.uses_library else plain]
    if name in POINTWISE and shapes and all(t.value is None or set(t.shape) == {1} for t in step.op.inputs):
        if name == "Reciprocal":  # it would divide by the padding's zeros
            return [plain, (NZ,) * width] if fills_blocks(shapes[0]) else [plain]
        if len(set(shapes)) == 1:
            return [(layout,) * width for layout in (ND, NZ, "NC1HWC0", "FRACTAL_Z")]
        packed = _packed_in_broadcast(shapes)
        return [plain, (*packed, NZ)] if NZ in packed and name != "Assign" else [plain]
    if step.is_packed_already:
        return [tuple(Placed.declared(tensor).format for tensor in (*step.declared, *step.op.outputs))]
    if (
        name in REDUCING
        and len(shapes) == 1
        and fills_blocks(shapes[0])
        and step.reduced_axes()[-1] < len(shapes[0]) - 2
    ):
        return [plain, (NZ, NZ)]
    return [plain]


def _packed_in_broadcast(shapes: Sequence[Shape]) -> Row:
    """Whole matrices are packed. AKG fits a plain row, column or scalar to them."""
    adds_row = sorted(map(len, shapes)) == [1, 2] and shapes[0][-1] == shapes[1][-1] and shapes[0][-1] % BLOCK == 0
    return tuple(NZ if fills_blocks(shape) or (adds_row and len(shape) == 2) else ND for shape in shapes)
