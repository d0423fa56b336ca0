"""Values at the edges of types and sizes."""

import mmap
import threading

import numpy as np
import psutil
import pytest

from kbuild.description.dtypes import DTYPES, FLOATS, INTEGERS
from kbuild.description.graph import COMPARISONS
from kbuild.reference import numpy_type
from kbuild.runtime.loader import Kernel
from kbuild.verify import Runtime
from tests.support.describe import Sketch
from tests.support.native import HOST, assert_right, files_of, results_of, runnable

ARITHMETIC = ("Add", "Sub", "Mul", "RealDiv", "FloorDiv", "Mod", "FloorMod", "Pow", "Maximum", "Minimum")
UNARY = ("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Rsqrt", "Reciprocal", "Exp", "Log", "Tanh")


@pytest.fixture(params=("host", "x86-64-v2"))
def cpu(request):
    return HOST if request.param == "host" else runnable(request.param)


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.is_integer:
        small = [n for n in (-7, -2, -1, 0, 1, 2, 3, 7, 64) if n >= dtype.least]
        return np.array([dtype.least, dtype.least + 1, *small, dtype.greatest - 1, dtype.greatest], dtype.name)
    sizes = [0, 1e-42, 6e-8, 1e-5, 0.5, 1, 1.5, 2.5, 3, 300, 65519, 65520, 2.0**31, 3e9, 2.0**63, 1e19, 3e38, np.inf]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *np.negative(sizes), np.nan]).astype(numpy_type(dtype))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_every_pair_of_edge_values(dtype, cpu):
    values, sketch = edge_values(dtype), Sketch()
    x, y = (sketch.input([values.size**2], dtype.name) for _ in range(2))
    outputs = [sketch.op(name, x, y) for name in ARITHMETIC]
    outputs += [sketch.op(name, x, y, dtype="bool") for name in sorted(COMPARISONS)]
    outputs += [sketch.op(name, x) for name in (UNARY if dtype.kind == "f" else UNARY[:3])]
    inputs = [np.repeat(values, values.size), np.tile(values, values.size)]
    assert assert_right(sketch.parse(*outputs), cpu, inputs=inputs).status == "verified"


@pytest.mark.parametrize("dtype", (DTYPES["bool"], *FLOATS, *INTEGERS), ids=str)
def test_every_cast_of_edge_values(dtype, cpu):
    values, sketch = edge_values(dtype), Sketch()
    x = sketch.input(values.shape, dtype.name)
    description = sketch.parse(*(sketch.op("Cast", x, dtype=name) for name in DTYPES))
    assert assert_right(description, cpu, inputs=[values]).status == "verified"


@pytest.mark.parametrize("name", ("float16", "bfloat16"))
def test_every_16_bit_float_widens_and_every_midpoint_rounds_to_even(name, cpu):
    short = numpy_type(DTYPES[name])
    every = np.arange(1 << 16, dtype=np.uint16).view(short)
    with np.errstate(invalid="ignore", over="ignore"):
        wide = every.astype(np.float32)
        midpoints = wide / 2 + np.roll(wide, 1) / 2
        near = np.concatenate([midpoints, np.nextafter(midpoints, 0), np.nextafter(midpoints, np.inf)])
        expected = near.astype(short).astype(np.float32)
    sketch = Sketch()
    widened = sketch.op("Cast", sketch.input(every.shape, name), dtype="float32")
    narrowed = sketch.op("Cast", sketch.input(near.shape), dtype=name)
    outputs = results_of(sketch.parse(widened, narrowed), every, near, cpu=cpu).outputs
    np.testing.assert_array_equal(outputs[0], wide)
    np.testing.assert_array_equal(outputs[1].astype(np.float32), expected)


