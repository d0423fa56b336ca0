"""A call that cannot go on raises, and leaves the kernel and its inputs as they were."""

import subprocess
import sys

import numpy as np
import pytest

import kbuild
from kbuild.verify import verify
from tests.support.describe import Sketch
from tests.support.native import files_of

REFUSED = """
import resource, sys, numpy as np, kbuild
kernel, a, b = kbuild.load(sys.argv[1]), np.ones((64, 4), "f") / 4, np.ones((4, 300_000), "f") * 20
limits = resource.getrlimit(resource.RLIMIT_AS)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (30 << 20), limits[1]))
for _ in range(6):  # more often than there are kept blocks
    try:
        kernel(a, b)
    except MemoryError as error:
        print(isinstance(error, kbuild.KbuildError), error)
resource.setrlimit(resource.RLIMIT_AS, limits)
print(kernel(a, b)[0][0, 0])
"""


def lookup(name, rows=6, count=5000):
    """Adds some rows of a table to a total, by indices that it works out."""
    s = Sketch(name)
    table, total, indices = s.input([rows, 40]), s.input([40]), s.input([count], "int32")
    found = s.op("Gather", table, s.op("Sub", indices, s.constant(1, "int32")), shape=[count, 40], axis=0)
    return s.text(s.op("AssignAdd", total, s.op("ReduceSum", found, shape=[40], axis=[0]), shape=[1]))


def gram(name, width):
    s = Sketch(name)
    wide = s.op("Tanh", s.op("MatMul", s.input([64, 4]), s.input([4, width]), shape=[64, width]))
    return s.text(s.op("MatMul", wide, wide, shape=[64, 64], transpose_b=True))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    output, two = tmp_path_factory.mktemp("kernels"), Sketch("two")
    x, rows = two.input([4, 3]), [two.input([2, 1], "int64") for _ in range(2)]
    second = two.op("TensorScatterAdd", x, rows[1], two.op("GatherNd", x, rows[0], shape=[2, 3]))
    descriptions = [lookup("static"), lookup("dynamic", -1, -1), two.text(second)]
    report = kbuild.build(descriptions, output, no_cache=True, verify=True)
    assert [kernel.verdict for kernel in report.kernels] == ["verified"] * 3
    assert kbuild.build([gram("static gram", 300_000), gram("dynamic gram", -1)], output, no_cache=True).ok
    return output


@pytest.mark.parametrize("name", ("static", "dynamic"))
@pytest.mark.parametrize(("place", "index"), [(0, 7), (2500, -6), (-1, 2**31 - 1)])
def test_an_index_out_of_range_raises_and_nothing_is_assigned(folder, name, place, index):
    kernel, table, total = kbuild.load(folder / f"{name}.so"), np.ones((6, 40), "f"), np.zeros(40, "f")
    indices = np.resize(np.int32([6, -5]), 5000)
    wrong = indices.copy()
    wrong[place] = index
    with pytest.raises(IndexError, match=rf"Gather \(op_desc\[1\]\) .*, in the kernel {name}") as raised:
        kernel(table, total, wrong)
    assert isinstance(raised.value, kbuild.KbuildError) and not total.any()
    kernel(table, total, indices)
    assert (total == 5000).all()


@pytest.mark.parametrize(
    ("first", "second", "op"), [(-1, 0, "GatherNd"), (0, 4, "TensorScatterAdd"), (4, 4, "GatherNd")]
)
def test_the_first_op_that_fails_is_named(folder, first, second, op):
    with pytest.raises(IndexError, match=f"{op} .* takes indices from 0 to 3"):
        kbuild.load(folder / "two.so")(np.ones((4, 3), "f"), np.int64([[1], [first]]), np.int64([[second], [1]]))


@pytest.mark.parametrize("name", ("static gram", "dynamic gram"))
def test_a_refused_workspace_raises_and_the_next_call_works(folder, name):
    done = subprocess.run([sys.executable, "-c", REFUSED, folder / f"{name}.so"], capture_output=True, text=True)
    *errors, result = done.stdout.splitlines() or [done.stderr]
    assert len(errors) == 6 and errors[0].startswith(f"True out of memory: the kernel {name} was refused "), done.stderr
    assert result == "300000.0"


def test_verification_catches_a_kernel_that_goes_on():
    s = Sketch()
    description = s.parse(s.op("Gather", s.input([6]), s.input([5000], "int32"), shape=[5000], axis=0))
    graph = description.graph
    heedless = description._replace(graph=graph._replace(status=graph.status._replace(id=-1, value=(0,))))
    assert "goes on, though Gather" in verify(description, files_of(heedless)).reason
