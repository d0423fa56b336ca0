"""CUDA kernels: right on the emulator, taken by `ptxas`, and in the form that MindSpore's loader needs."""

import hashlib
import json
import math
import mmap
import subprocess
from collections import Counter

import numpy as np
import pytest

from kbuild.compiler.cuda.pipeline import source_of
from kbuild.compiler.cuda.target import CAPABILITIES, UnfitError, target_for
from kbuild.compiler.cuda.threads import Thread
from kbuild.runtime import cuda_emulator
from kbuild.runtime.loader import ContractError
from kbuild.verify import verify
from kbuild.verify.cuda_calls import CudaKernel
from tests.support.cuda import files_of, for_gpu, spilled_bytes
from tests.support.describe import Sketch
from tests.support.random_graphs import random_description
from tests.support.running import ROOT

pytestmark = pytest.mark.skipif(bool(cuda_emulator.obstacle()), reason="this host cannot emulate a GPU")


def gpu_sketch():
    return Sketch(process="cuda")


def total(s, x, *axes, name="ReduceSum", **attrs):
    shape = [1 if axis in axes else n for axis, n in enumerate(x["shape"])]
    return s.op(name, x, s.constant(list(axes), "int64"), shape=shape, keep_dims=True, **attrs)


def softmax(s, shape=(300, 700), axis=1, dtype="float32"):
    x = s.input(shape, dtype)
    powers = s.op("Exp", s.op("Sub", x, total(s, x, axis, name="ReduceMax")))
    return [s.op("RealDiv", powers, total(s, powers, axis))]


def atomic_sum(s, shape, *axes):
    summed = total(s, s.op("Square", s.input(shape)), *axes, enable_atomic_add=True)
    return [s.op("Assign", s.input(summed["shape"]), summed, shape=[1])]


def flag(s):
    found = s.op("ElemAny", s.op("IsNan", s.input([300_000]), dtype="bool"), shape=[1], dtype="float32")
    return [s.op("Assign", s.input([1]), found)]


def both_ways(s, side=60):
    x = s.input([side, side])
    return [s.op("Add", total(s, x, 0), total(s, x, 1), shape=[side, side])]


def update(s):
    weight, moment = s.input([100_000]), s.input([100_000])
    velocity = s.op("Add", s.op("Mul", moment, s.input([1])), s.input([100_000]))
    return [s.op("Assign", x, y, shape=[1]) for x, y in ((moment, velocity), (weight, s.op("Sub", weight, velocity)))]


CASES = {
    "bias": (
        lambda s: [s.op("Tanh", s.op("Add", s.input([99, 512], "float16"), s.input([512], "float16")))],
        "elementwise",
    ),
    "sine": (lambda s: [s.op("Sin", s.input([50_001], "bfloat16"))], "elementwise"),
    "update": (update, "elementwise"),
    "gather": (
        lambda s: [s.op("Gather", s.input([50, 40]), s.input([900], "int32"), shape=[900, 40], axis=0)],
        "elementwise",
    ),
    "transpose": (lambda s: [s.op("Transpose", s.input([3, 70, 45]), shape=[3, 45, 70], perm=[0, 2, 1])], "transpose"),
    "softmax": (softmax, "rows"),
    "short rows": (lambda s: softmax(s, (1001, 3), 1, "float64"), "rows"),
    "one long row": (lambda s: softmax(s, (1, 400_000)), "rows"),
    "any": (lambda s: [total(s, s.input([7, 5000], "bool"), 1, name="ReduceAny")], "rows"),
    "softmax down": (lambda s: softmax(s, (700, 50), 0), "columns"),
    "two columns": (lambda s: [total(s, s.input([90_000, 2], "int64"), 0)], "columns"),
    "channels": (lambda s: atomic_sum(s, (64, 3, 4096), 0, 2), "rows atomic"),
    "bias gradient": (lambda s: atomic_sum(s, (9000, 40), 0), "columns atomic"),
    "flag": (flag, "rows atomic"),
    "scan": (lambda s: [s.op("CumSum", s.input([5, 30, 70]), axis=1, reverse=True)], "scan"),
    "segments": (
        lambda s: [
            s.op("UnsortedSegmentSum", s.input([90, 40]), s.input([90], "int32"), shape=[9, 40], num_segments=9)
        ],
        "one block",
    ),
    "both ways": (both_ways, "one block"),
    "side by side": (lambda s: [s.op("Exp", s.input([1000])), *softmax(s, (40, 90))], "elementwise,rows"),
}


