"""Plans for graphs that MindSpore wrote."""

import contextlib
import json
import random
from pathlib import Path

import pytest

from kbuild.description import parse
from kbuild.framework.hook.kbuild_outline import constant_at, digest_of
from kbuild.model import mindir
from kbuild.model.errors import ModelError
from kbuild.model.mindir import read_model
from kbuild.model.plan import plan_of
from kbuild.model.scratch import Scratch

GRAPHS = Path(__file__).with_name("graphs")


def model_of(name):
    return read_model((GRAPHS / f"{name}.mindir").read_bytes())


def kinds(function):
    return [next(iter(step)) for step in function["steps"]]


def nodes_of(model, op):
    return [node for node in model.graph.node if node.op_type.startswith(f"REF::{op}:")]


def test_a_training_step_is_one_kernel_that_writes_its_state():
    planned = plan_of(model_of("training"))
    (function,), (description,) = planned.plan["functions"], planned.descriptions.values()
    assert kinds(function) == ["kernel"] and not planned.refusals
    written = {planned.plan["parameters"][slot - 1] for slot in planned.plan["written"]}
    assert set(planned.plan["parameters"]) - written == {"momentum", "learning_rate"}
    assert len(parse(description).graph.writes) == len(written) + 1  # and Dropout's generator
    assert [any(kept["seeds"]) for kept in planned.plan["kept"]] == [True]


def test_independent_ops_of_mindspores_run_together():
    planned = plan_of(model := model_of("sorting"))
    (function,), (table,) = planned.plan["functions"], planned.plan["kept"]
    assert kinds(function) == ["kernel", "remainder", "kernel", "remainder", "kernel"]
    assert planned.refusals == {("Sort", "has no rule"): 2, ("Cummax", "has no rule"): 1}
    assert len(constant_at(model, table["constant"])) == 160 and function["result"][1] == {"copy": 0}


def test_an_unwanted_op_is_left_to_mindspore():
    planned = plan_of(model_of("training"), lambda op: op.name in ("BiasAdd", "ApplyMomentum"))
    assert {name for name, _ in planned.refusals} == {"BiasAdd", "ApplyMomentum"}
    assert not any(b"ApplyMomentum" in description for description in planned.descriptions.values())


def test_an_attribute_that_no_rule_knows_leaves_just_that_op():
    model = model_of("training")
    next(x for x in model.primitives if x.op_type == "BiasAdd").attribute.add(name="batch_rank", i=1, type=7)
    assert list(plan_of(model).refusals) == [("BiasAdd", "has the attribute 'batch_rank', which kbuild does not know")]


def test_a_loop_has_a_function_for_each_block():
    functions = plan_of(model_of("looping")).plan["functions"]
    assert len(functions) == 4 and sum(kinds(function).count("call") for function in functions) == 3


def test_a_write_that_is_not_ordered_against_a_read_is_refused():
    model = model_of("training")
    first, *_, last = nodes_of(model, "ApplyMomentum")
    last.input[0], last.input[1], last.input[-1] = first.input[0], first.input[1], nodes_of(model, "Load")[0].input[1]
    last.input[3] = first.input[3]
    with pytest.raises(ModelError, match=r"does not say whether '.*' is read before it is written"):
        plan_of(model)


def test_an_op_that_acts_outside_the_graph_is_refused():
    with pytest.raises(ModelError, match="has the op Print"):
        plan_of(model_of("printing"))


def test_names_change_neither_the_digest_nor_the_kernels_and_a_constant_does():
    data = (GRAPHS / "training.mindir").read_bytes()
    model, renamed = read_model(data), read_model(data.replace(b"CNode_", b"Other_"))
    assert digest_of(model) == digest_of(renamed) and plan_of(model).plan == plan_of(renamed).plan
    next(x.attribute[0] for x in renamed.graph.node if x.op_type == "Constant" and x.attribute[0].f).f = 0.125
    assert digest_of(model) != digest_of(renamed)


@pytest.mark.parametrize("data", [b"", b"PK\x03\x04", (GRAPHS / "training.mindir").read_bytes()[:-40]])
def test_what_is_not_whole_mindir_is_refused(data):
    with pytest.raises(ModelError, match="MindIR"):
        read_model(data)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_NODES"])
def test_a_graph_past_a_limit_is_refused(monkeypatch, limit):
    monkeypatch.setattr(mindir, limit, 10)
    with pytest.raises(ModelError, match="the limit of"):
        model_of("training")


def with_changed_bytes(data, draw):
    changed = bytearray(data)
    for _ in range(draw.randint(1, 3)):
        changed[draw.randrange(len(changed))] = draw.choice((0, 1, 7, 19, 20, 127, 255, draw.randrange(256)))
    return bytes(changed)


def with_changed_nodes(data, draw):
    model = read_model(data)
    nodes = [node for graph in (model.graph, *model.functions) for node in graph.node]
    for _ in range(draw.randint(1, 2)):
        node, other = draw.choices(nodes, k=2)
        match draw.randrange(5):
            case 0 if node.input:
                node.input[draw.randrange(len(node.input))] = other.name
            case 1:
                del node.input[draw.randrange(len(node.input) + 1) :]
            case 2:
                node.op_type = other.op_type
            case 3 if node.attribute and other.attribute:
                node.attribute[0].CopyFrom(other.attribute[0])
            case _:
                for tensor in (tensor for attribute in node.attribute for tensor in attribute.tensors):
                    tensor.dims.append(draw.choice((0, 1, 3, 2**40, 2**62)))
    return model.SerializeToString()


@pytest.mark.parametrize("name", ["training", "sorting", "looping"])
@pytest.mark.parametrize("damage", [with_changed_bytes, with_changed_nodes])
def test_a_damaged_graph_gets_a_plan_or_a_refusal(name, damage, is_thorough):
    data, plans = (GRAPHS / f"{name}.mindir").read_bytes(), 0
    for seed in range(tries := 5000 if is_thorough else 150):
        with contextlib.suppress(ModelError):
            plans += bool(json.dumps(plan_of(read_model(damage(data, random.Random(seed)))).plan))
    assert 0 < plans < tries


def test_scratch_never_gives_two_live_tensors_one_byte():
    draw, scratch, live, most = random.Random(0), Scratch(), {}, 0
    for tensor in range(500):
        size = draw.randrange(1000)
        start = scratch.place(tensor, size)
        assert start % 64 == 0 and all(start + size <= x.start or x.stop <= start for x in live.values() if x and size)
        live[tensor] = range(start, start + size)
        most = max(most, sum(len(x) + 63 for x in live.values()))
        while len(live) > draw.randrange(20):
            scratch.free(freed := draw.choice(list(live)))
            del live[freed]
    assert scratch.size <= 2 * most
