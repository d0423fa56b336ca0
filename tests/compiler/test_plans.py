"""What is fused, which schedule is chosen, and how the workspace is shared."""

import itertools
import json
import random
from collections import Counter

import pytest

from kbuild.compiler import pipeline
from kbuild.compiler.cpu.scheduling import schedule_program
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.stages import signature
from kbuild.compiler.passes import plan_memory
from kbuild.description import parse
from kbuild.description.dtypes import FLOAT32
from tests.support.describe import Sketch
from tests.support.model_graphs import model_description, transformer_description
from tests.support.native import HOST, assert_right, files_of


def levels_of(description, target=HOST):
    return pipeline.stages_of(description.graph, target).levels


def program_of(description, target=HOST):
    return schedule_program(levels_of(description, target), target)


def functions_of(description):
    return pipeline.emit(description, HOST).entry.functions


def ir_of(description):
    return "".join(pipeline.emit(description, HOST).modules)


def summed(sketch, x, *axes, name="ReduceSum"):
    shape = [1 if axis in axes else n for axis, n in enumerate(x["shape"])]
    return sketch.op(name, x, sketch.constant(list(axes), "int64"), shape=shape, keep_dims=True)


def softmax(sketch, x):
    powers = sketch.op("Exp", sketch.op("Sub", x, summed(sketch, x, 1, name="ReduceMax")))
    return sketch.op("RealDiv", powers, summed(sketch, powers, 1))


def dense_layer(sketch, x):
    product = sketch.op("MatMul", x, sketch.input([x["shape"][1], 37]), shape=[x["shape"][0], 37])
    return sketch.op("ReLU", sketch.op("Add", product, sketch.input([37])))


def convolution(sketch, x):
    image = sketch.op("Reshape", x, shape=[2, 20, 15, 700], layout="NHWC")
    weights = sketch.input([19, 3, 3, 700], layout="NHWC")
    found = sketch.op("Conv2D", image, weights, shape=[2, 9, 7, 19], layout="NHWC", stride=[1, 1, 2, 2])
    return sketch.op("Tanh", found)


@pytest.mark.parametrize(
    ("build", "schedule"),
    [
        (lambda sketch, x: sketch.op("Tanh", sketch.op("Add", x, sketch.input([700]))), "elementwise"),
        (lambda sketch, x: summed(sketch, sketch.op("Mul", x, x), 1), "rows"),
        (lambda sketch, x: summed(sketch, x, 0), "streams"),
        (lambda sketch, x: summed(sketch, sketch.op("Reshape", x, shape=[42000, 10]), 0), "columns"),
        (lambda sketch, x: sketch.op("Transpose", x, shape=[700, 600], perm=[1, 0]), "transpose"),
        (
            lambda sketch, x: sketch.op("Add", sketch.op("Reshape", x, shape=[140000, 3]), sketch.input([3])),
            "short_rows",
        ),
        (softmax, "chain"),
        (dense_layer, "matmul"),
        (convolution, "matmul"),
    ],
)
def test_one_schedule_takes_the_whole_kernel(build, schedule):
    sketch = Sketch()
    description = sketch.parse(build(sketch, sketch.input([600, 700])))
    assert json.loads(files_of(description)[".json"])["schedules"] == [schedule]
    assert assert_right(description).status == "verified"


def test_an_optimizer_step_is_one_loop_with_no_workspace():
    sketch = Sketch()
    weight, moment, gradient = (sketch.input([300, 1001]) for _ in range(3))
    velocity = sketch.op("Add", sketch.op("Mul", moment, sketch.constant(0.9)), gradient)
    updated = sketch.op("Sub", weight, sketch.op("Mul", velocity, sketch.input([1])))
    description = sketch.parse(
        *(sketch.op("Assign", *pair, shape=[1]) for pair in ((moment, velocity), (weight, updated)))
    )
    program = program_of(description)
    assert (len(program.steps), program.shared_bytes) == (1, 0)
    assert assert_right(description).status == "verified"


def long_graph(ops, size):
    sketch, chance = Sketch(), random.Random(0)
    recent = [sketch.input([size, size]) for _ in range(2)]
    for number in range(ops):
        if number % 50 == 49:
            recent.append(sketch.op("Transpose", recent[-1], perm=[1, 0]))
        else:
            recent.append(
                sketch.op(chance.choice(("Sub", "Maximum", "Minimum")), recent[-1], chance.choice(recent[-6:]))
            )
    return sketch.parse(recent[-1])


def test_a_long_graph_is_cut_into_short_functions_that_reuse_their_workspace():
    description = long_graph(3000, 64)
    program = program_of(description)
    assert max(function.count("\n") for function in ir_of(description).split("define")) < 2500
    assert program.shared_bytes <= 24 * 64 * 64 * 4
    assert assert_right(description).status == "verified"


@pytest.mark.parametrize("rows", (2, 64))
def test_a_broadcast_right_operand_is_not_copied_for_each_batch(rows):
    sketch = Sketch()
    a, b = sketch.input([8192, 4, rows, 1024]), sketch.input([1, 4, 1024, 256])
    description = sketch.parse(sketch.op("BatchMatMul", a, b, shape=[8192, 4, rows, 256]))
    program = program_of(description)
    assert program.shared_bytes + program.private_bytes <= 4 * 1024 * 256 * 4


def test_views_of_views_do_not_multiply_the_work():
    sketch = Sketch()
    x = sketch.input([100])
    for length in range(99, 59, -1):
        halves = [sketch.op("Slice", x, shape=[length], begin=[start], size=[length]) for start in (0, 1)]
        x = sketch.op("Add", *halves)
    description = sketch.parse(x)
    assert ir_of(description).count("fadd") < 5000
    assert assert_right(description).status == "verified"


