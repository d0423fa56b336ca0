"""Products of every build, convolutions in bands, and the threads that large stages give work to."""

import itertools
import json

import numpy as np
import pytest

from kbuild.compiler import pipeline
from kbuild.compiler.cpu.describing import describe_program
from kbuild.compiler.cpu.schedules import TILINGS
from kbuild.compiler.cpu.target import NAMED
from kbuild.compiler.llvm import codegen
from kbuild.compiler.passes.pins import Pins
from kbuild.verify import sample_inputs
from tests.support.attention import attention
from tests.support.describe import Sketch
from tests.support.native import HOST, assert_right, files_of, results_of
from tests.support.products import product

WIDE = HOST._replace(features=(*HOST.features, "avx512bw"))  # where the host lacks AVX-512, LLVM splits each vector


def loops_of(description, target=HOST, pin=""):
    return describe_program(pipeline.program_of(description.graph, target, Pins(pin)))


@pytest.mark.parametrize("pin", [name for name in TILINGS if name.startswith("matmul.")])
def test_each_tiling_verifies(pin):
    for sizes, flips in (((67, 1100, 96), (0, 1)), ((29, 1300, 50), (1, 0)), ((3, 1031, 131), (0, 0))):
        assert assert_right(product(*sizes, *flips, then="Tanh"), HOST, pin).status == "verified"


@pytest.mark.parametrize("target", [HOST, WIDE], ids=["host", "wide"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.thorough(dtype="float64")
def test_thin_products_never_copy_their_weights(target, dtype):
    for rows, (depth, columns), is_turned in itertools.product((2, 4, 7, 16), ((257, 389), (1030, 272)), (0, 1)):
        description = product(rows, depth, columns, 0, is_turned, dtype, then="ReLU")
        program = pipeline.program_of(description.graph, target)
        copies = [getattr(task.loops, "right_copy", None) for x in program.stages for task in x.tasks]
        assert all(copy.size <= 16 * depth for copy in filter(None, copies))
        assert assert_right(description, target).status == "verified"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_short_floats_are_read_as_they_are(dtype):
    assert pipeline.program_of(product(4096, 4096, 4096, 0, 1, dtype).graph, HOST).shared_bytes == 0
    for sizes in ((70, 131, 45), (5, 4200, 20), (200, 19, 3)):
        assert assert_right(product(*sizes, 0, 0, dtype)).status == "verified"


@pytest.mark.parametrize(("cpu", "instruction"), [("sapphirerapids", "vdpbf16ps"), ("neoverse-v1", "bfdot")])
def test_only_fast_math_takes_the_bfloat16_dot_instruction(cpu, instruction):
    for is_fast in (False, True):
        target = NAMED[cpu]._replace(fast_math=is_fast)
        (module,) = pipeline.emit(product(64, 1024, 64, 0, 1, "bfloat16"), target).modules
        assert (instruction in codegen.assembly(module, target)) == is_fast


def test_a_split_depth_gives_the_same_bits_on_any_threads():
    description = product(20, 30_011, 24, 1, 0, then="Tanh")
    assert "splits" in loops_of(description) and assert_right(description).status == "verified"
    inputs = sample_inputs(description.graph)
    np.testing.assert_array_equal(*(results_of(description, *inputs, threads=n).outputs[0] for n in (1, 37)))


def attention_beside_a_large_op():
    sketch, results = attention([1, 8, 4096, 64])
    return sketch.parse(*results, sketch.op("Tanh", sketch.input([1 << 24])))


@pytest.mark.parametrize("cpu", ["x86-64-v3", "x86-64-v4", "armv8-a"])
def test_large_stages_have_work_for_many_threads(cpu):
    for description in (product(4096, 4096, 4096), product(27, 100_352, 64, 1), attention_beside_a_large_op()):
        program = pipeline.program_of(description.graph, NAMED[cpu])
        tasks = [(x.task.cycles, x.stage, step.threads) for step in program.steps for x in step.tasks]
        threads = {stage: threads for _, stage, threads in sorted(tasks, key=lambda task: task[0])}  # of its longest
        assert min(threads.values()) >= 100
        assert program.workspace_bytes <= 140 << 20


def convolution(name, batch, inputs, outputs, side, size=3, stride=1, dilation=1, pads=(1, 1, 1, 1)):
    sketch, reach = Sketch(), (size - 1) * dilation + 1
    x, w = [batch, inputs, side, side + 3], [outputs, inputs, size, size]
    y = [batch, outputs, *((n + sum(pads[at : at + 2]) - reach) // stride + 1 for n, at in zip(x[2:], (0, 2)))]
    *given, result = {"Conv2D": (x, w, y), "Conv2DBackpropInput": (y, w, x), "Conv2DBackpropFilter": (y, x, w)}[name]
    attrs = {"stride": stride, "dilation": dilation, "pad_list": list(pads)}
    return sketch.parse(sketch.op(name, *map(sketch.input, given), shape=result, **attrs))


CONVOLUTIONS = ["Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"]


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_lone_convolution_makes_no_copy_of_its_images(name):
    for sizes in ((32, 64, 64, 56), (1, 64, 64, 224)):
        description = convolution(name, *sizes)
        program = pipeline.program_of(description.graph, HOST)
        assert program.shared_bytes + 2 * program.private_bytes < description.graph.inputs[0].nbytes / 2.5


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_in_bands(name):
    cases = [
        {"batch": 3, "inputs": 9, "outputs": 20, "side": 36},
        {"batch": 1, "inputs": 3, "outputs": 17, "side": 61, "size": 5, "stride": 2, "pads": (2, 1, 0, 3)},
        {"batch": 2, "inputs": 8, "outputs": 8, "side": 40, "dilation": 2, "pads": (0, 0, 0, 0)},
    ]
    descriptions = [convolution(name, **case) for case in cases]
    assert "convolution" in json.loads(files_of(descriptions[0], HOST, "convolution.bands")[".json"])["schedules"]
    for description in descriptions:
        assert assert_right(description, HOST, "convolution.bands").status == "verified"
