import contextlib
import ctypes
import functools
import math
import subprocess
import sys

import numpy as np
import pytest

from kbuild.compiler.cpu.target import NAMED
from kbuild.compiler.llvm.math import FUNCTIONS, constant_power
from kbuild.description.graph import TRANSCENDENTAL
from tests.support.math_kernels import DTYPES, HOST, Kernel, arity, can_run, full_lanes, kernel, library, loop_text
from tests.support.math_truth import errors, random_inputs, special_inputs, truth

CPUS = {"host": HOST, "x86-64-v2": NAMED["x86-64-v2"], "armv8-a": NAMED["armv8-a"]}
SAMPLES = {"float": 30_000, "double": 1_500}
ULP_LIMITS = {
    **dict.fromkeys(FUNCTIONS, 2),
    **dict.fromkeys(("Exp", "Expm1", "Log", "Log1p", "Pow", "Sin", "Cos", "Tan", "Sinh", "Cosh"), 1.25),
    **dict.fromkeys(("Erf", "Tanh"), 1.5),
    **dict.fromkeys(("Erfc", "Asin", "Acosh"), 2.5),
    "Mod": 0,
}

every_function = pytest.mark.parametrize("name", FUNCTIONS)
both_types = pytest.mark.parametrize("element", DTYPES)


@pytest.fixture(params=CPUS)
def cpu(request):
    if not can_run(CPUS[request.param]):
        pytest.skip(f"cannot run code for {request.param} here")
    return CPUS[request.param]


@functools.cache
def hard_case(name, element):
    dtype = DTYPES[element]
    both = zip(special_inputs(name, dtype), random_inputs(name, dtype, SAMPLES[element]))
    operands = [np.concatenate(parts) for parts in both]
    return operands, truth(name, operands)


def assert_within(limit, results, operands, true):
    found = errors(results, true)
    at = np.argmax(found)
    assert found[at] <= limit, f"{[x[at] for x in operands]} gives {results[at]!r}, not {true.nearest[at]!r}"


def bits(results):
    return np.where(np.isnan(results), math.nan, results).view(f"u{results.itemsize}")


def test_every_primitive_has_a_function():
    assert set(FUNCTIONS) == TRANSCENDENTAL | {"Pow", "Mod"}


@both_types
@every_function
def test_errors_on_the_whole_domain(name, element, cpu):
    operands, true = hard_case(name, element)
    results = kernel(name, element, cpu)(*operands)
    assert_within(ULP_LIMITS[name], results, operands, true)
    if cpu != HOST and cpu.has_fma == HOST.has_fma:
        np.testing.assert_array_equal(bits(results), bits(kernel(name, element)(*operands)))


@both_types
@every_function
def test_a_lane_depends_on_neither_its_neighbours_nor_the_width(name, element):
    operands, _ = hard_case(name, element)
    alone = bits(kernel(name, element, HOST, 1)(*operands))
    for lanes in (None, 16, *((2, 32) if name in ("Log", "Mod", "Sin") else ())):
        np.testing.assert_array_equal(bits(kernel(name, element, HOST, lanes)(*operands)), alone)


@both_types
@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "x86-64-v4", "armv8-a"])
def test_no_target_calls_the_c_library(target, element):
    def every_one_in_turn(x, y):
        for name, function in FUNCTIONS.items():
            x = function(*(x, y)[: arity(name)])
        return x

    for lanes in (1, full_lanes(NAMED[target], element)):
        text = loop_text(every_one_in_turn, 2, element, NAMED[target], lanes)
        assert library(text, NAMED[target]).startswith(b"\x7fELF")  # linking raises on an outside symbol


@both_types
def test_powers_that_can_be_exact_are(element, cpu):
    dtype = DTYPES[element]
    info = np.finfo(dtype)
    wholes = [(x, y, x**y) for x in range(-300, 301) for y in range(54) if abs(x**y) <= 2 ** (info.nmant + 1)]
    roots = [(x**4, y / 4, x**y) for x in range(1, 28) for y in range(1, 6)]
    twos = [(2, y, 2.0**y) for y in range(info.minexp - info.nmant, info.maxexp)]
    first = [(x, 1, x) for x in hard_case("Exp", element)[0][0]]
    x, y, expected = np.array(wholes + roots + twos + first, dtype).T
    np.testing.assert_array_equal(bits(kernel("Pow", element, cpu)(x, y)), bits(expected))


@both_types
@pytest.mark.parametrize("y", [0, 1, 2, 3, 4, 7, 64, 65, -1, -2, -3, -64, 0.5, 1.5, 2.5, -0.5, -1.5, 0.3, math.inf])
def test_constant_powers(y, element):
    x = hard_case("Exp", element)[0][0][: SAMPLES[element] // 2]
    operands = [x, np.full_like(x, y)]
    text = loop_text(lambda base: constant_power(base, float(operands[1][0])), 1, element, HOST, 4)
    assert_within(1.5, Kernel(text, HOST)(x), operands, truth("Pow", operands))


@both_types
def test_the_longest_divisions_end_and_are_exact(element, cpu):
    dtype = DTYPES[element]
    random, info = np.random.default_rng(0), np.finfo(dtype)
    x = info.max * random.uniform(0.01, 1, 2000).astype(dtype)
    y = info.smallest_subnormal * np.rint(2 ** random.uniform(0, info.nmant + 3, 2000)).astype(dtype)
    np.testing.assert_array_equal(kernel("Mod", element, cpu)(x, y), np.fmod(x, y))


@contextlib.contextmanager
def mxcsr_with(flags):
    libm, saved = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()  # fenv_t, whose last word is MXCSR
    libm.fegetenv(saved)
    libm.fesetenv((ctypes.c_uint32 * 8)(*saved[:7], saved[7] | flags))
    try:
        yield
    finally:
        libm.fesetenv(saved)


@pytest.mark.skipif(HOST.arch != "x86_64", reason="sets an x86 register")
@pytest.mark.parametrize("flags", [0x8000, 0x8040], ids=["results", "results and operands"])
@pytest.mark.parametrize("target", ["host", "x86-64-v2"])
@both_types
def test_flushing_subnormals_hangs_nothing_and_spoils_only_tiny_numbers(element, target, flags):
    info = np.finfo(DTYPES[element])
    for name in FUNCTIONS:
        operands, true = hard_case(name, element)
        run = kernel(name, element, CPUS[target])
        with mxcsr_with(flags):
            results = run(*operands)
        tiny = np.any([abs(x) < info.tiny / info.eps**2 for x in (*operands, true.nearest)], axis=0)
        assert errors(results, true)[~tiny].max() <= ULP_LIMITS[name], name


@both_types
@every_function
def test_constant_operands(name, element):
    operands = [np.array([value], DTYPES[element]) for value in (1.75 if name == "Acosh" else 0.75, 0.5)[: arity(name)]]
    text = loop_text(lambda x: FUNCTIONS[name](*(x.like(float(each[0])) for each in operands)), 1, element, HOST, 4)
    assert_within(ULP_LIMITS[name], Kernel(text, HOST)(*operands), operands, truth(name, operands))


def test_the_measure_of_error_sees_each_kind_of_mistake():
    true = truth("Log", [np.float32([1, 0, -1, 4, 4])])
    wrong = np.float32([-0.0, -3e38, 0, math.nan, true.nearest[4] + 3 * true.ulp[4]])
    assert errors(wrong, true).round().tolist() == [math.inf] * 4 + [3]


def test_importing_is_light():
    script = "import sys, kbuild.compiler.llvm.math; print({'numpy', 'mpmath'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