def test_complex_numbers_are_computed_and_moved():
    sketch = Sketch()
    x, y = sketch.input([5, 19], "complex64"), sketch.input([19], "complex64")
    turned = sketch.op("Transpose", sketch.op("Mul", x, y), shape=[19, 5], perm=[1, 0])
    a = (np.arange(95) + 1j * np.arange(95)[::-1]).astype(np.complex64).reshape(5, 19)
    np.testing.assert_array_equal(results_of(sketch.parse(turned), a, a[1]).outputs[0], (a * a[1]).T)


def test_indices_out_of_range_touch_nothing():
    sketch = Sketch()
    table, indices = sketch.input([4, 9]), sketch.input([4], "int64")
    gathered = sketch.op("Gather", table, indices, sketch.constant([0], "int64"))
    scattered = sketch.op("UnsortedSegmentSum", table, indices, num_segments=4)
    rows = np.arange(36, dtype=np.float32).reshape(4, 9)
    found = results_of(sketch.parse(gathered, scattered), rows, np.array([2, 4, -(2**63), 2**40])).outputs
    np.testing.assert_array_equal(found[0], [rows[2], *np.zeros((3, 9))])
    np.testing.assert_array_equal(found[1], [*np.zeros((2, 9)), rows[0], np.zeros(9)])


def call(description, *arrays, threads=2):
    runtime = Runtime(threads)
    with Kernel(files_of(description)[".so"], description.name) as kernel:
        kernel.bind(runtime.address, arrays)()
    runtime.finish()
    return runtime


