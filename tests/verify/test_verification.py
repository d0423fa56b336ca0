"""`verify` on right kernels, and on kernels that are wrong in the ways that compilers get them wrong."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kbuild.verify import verify
from tests.support.c_kernels import c_kernel
from tests.support.describe import Sketch

XY = "float *x, float *y"
SCALE = "for (int i = 0; i < 1000; i++) y[i] = x[i] * 0.1f;"


def scaled(**top_level):
    s = Sketch(**top_level)
    return s.parse(s.op("Mul", s.input([1000]), s.constant(0.1)))


def summed(count):
    s = Sketch()
    x = s.input([count])
    return s.parse(s.op("ReduceSum", s.op("Mul", x, x), shape=[1], axis=[0]))


def test_a_right_kernel_is_verified(tmp_path):
    assert verify(scaled(), c_kernel(tmp_path, XY, SCALE)) == ("verified", "")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (SCALE.replace("1000", "999"), "at [999]"),
        (SCALE.replace("0.1f", "0.10000001f"), "output 0 is"),
        (SCALE.replace("y[i] =", "y[i] +="), "1,000 of 1,000 elements are wrong"),
        (SCALE + "y[1000] = 0;", "wrote past the end of output 0"),
        (SCALE + "y[-1] = 0;", "wrote before output 0"),
        (SCALE + "x[7] = 0;", "changed input 0"),
        (SCALE + "host->malloc(100);", "did not free 100 bytes"),
        (SCALE + "void *p = host->malloc(8); host->free(p); host->free(p);", "freed memory that was not allocated"),
        (SCALE + "char *p = host->malloc(9); p[9] = 0; host->free(p);", "wrote past the end of a block"),
        (SCALE + "float *p = host->malloc(4); y[0] += *p; host->free(p);", "at [0]"),
    ],
)
def test_a_wrong_kernel_is_caught(tmp_path, body, reason):
    verdict = verify(scaled(), c_kernel(tmp_path, XY, body))
    assert verdict.status == "wrong"
    assert reason in verdict.reason


@pytest.mark.parametrize(
    "stray",
    [
        "volatile float beyond = x[1000];",
        "y[1001] = 0;",
        "volatile char *p = host->malloc(64); p[64]; host->free((void *)p);",
        "if ((uintptr_t)x % 16) *(volatile int *)0 = 0;",  # as an aligned load does
    ],
)
def test_an_overrun_or_a_guess_at_alignment_kills_the_process(tmp_path, stray):
    program = "import pickle, sys, kbuild.verify as r; r.verify(*pickle.load(sys.stdin.buffer))"
    job = pickle.dumps((scaled(), c_kernel(tmp_path, XY, SCALE + stray)))
    assert subprocess.run([sys.executable, "-c", program], input=job).returncode == -signal.SIGSEGV


@pytest.mark.parametrize("count", [100, 3_000_000])
@pytest.mark.parametrize(("skipped", "status"), [("0", "verified"), ("i == N - 1", "wrong"), ("i == 0", "wrong")])
def test_a_sum_that_misses_one_element_is_caught(tmp_path, count, skipped, status):
    body = f"double s = 0; for (int i = 0; i < N; i++) if (!({skipped})) s += x[i] * x[i]; *y = s;"
    assert verify(summed(count), c_kernel(tmp_path, XY, body, f"#define N {count}")).status == status


@pytest.mark.parametrize(("step", "status"), [("count", "verified"), ("2", "wrong")])
def test_tasks_learn_the_thread_count_from_the_launch(tmp_path, step, status):
    task = f"""int task(int id, int count, void *data) {{
        float **args = data;
        for (int i = id; i < 1000; i += {step}) args[2][i] = args[1][i] * 0.1f;
        return 0;
    }}"""
    assert verify(scaled(), c_kernel(tmp_path, XY, "host->launch(task, args, 0);", task)).status == status


@pytest.mark.parametrize(("ulps", "status"), [(0, "verified"), (3, "verified"), (10, "wrong")])
def test_a_function_may_be_a_few_ulps_off(tmp_path, ulps, status):
    s = Sketch()
    description = s.parse(s.op("Exp", s.input([1000])))
    body = f"for (int i = 0; i < 1000; i++) {{ y[i] = exp(x[i]); ((int *)y)[i] += {ulps}; }}"
    assert verify(description, c_kernel(tmp_path, XY, body)).status == status


def test_only_another_compiler_may_rearrange_arithmetic(tmp_path):
    s = Sketch()
    description = s.parse(s.op("Add", s.op("Mul", s.input([1000]), s.constant(0.1)), s.constant(0.1)))
    fused = "for (int i = 0; i < 1000; i++) y[i] = fmaf(x[i], 0.1f, 0.1f);"
    assert verify(description, c_kernel(tmp_path, XY, fused)).status == "wrong"
    assert verify(description, c_kernel(tmp_path, XY, fused, target=None)).status == "verified"
    assert verify(description, c_kernel(tmp_path, XY, fused.replace("1f,", "1001f,"), target=None)).status == "wrong"


@pytest.mark.parametrize(("body", "status"), [("x[i] = v[i]", "verified"), ("y[0] = v[i]", "wrong")])
def test_an_assignment_is_checked_in_its_input_and_not_in_its_result(tmp_path, body, status):
    s = Sketch()
    description = s.parse(s.op("Assign", s.input([9]), s.input([9]), shape=[1]))
    files = c_kernel(tmp_path, "float *x, float *v, float *y", f"for (int i = 0; i < 9; i++) {body};")
    assert verify(description, files).status == status


@pytest.mark.parametrize(("choice", "status"), [("*c ? *a : *b", "verified"), ("*a", "wrong"), ("*b", "wrong")])
def test_both_sides_of_a_single_flag_are_tried(tmp_path, choice, status):
    s = Sketch()
    description = s.parse(s.op("Select", s.input([1], "bool"), s.input([1]), s.input([1]), dtype="float32"))
    assert (
        verify(description, c_kernel(tmp_path, "char *c, float *a, float *b, float *y", f"*y = {choice};"))[0] == status
    )


@pytest.mark.parametrize(("result", "status"), [("a[i] < b[i]", "verified"), ("a[i] <= b[i]", "wrong")])
def test_comparisons_meet_ties(tmp_path, result, status):
    s = Sketch()
    description = s.parse(s.op("Less", s.input([500]), s.input([500]), dtype="bool"))
    files = c_kernel(tmp_path, "float *a, float *b, char *y", f"for (int i = 0; i < 500; i++) y[i] = {result};")
    assert verify(description, files).status == status


def test_a_description_for_a_device_may_have_been_built_for_the_cpu(tmp_path):
    assert verify(scaled(process="cuda"), c_kernel(tmp_path, XY, SCALE, target=None)).status == "verified"


def test_only_the_native_compiler_is_given_a_divisor_of_zero(tmp_path):
    s = Sketch()
    description = s.parse(s.op("RealDiv", s.input([500], "int32"), s.input([500], "int32")))
    arguments, body = "int *a, int *b, int *y", "for (int i = 0; i < 500; i++) y[i] = b[i] ? a[i] / b[i] : 5;"
    assert verify(description, c_kernel(tmp_path, arguments, body)).status == "wrong"
    assert verify(description, c_kernel(tmp_path, arguments, body, target=None)).status == "verified"


def test_a_missing_symbol_is_wrong(tmp_path):
    verdict = verify(scaled(), c_kernel(tmp_path, XY, SCALE, name="other"))
    assert verdict == ("wrong", "the kernel does not export Fused_test_kernel")


def test_what_cannot_be_run_is_not_verified_and_says_why(tmp_path):
    files = c_kernel(tmp_path, XY, SCALE)
    other = "aarch64" if os.uname().machine == "x86_64" else "x86_64"
    exotic = {"arch": os.uname().machine, "features": ["made-up"]}
    s = Sketch()
    verdicts = {
        "not a CPU kernel": verify(scaled(process="aicore"), c_kernel(tmp_path, XY, SCALE, name="other", target=None)),
        f"built for {other}": verify(scaled(), c_kernel(tmp_path, XY, SCALE, target={"arch": other})),
        "lacks made-up": verify(scaled(), c_kernel(tmp_path, XY, SCALE, target=exotic)),
        "unknown op": verify(s.parse(s.op("Custom", s.input([4]))), files),
        "too large": verify(summed(2**33), files),
        "cannot run here": verify(scaled(), files | {".so": b"no library"}),
    }
    for reason, verdict in verdicts.items():
        assert verdict.status == "not verified"
        assert reason in verdict.reason


def test_a_result_that_is_all_rounding_noise_is_not_called_verified(tmp_path):
    s = Sketch()
    x = s.input([8])
    noise = s.op("Sub", s.op("Exp", x), s.op("Exp", x))
    verdict = verify(s.parse(s.op("Div", x, noise)), c_kernel(tmp_path, XY, ""))
    assert verdict.status == "not verified"
    assert "output 0" in verdict.reason


def test_kernels_are_unloaded(tmp_path):
    files = c_kernel(tmp_path, XY, SCALE)
    before, maps = os.listdir("/proc/self/fd"), Path("/proc/self/maps")
    loaded = maps.read_text().count("memfd:kernel")  # by earlier tests
    assert verify(scaled(), files).status == "verified"
    assert os.listdir("/proc/self/fd") == before
    assert maps.read_text().count("memfd:kernel") <= loaded
