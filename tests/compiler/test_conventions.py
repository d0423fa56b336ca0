"""A C program calls kernels by both conventions, here and on an emulated Arm."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from kbuild.backends.base import Job
from kbuild.backends.native import NativeBackend
from kbuild.compiler.cpu import target
from kbuild.reference import Results, numpy_type
from kbuild.reference.evaluation import status_of
from kbuild.verify import BY_THE_GRAPH, sample_inputs
from kbuild.verify.trials import findings_of
from tests.support.arm import arm_program, can_emulate
from tests.support.describe import Sketch
from tests.support.native import HOST, files_of
from tests.support.products import product
from tests.support.random_graphs import random_description

SOURCE = Path(__file__).with_name("caller.c")


@pytest.fixture(scope="module")
def host_caller(tmp_path_factory):
    path = tmp_path_factory.mktemp("caller") / "caller"
    subprocess.run(["gcc", SOURCE, "-o", path, "-ldl"], check=True)
    return [path]


@pytest.fixture(scope="module")
def arm_caller(tmp_path_factory):
    if not can_emulate():
        pytest.skip("needs qemu-aarch64 and aarch64-linux-gnu-gcc")
    return arm_program(SOURCE.read_text(), tmp_path_factory.mktemp("caller") / "caller")


def assert_right_through(caller, library, description, convention):
    graph, inputs = description.graph, sample_inputs(description.graph, stray=False)
    tensors = [*graph.inputs, *(output.declared for output in graph.outputs)]
    data = b"".join(x.tobytes() for x in inputs).ljust(sum(x.nbytes for x in tensors), b"\x7b")
    symbol = description.name + ("_kernel" if convention == "first" else "")
    command = [*caller, library, symbol, convention, *(str(x.nbytes) for x in tensors)]
    done = subprocess.run(command, input=data, capture_output=True)
    if status_of(graph, inputs):  # with nobody to raise it to, a failure ends the process
        assert done.returncode == 1 and done.stderr.startswith(b"kbuild: error: index out of range: ")
        return
    assert done.returncode == 0, done.stderr
    left, arrays = done.stdout, []
    for x in tensors:
        arrays.append(np.frombuffer(left[: x.nbytes], numpy_type(x.dtype)).reshape(x.shape))
        left = left[x.nbytes :]
    outputs = [x if output.source else None for x, output in zip(arrays[len(inputs) :], graph.outputs)]
    actual = Results(outputs, {position: arrays[position] for position in graph.writes})
    findings = findings_of(graph, inputs, actual, BY_THE_GRAPH)
    assert [finding.fault for finding in findings if finding.fault] == []


def check_random_graphs(caller, cpu, folder, seeds):
    for seed in seeds:
        print("seed", seed)
        description = random_description(seed, 200_000 if seed % 3 == 0 else 2000)
        (folder / "kernel.so").write_bytes(files_of(description, cpu)[".so"])
        assert_right_through(caller, folder / "kernel.so", description, "second" if seed % 2 else "first")


def test_both_conventions_on_the_host(host_caller, tmp_path):
    check_random_graphs(host_caller, HOST, tmp_path, range(5000, 5040))


def test_thin_products_and_the_bfloat16_dot_instruction_on_arm(arm_caller, tmp_path):
    for dtype, rows in (("float32", 3), ("float16", 4), ("bfloat16", 37)):
        description, cpu = product(rows, 203, 23, 0, 1, dtype), target.NAMED["neoverse-v1"]._replace(fast_math=True)
        (tmp_path / "kernel.so").write_bytes(files_of(description, cpu)[".so"])
        assert_right_through(arm_caller, tmp_path / "kernel.so", description, "first")


def test_both_conventions_on_arm(arm_caller, tmp_path):
    check_random_graphs(arm_caller, target.NAMED["armv8-a"], tmp_path, range(6000, 6060))


def softmax(**top_level):
    """It has constants, threads and an allocated workspace."""
    sketch = Sketch(**top_level)
    powers = sketch.op("Exp", sketch.input([300, 2000]))
    total = sketch.op("ReduceSum", powers, sketch.constant([0], "int64"), shape=[1, 2000], keep_dims=True)
    return sketch.parse(sketch.op("RealDiv", powers, total))


@pytest.mark.parametrize("convention", ("first", "second"))
def test_a_description_for_arm_gives_an_arm_kernel(arm_caller, tmp_path, convention):
    description = softmax(target_info={"arch": "aarch64", "feature": "neon", "system": "linux"})
    files = NativeBackend("native", {}).compile(Job(description)).files
    assert json.loads(files[".json"])["target"]["arch"] == "aarch64"
    (tmp_path / "kernel.so").write_bytes(files[".so"])
    assert_right_through(arm_caller, tmp_path / "kernel.so", description, convention)


def test_the_object_file_links(host_caller, tmp_path):
    description = softmax()
    (tmp_path / "kernel.o").write_bytes(files_of(description)[".o"])
    flags = ["-shared", "-nostdlib", "-Wl,--no-undefined,--fatal-warnings"]
    subprocess.run(["gcc", *flags, "kernel.o", "-o", "linked.so"], cwd=tmp_path, check=True)
    assert_right_through(host_caller, tmp_path / "linked.so", description, "first")


@pytest.mark.parametrize("convention", ("first", "second"))
@pytest.mark.parametrize("is_arm", (False, True))
def test_an_index_out_of_range_ends_a_c_program_with_the_ops_name(request, tmp_path, convention, is_arm):
    sketch, caller = Sketch(), request.getfixturevalue("arm_caller" if is_arm else "host_caller")
    description = sketch.parse(sketch.op("Gather", sketch.input([4]), sketch.input([1], "int32"), shape=[1], axis=0))
    (tmp_path / "kernel.so").write_bytes(files_of(description, target.NAMED["armv8-a"] if is_arm else HOST)[".so"])
    command = [*caller, tmp_path / "kernel.so", description.name + "_kernel" * (convention == "first"), convention]
    done = subprocess.run([*command, "16", "4", "4"], input=np.int32([0, 0, 0, 0, 4, 0]).tobytes(), capture_output=True)
    assert (
        done.returncode == 1
        and b"Gather (op_desc[0]) takes indices from -4 to 3, in the kernel Fused_test\n" in done.stderr
    )