@pytest.mark.parametrize(("shape", "axes"), [([10**8], [0]), ([10**8 // 4, 4], [0]), ([10**4, 2, 5000], [0, 2])])
def test_a_sum_of_a_hundred_million_tenths(shape, axes):
    sketch = Sketch()
    kept = [n for axis, n in enumerate(shape) if axis not in axes] or [1]
    total = sketch.op("ReduceSum", sketch.input(shape), sketch.constant(axes, "int64"), shape=kept)
    found = np.zeros(kept, np.float32)
    call(sketch.parse(total), np.full(shape, 0.1, np.float32), found)
    np.testing.assert_allclose(found, 10**7 / kept[0], rtol=1e-6)


@pytest.mark.skipif(psutil.virtual_memory().total < 8 << 30, reason="needs 2 GiB of free memory")
def test_more_than_two_to_the_31_elements():
    rows, columns, sketch = 2**16 + 1, 2**15 + 1, Sketch()
    x = sketch.input([rows, columns], "uint8")
    doubled = sketch.op("Add", x, sketch.input([columns], "uint8"))
    greatest = sketch.op("ReduceMax", x, sketch.constant([1], "int64"), shape=[rows])
    # Pages that are only read cost no memory.
    source = np.frombuffer(mmap.mmap(-1, rows * columns, flags=mmap.MAP_PRIVATE), np.uint8).reshape(rows, columns)
    source[-1, -1], source[-2, 5] = 7, 9
    sums, maxima = np.empty_like(source), np.empty(rows, np.uint8)
    call(sketch.parse(doubled, greatest), source, np.ones(columns, np.uint8), sums, maxima)
    assert (sums[-1, -1], sums[-2, 5], sums.min()) == (8, 10, 1)
    assert (maxima[-2], maxima[-1], maxima[:-2].max()) == (9, 7, 0)


@pytest.mark.parametrize("skew", (0, 1))
def test_results_that_bypass_the_cache(skew):
    size, sketch = HOST.last_cache_bytes // 8 + 1, Sketch()
    description = sketch.parse(sketch.op("Neg", sketch.input([size])))
    x, found = np.arange(size, dtype=np.float32), np.zeros(size + 2, np.float32)
    call(description, x, found[skew:])
    np.testing.assert_array_equal(found, [*[0] * skew, *-x, *[0] * (2 - skew)])


@pytest.mark.parametrize("gap", (0, 16, 128, 1001))
def test_two_results_that_bypass_the_cache_at_any_distance(gap):
    size, sketch = HOST.last_cache_bytes // 8, Sketch()
    source = sketch.input([size])
    description = sketch.parse(sketch.op("Neg", source), sketch.op("Add", source, source))
    x, found = np.arange(size, dtype=np.float32), np.zeros(2 * size + gap, np.float32)
    call(description, x, found, found[size + gap :])
    np.testing.assert_array_equal(found, np.concatenate([-x, np.zeros(gap), 2 * x]))


def test_an_assigned_input_may_be_another_input_too():
    sketch = Sketch()
    target, alias = sketch.input([40, 40]), sketch.input([40, 40])
    turned = sketch.op("Transpose", alias, perm=[1, 0])
    assigned = sketch.op("Assign", target, turned, shape=[1])
    x, doubled = np.arange(1600, dtype=np.float32).reshape(40, 40), np.zeros((40, 40), np.float32)
    before = x.copy()
    call(sketch.parse(assigned, sketch.op("Add", alias, alias)), x, x, np.zeros(1, np.float32), doubled)
    np.testing.assert_array_equal(x, before.T)
    np.testing.assert_array_equal(doubled, 2 * before)


@pytest.mark.parametrize("axes", ([0], [1], [0, 1]))
def test_a_sum_is_the_same_on_any_number_of_threads(axes):
    sketch = Sketch()
    total = sketch.op(
        "ReduceSum", sketch.input([999, 999]), sketch.constant(axes, "int64"), shape=[999] * (2 - len(axes))
    )
    description, x = sketch.parse(total), np.random.default_rng(0).normal(size=(999, 999)).astype(np.float32)
    results = [np.zeros(description.graph.outputs[0].declared.shape, np.float32) for _ in range(3)]
    for threads, found in zip((1, 2, 7), results):
        assert call(description, x, found, threads=threads).launches >= 1
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()


def test_independent_graphs_share_one_launch_and_small_ones_take_none():
    for size, launches in ((1 << 18, 1), (100, 0)):
        sketch = Sketch()
        description = sketch.parse(*(sketch.op("Neg", sketch.input([size + n])) for n in range(3)))
        arrays = [np.ones(size + n % 3, np.float32) for n in range(6)]
        assert call(description, *arrays).launches == launches
        assert all((found == -1).all() for found in arrays[3:])


def test_a_kernel_runs_on_a_small_stack():
    sketch = Sketch()
    product = sketch.op(
        "MatMul", sketch.op("Tanh", sketch.input([200, 300])), sketch.input([300, 400]), shape=[200, 400]
    )
    description = sketch.parse(sketch.op("CumSum", product, sketch.constant([1], "int64")))
    arrays = [np.full(shape, 99, np.float32) for shape in ((200, 300), (300, 400), (200, 400))]
    runtime = Runtime(1)
    with Kernel(files_of(description)[".so"], description.name) as kernel:
        usual = threading.stack_size(64 << 10)
        thread = threading.Thread(target=kernel.bind(runtime.address, arrays))
        thread.start()
        threading.stack_size(usual)
        thread.join()
    assert arrays[2][-1, -1] == 99 * 300 * 400


def test_a_convolution_with_a_deep_window_stays_accurate():
    sketch = Sketch()
    image, window = sketch.input([1, 64, 65, 64], layout="NHWC"), sketch.input([2, 64, 64, 64], layout="NHWC")
    result = sketch.op("Conv2D", image, window, shape=[1, 1, 2, 2], layout="NHWC", stride=[1] * 4, dilation=[1] * 4)
    (found,) = results_of(sketch.parse(result), np.full(image["shape"], 0.1), np.ones(window["shape"])).outputs
    np.testing.assert_allclose(found, 0.1 * 64**3, rtol=1e-4)


@pytest.mark.parametrize("length", (9, 5000))
@pytest.mark.parametrize(("name", "extreme"), [("ReduceMax", np.nanmax), ("ReduceMin", np.nanmin)])
def test_a_nan_wins_a_reduction_only_as_its_first_element(name, extreme, length):
    sketch = Sketch()
    description = sketch.parse(sketch.op(name, sketch.input([3, length]), sketch.constant([1], "int64"), shape=[3]))
    x = np.random.default_rng(0).normal(size=(3, length)).astype(np.float32)
    x[0, 0] = x[1, 1] = x[1, -1] = np.nan
    np.testing.assert_array_equal(results_of(description, x).outputs[0], [np.nan, *extreme(x[1:], axis=1)])


@pytest.mark.parametrize(
    ("dtype", "inner", "epsilon", "y", "quotient"),
    [
        ("float32", "Sqrt", 1e-8, 0, np.nan),
        ("float32", "Sqrt", 0, 0, -np.inf),
        ("float16", "Sqrt", 1e-8, 0, -np.inf),  # which is 0 as a float16
        ("float32", "Sqrt", -1, 1, -np.inf),
        ("float32", "Neg", 1, 1, -np.inf),
    ],
)
def test_nan_over_a_divisor_that_only_seems_kept_from_zero(dtype, inner, epsilon, y, quotient):
    sketch = Sketch()
    dividend = sketch.input([1], dtype)
    divisor = sketch.op("Add", sketch.op(inner, sketch.input([1], dtype)), sketch.constant(epsilon, dtype))
    description = sketch.parse(sketch.op("RealDiv", dividend, divisor))
    found = results_of(description, np.array([np.nan], dtype), np.array([y], dtype)).outputs[0]
    np.testing.assert_array_equal(found, [quotient])


@pytest.mark.parametrize(("name", "function"), [("Tanh", np.tanh), ("Sinh", np.sinh), ("Log1p", np.log1p)])
def test_a_float16_function_that_takes_its_sign_from_a_float64(name, function):
    sketch = Sketch()
    description = sketch.parse(sketch.op(name, sketch.op("Cast", sketch.input([1], "float64"), dtype="float16")))
    np.testing.assert_array_equal(results_of(description, np.array([-0.5])).outputs[0], np.float16(function(-0.5)))


@pytest.mark.parametrize(
    "name", ["RealDiv", "FloorDiv", "Mod", "FloorMod", "Pow", "Maximum", "Minimum", "Mul", "Atan2"]
)
@pytest.mark.parametrize("side", [0, 1])
def test_a_constant_behaves_as_the_same_input_would(name, side):
    edges = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -0.5, 2, 3, -2.5])
    sketch = Sketch()
    x, given = sketch.input([len(edges)]), sketch.input([len(edges), 1])

    def applied(other, shape):
        return sketch.op(name, *[x, other][:: 1 - 2 * side], shape=shape)

    of_constants = [applied(sketch.constant(float(value)), x["shape"]) for value in edges]
    description = sketch.parse(applied(given, [len(edges)] * 2), *of_constants)
    of_inputs, *rows = results_of(description, edges, edges[:, None]).outputs
    np.testing.assert_allclose(np.stack(rows), of_inputs, rtol=1e-6)


@pytest.mark.parametrize(("before", "is_set", "after"), [(0, False, 0), (1, False, 1), (0, True, 1), (1, True, 1)])
def test_elem_any_sets_a_flag_and_never_clears_it(before, is_set, after):
    sketch = Sketch()
    flag, found = sketch.input([1]), sketch.op("ElemAny", sketch.input([50], "bool"), shape=[1], dtype="float32")
    description = sketch.parse(sketch.op("Assign", flag, found))
    assert results_of(description, np.float32([before]), np.arange(50) * is_set == 7).written[0] == after


def test_a_write_that_waits_for_a_copy_is_whole_after_a_tiled_stage():
    """Two inputs swap through a transpose, so the new values wait in buffers that outlive the tiles."""
    s = Sketch()
    x, y = s.input([512, 512]), s.input([512, 512])
    softened = s.op("Softmax", x, axis=-1)
    assigned = [s.op("Assign", y, softened, shape=[1]), s.op("Assign", x, s.op("Transpose", y, perm=[1, 0]), shape=[1])]
    assert assert_right(s.parse(*assigned)).status == "verified"