def described(build):
    sketch = gpu_sketch()
    return sketch.parse(*build(sketch))


@pytest.mark.parametrize("name", CASES)
def test_each_schedule(name):
    description = described(CASES[name][0])
    files = files_of(description)
    facts = json.loads(files[".json"])
    assert ",".join(facts["schedules"]) == CASES[name][1] and spilled_bytes(files[".ptx"]) == 0
    assert facts["sha256"] == hashlib.sha256(files[".ptx"]).hexdigest()
    assert f".entry {facts['kernelName']}(".encode() in files[".ptx"]
    assert verify(description, files).status == "verified"


@pytest.mark.parametrize(("first", "most_elements"), [(0, 2000), (1000, 200_000)])
@pytest.mark.thorough(most_elements=200_000)
def test_random_graphs(first, most_elements):
    verdicts = Counter()
    for seed in range(first, first + 40):
        description = for_gpu(random_description(seed, most_elements))
        try:
            files = files_of(description)
        except UnfitError:
            continue
        verdict = verify(description, files)
        assert verdict.status != "wrong", (seed, verdict.reason)
        verdicts[verdict.status] += 1
        spilled_bytes(files[".ptx"])
    assert verdicts["verified"] >= 20


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_ptxas_takes_the_oldest_version_for_each_gpu(capability):
    ptx = files_of(described(CASES["bias gradient"][0]), capability)[".ptx"]
    assert spilled_bytes(ptx, capability) == 0 and (capability != "7.0" or b".version 6.0" in ptx)


def test_elements_move_128_bits_at_a_time():
    ptx = files_of(described(update))[".ptx"]
    assert ptx.count(b"ld.global.v4") == 3 and ptx.count(b"st.global.v4") == 2


def test_over_two_billion_elements():
    """Only the last block runs, so most of the memory is never touched."""
    description = described(lambda s: [s.op("Add", s.input([3, 2**30], "int8"), s.input([3, 1], "int8"))])
    source = source_of(description, CAPABILITIES["8.0"])
    x, y = (np.frombuffer(mmap.mmap(-1, 3 * 2**30), np.int8) for _ in range(2))
    x[-5:], shifts = range(5), np.int8([10, 20, 30])
    addresses = [array.ctypes.data for array in (x, shifts, y)]
    cuda_emulator.Emulator(source).launch(addresses, source.blocks, 0, seed=0, first=source.blocks - 1)
    assert y[-6:].tolist() == [30, 30, 31, 32, 33, 34] and spilled_bytes(files_of(description)[".ptx"]) == 0


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda s: both_ways(s, 3000), "two launches"),
        (lambda s: [s.op("MatMul", s.input([9, 9]), s.input([9, 9]))], "products"),
        (lambda s: [s.op("AddN", *(s.input([4]) for _ in range(600)))], "parameters"),
    ],
)
def test_refusals(build, cause):
    with pytest.raises(UnfitError, match=cause):
        files_of(described(build))


def results_of(build, *inputs):
    description = described(build)
    return CudaKernel(description, files_of(description)).run(description.graph.without_assign_results(), inputs, 0)


