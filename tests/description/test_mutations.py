"""Whatever is done to a description, it is refused clearly or gives a graph that means something."""

import json
import random

import numpy as np

from kbuild.description import DescriptionError, parse
from kbuild.description.dtypes import DTYPES
from kbuild.description.graph import ARITHMETIC, FLOAT_TESTS, ROUNDING, TRANSCENDENTAL
from kbuild.description.rules import RULES
from kbuild.description.schema import first_violation
from kbuild.reference.arrays import carrier_type
from kbuild.reference.evaluation import compute, walk
from kbuild.reference.structured import MOVES
from kbuild.verify import sample_inputs
from tests.description.cases import CASES
from tests.support.single_ops import described

ODD_VALUES = [None, True, 0, 1, -1, -2, 3, 2**31, 2**63, 10**400, 1.0, 0.5, float("nan"), "", "x", [], {}, [[]], [0]]
ODD_VALUES += [[1], [-1, 0], [2, 2, 2, 2], [[1], 2], [None], {"name": 1}, "FRACTAL_NZ", "NHWC"]


def slots(node):
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield node, key
        yield from slots(node[key])


def break_anything(document, chance):
    owner, key = chance.choice(list(slots(document)))
    if chance.random() < 0.2:
        del owner[key]
    else:
        owner[key] = json.loads(json.dumps(chance.choice(ODD_VALUES)))


def break_meaning(document, chance):
    """Keeps to the schema, and changes a tensor wherever it is declared, so that the change reaches a rule."""
    (op,) = document["op_desc"]
    tensors = [owner for owner, key in slots(document) if key == "tensor_name"]
    chosen = chance.choice(tensors)
    shape = [chance.choice([0, 1, 1, 2, 4, 4, 6, 6, -1]) for _ in range(chance.randrange(6))]
    numbers = chance.choice(
        [chance.choice(ODD_VALUES[:13]), [chance.randint(-3, 4) for _ in range(chance.randrange(5))]]
    )
    dtype = chance.choice(list(DTYPES))
    match chance.randrange(8):
        case 0:
            op["name"] = chance.choice(sorted(RULES))
        case 1 if op["attr"]:
            chance.choice(op["attr"])["value"] = numbers
        case 2 if op["input_desc"]:
            op["input_desc"] = chance.choices(op["input_desc"], k=max(0, len(op["input_desc"]) + chance.randint(-1, 1)))
        case 3:
            for tensor in tensors:
                tensor["data_type"] = tensor["data_type"] if "value" in tensor else dtype
        case _:
            constant = {"value": numbers, "shape": list(np.shape(numbers))}
            changes = [{"shape": shape}, {"data_type": dtype}, {"format": chance.choice(ODD_VALUES[-2:])}]
            change = constant if "value" in chosen else chance.choice(changes)
            for tensor in tensors:
                tensor.update(change if tensor["tensor_name"] == chosen["tensor_name"] else {})


def mutants(mutate, count):
    chance = random.Random(0)
    originals = [json.dumps(described(case.op, case.expected)) for case in CASES]
    for _ in range(count):
        document = json.loads(chance.choice(originals))
        for _ in range(chance.randint(1, 2)):
            mutate(document, chance)
        yield document


def test_the_reader_and_the_schema_agree():
    outcomes = set()
    for document in mutants(break_anything, 1500):
        violation = first_violation(document)
        try:
            parse(json.dumps(document).encode())
        except DescriptionError as error:
            assert "does not follow the schema" not in error.cause, document
            assert violation is None or str(error) == str(violation) or error.place == "op", document
            outcomes.add("malformed" if violation else "meaningless")
        else:
            assert violation is None, document
            outcomes.add("sound")
    assert outcomes == {"malformed", "meaningless", "sound"}


def checked_step(op, *operands):
    kinds = {x.dtype.kind for x in op.inputs}
    assert "c" not in kinds or op.name in {"CReal", "CImag", *MOVES}, op
    assert "f" in kinds or op.name not in {"Sqrt", *TRANSCENDENTAL, *ROUNDING, *FLOAT_TESTS}, op
    assert "b" not in kinds or op.name not in ARITHMETIC, op
    assert "f" not in kinds or op.name != "FloorMod", op
    result = compute(op, *operands)
    assert (result.shape, result.dtype) == (op.output.shape, carrier_type(op.output.dtype)), op
    return result


def test_a_graph_that_is_accepted_is_well_formed():
    accepted = 0
    for document in mutants(break_meaning, 5000):
        try:
            description = parse(json.dumps(document).encode())
        except DescriptionError:
            continue
        if (graph := description.graph) and not description.dynamic and all(op.output.size < 10**6 for op in graph.ops):
            walk(graph, sample_inputs(graph), lambda x: x, checked_step)
            for declared, source in graph.outputs:
                assert source is None or (source.size, source.dtype) == (declared.size, declared.dtype)
            accepted += 1
    assert accepted > 1000