def test_buffers_that_are_alive_together_never_overlap():
    chance = random.Random(0)
    lives = {}
    for _ in range(300):
        first = chance.randrange(100)
        lives[Buffer(FLOAT32, chance.randint(1, 5000))] = (first, first + chance.randint(1, 6))
    steps = [[buffer for buffer, life in lives.items() if step in life] for step in range(110)]
    offsets, total = plan_memory.place(steps)
    for step in range(110):
        alive = sorted(
            (offsets[buffer], buffer.nbytes) for buffer, (first, last) in lives.items() if first <= step <= last
        )
        assert all(start + size <= following for (start, size), (following, _) in zip(alive, [*alive[1:], (total, 0)]))
    assert total < sum(buffer.nbytes for buffer in lives) / 5


def test_buffers_that_keep_growing_still_share_their_room():
    buffers = [Buffer(FLOAT32, 1024 + 16 * step) for step in range(500)]
    _, total = plan_memory.place(list(itertools.pairwise(buffers)))
    assert total == buffers[-2].nbytes + buffers[-1].nbytes


@pytest.mark.parametrize(("size", "nests"), [(1000, 1), (50_000, 4)])
def test_long_streams_that_share_nothing_get_their_own_loops(size, nests):
    sketch = Sketch()
    scale = sketch.input([1])
    description = sketch.parse(*(sketch.op("Mul", sketch.input([size]), scale) for _ in range(4)))
    assert list(map(len, levels_of(description))) == [nests]
    assert assert_right(description).status == "verified"


def test_a_sum_of_many_long_inputs_reads_a_few_at_a_time():
    sketch = Sketch()
    description = sketch.parse(sketch.op("AddN", *(sketch.input([20_000]) for _ in range(60))))
    assert max(len(nest.loads) for (nest,) in levels_of(description)) <= 20
    assert assert_right(description).status == "verified"


def stages_of(description):
    return [stage for level in levels_of(description) for stage in level]


@pytest.mark.parametrize("seed", range(12))
def test_an_unrelated_op_changes_no_other_stage(seed):
    description, chance = model_description(seed, 3, trains=False, scale=32), random.Random(seed)
    document, other = description.document, Sketch()
    other._numbers = itertools.count(10**6)
    result = other.op(
        chance.choice(("Neg", "Exp")), other.input(chance.choice(document["op_desc"])["output_desc"][0]["shape"])
    )
    at = chance.randrange(len(document["op_desc"]))
    more = document | {
        "input_desc": [*document["input_desc"], other.inputs],
        "op_desc": [*document["op_desc"][:at], *other.ops, *document["op_desc"][at:]],
        "output_desc": [*document["output_desc"], result],
    }
    before, after = (Counter(map(signature, stages_of(x))) for x in (description, parse(json.dumps(more).encode())))
    assert not before - after and (after - before).total() == 1


def test_a_product_that_is_an_output_keeps_its_epilogue_and_takes_a_prologue():
    sketch = Sketch()
    product = sketch.op("MatMul", sketch.op("Exp", sketch.input([2048, 96])), sketch.input([96, 64]), shape=[2048, 64])
    description = sketch.parse(product, sketch.op("Tanh", product))
    (stage,) = stages_of(description)
    prologue, routine = stage.body
    assert stage.local == {prologue.stores[0].buffer} and len(routine.epilogue.stores) == 2
    assert assert_right(description).status == "verified"


def attention(shape):
    sketch = Sketch()
    query, key, value = (sketch.input(shape) for _ in range(3))
    scores = sketch.op("BatchMatMul", query, key, shape=[*shape[:3], shape[2]], transpose_b=True)
    hidden = sketch.op("MaskedFill", scores, sketch.input(scores["shape"][2:], "bool"), sketch.constant(-1e9))
    return sketch.parse(sketch.op("BatchMatMul", sketch.op("Softmax", hidden), value, shape=shape))


def test_the_tiles_of_one_head_are_right():
    small = attention([2, 3, 384, 24])  # each head is several tiles, which share their copy of its keys
    assert [stage.tiles > 6 for stage in stages_of(small)] == [True] and assert_right(small).status == "verified"


@pytest.mark.parametrize("shape", ([2, 3, 389, 24], [1, 2, 509, 8]))
def test_tiles_overlap_where_no_divisor_suits_the_rows(shape):
    odd = attention(shape)
    assert [bool(stage.overlap) for stage in stages_of(odd)] == [True] and assert_right(odd).status == "verified"


def test_equal_layers_share_their_code():
    three, twelve = (functions_of(transformer_description(layers, 256, 256)) for layers in (3, 12))
    assert len(twelve) > 3 * len(three) and len({x.function for x in twelve}) == len({x.function for x in three})


@pytest.mark.parametrize("rows", [4, 48])
def test_layers_that_share_their_code_keep_their_own_tensors_and_constants(rows):
    sketch = Sketch()
    x, results = sketch.input([rows, 512]), []
    for layer in range(6):
        table = sketch.constant([float(n % (2 + layer // 4)) for n in range(512)])
        product = sketch.op("MatMul", x, sketch.input([512, 512]), shape=[rows, 512])
        x = sketch.op("Tanh", sketch.op("Mul", product, table))
        results += [x] * (layer % 2)
    description = sketch.parse(*results)
    assert any(step.places for step in functions_of(description))
    assert assert_right(description).status != "wrong"