def test_edge_values_are_those_of_the_gpus_ops():
    x, y = np.float32([1, math.nan, -1, 1]), np.float32([-0.0, 0, 0, 0.1])
    (quotients,) = results_of(lambda s: [s.op("RealDiv", s.input([4]), s.input([4]))], x, y).outputs
    np.testing.assert_array_equal(quotients, [-math.inf, math.nan, -math.inf, 10])
    assert results_of(lambda s: [s.op("FloorDiv", s.input([4]), s.input([4]))], x, y).outputs[0][3] == 10
    assert np.isnan(results_of(lambda s: [total(s, s.input([4]), 0, name="ReduceMax")], x).outputs[0])


@pytest.mark.parametrize(("element", "before", "after"), [(0, 0, 0), (0, 1, 1), (math.nan, 0, 1)])
def test_a_flag_is_raised_and_never_lowered(element, before, after):
    x = np.zeros(300_000, np.float32)
    x[-1] = element
    assert results_of(flag, x, np.float32([before])).written[1] == after


@pytest.mark.parametrize("name", ("transpose", "one long row", "softmax down", "both ways"))
def test_a_missing_barrier_is_caught(name, monkeypatch):
    monkeypatch.setattr(Thread, "barrier", lambda _: None)
    description = described(CASES[name][0])
    assert verify(description, files_of(description)).status == "wrong"


def test_a_barrier_that_some_threads_skip_is_caught(monkeypatch):
    barrier = Thread.barrier
    monkeypatch.setattr(Thread, "barrier", lambda self: self.only_if(self.number < 64, lambda: barrier(self)))
    description = described(softmax)
    assert "that others wait at" in verify(description, files_of(description)).reason


def test_a_misaligned_access_is_caught(monkeypatch):
    monkeypatch.setattr("kbuild.compiler.cuda.points.Point._is_one_access", lambda *_: True)
    description = described(lambda s: [s.op("Slice", s.input([40_001]), shape=[40_000], begin=[1], size=[40_000])])
    assert "not aligned" in verify(description, files_of(description)).reason


def test_only_the_very_ptx_is_verified():
    description = described(update)
    files = files_of(description)
    assert verify(description, files | {".ptx": files[".ptx"].replace(b"sub.", b"add.")}).status == "not verified"


DYNAMIC = {
    "broadcast": lambda s: [s.op("Exp", s.op("Add", s.input([-1, -1]), s.input([-1, 1])))],
    "transpose": lambda s: [s.op("Transpose", s.op("Neg", s.input([-1, 6])), shape=[6, -1], perm=[1, 0])],
    "rows": lambda s: [s.op("Sqrt", total(s, x := s.op("Abs", s.input([-1, -1])), 1)), x],
    "two extents": lambda s: [x := s.op("Add", s.input([-1, 3]), s.input([-1, 3])), s.op("Mul", x, s.input([-1, 3]))],
    "columns": lambda s: [total(s, s.input([-1, 5, -1], "float16"), 0, 1)],
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_unknown_sizes(name):
    description = described(DYNAMIC[name])
    files = files_of(description)
    assert spilled_bytes(files[".ptx"]) == 0 and "s0_0" in json.loads(files[".json"])["hostShapes"][0]
    assert verify(description, files).status == "verified"


def test_unknown_sizes_that_do_not_fit_trap():
    dynamic = described(lambda s: [s.op("Add", s.input([-1]), s.input([-1]))])
    unfit = described(lambda s: [s.op("Add", s.input([9]), total(s, s.input([4]), 0))]).graph
    with pytest.raises(ContractError, match=r"trapped|failed on the GPU"):
        CudaKernel(dynamic, files_of(dynamic)).run(unfit, [np.ones(9, np.float32), np.ones(4, np.float32)], 0)


def test_native_serves_where_akg_cannot(project):
    kernels = project.kernels("build", ROOT / "examples/cuda", "-o", "out", "--verify")
    assert {(kernel["backend"], kernel["verdict"]) for kernel in kernels.values()} == {("native", "verified")}
    assert {kernel["candidates"][0]["backend"] for kernel in kernels.values()} == {"akg"}


def test_the_capability_comes_from_the_settings_and_is_in_the_key(project):
    project.describe("a name")
    assert "backends.native.compute_capability" in project.build("--target=cuda", backends="native")["a name"]["error"]
    for capability in ("7.5", "9.0"):
        project.configure(f'[backends.native]\ncompute_capability = "{capability}"\n')
        assert project.build("--target=cuda", backends="native")["a name"]["status"] == "built"
        assert spilled_bytes(project.published()["a name.ptx"], capability) == 0
    assert project.kernels("rebuild", "out", "--backend=native")["a name"]["in_place"]
    project.configure('[backends.native]\ncompute_capability = "3.5"\n')
    done = project.run("build", "src", "--target=cuda")
    assert done.returncode == 2 and "compute_capability = '3.5' is not a compute capability" in done.stderr


def gathering(s):
    return [s.op("Gather", s.input([6, 8]), s.input([300], "int32"), shape=[300, 8], axis=0)]


def test_an_index_out_of_range_traps():
    table, indices = np.ones((6, 8), np.float32), np.zeros(300, np.int32)
    assert results_of(gathering, table, indices).outputs[0].all()
    indices[-1] = 6
    with pytest.raises(ContractError, match=r"trapped|failed on the GPU"):
        results_of(gathering, table, indices)


def test_sizes_that_mindspore_has_worked_out_are_still_passed():
    description = described(lambda s: [s.op("Exp", s.input([3, 700]), input_is_dynamic_shape=True)])
    facts = json.loads((files := files_of(description))[".json"])
    assert facts["deviceShapes"] == [["3", "700"]] * 2 and facts["targetInfo"] == "" and facts["blockIdx.x"] == 3
    assert spilled_bytes(files[".ptx"]) == 0 and verify(description, files).status == "verified"


@pytest.mark.parametrize(
    ("capability", "cpu"),
    [
        ("6.2", "sm_61"),
        ("8.0", "sm_80"),
        ("10.1", "sm_100"),
        ("11.0", "sm_100"),
        ("12.1", "sm_120"),
        ("5.3", None),
        ("x", None),
    ],
)
def test_a_gpu_that_is_not_listed_gets_the_ptx_of_an_older_one(capability, cpu):
    assert getattr(target_for(capability), "cpu", None) == cpu


REJECTING_DRIVER = """
#include <stdio.h>
#include <stdlib.h>
int cuInit(void) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int number) {
    FILE *opened = fopen(getenv("OPENED"), "w");
    fprintf(opened, "%d", *device = number);
    return fclose(opened);
}
int cuDevicePrimaryCtxRetain(void) { return 0; }
int cuCtxSetCurrent(void) { return 0; }
int cuDeviceGetAttribute(int *value, int attribute) { *value = attribute == 75 ? 8 : 6; return 0; }
int cuModuleLoadData(void) { return 218; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_INVALID_PTX"; return 0; }
"""


@pytest.mark.parametrize(("capability", "verdict"), [("8.0", "INVALID_PTX"), ("9.0", "verified")])
def test_only_a_kernel_that_no_device_can_run_is_emulated(project, capability, verdict):
    """The stand-in for the driver has two GPUs of 8.6, and rejects all PTX."""
    compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", project.root / "libcuda.so.1"]
    subprocess.run(compiler, input=REJECTING_DRIVER, text=True, check=True)
    project.env |= {"LD_LIBRARY_PATH": str(project.root), "OPENED": str(project.root / "opened"), "DEVICE_ID": "3"}
    project.describe("k")
    project.configure(f'[backends.native]\ncompute_capability = "{capability}"\n')
    kernel = project.build("--target=cuda", "--verify", backends="native")["k"]
    assert verdict in (kernel["error"] or kernel["verdict"]) and (project.root / "opened").read_text() == "1"
