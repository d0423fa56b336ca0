import json

import pytest

import kbuild
from tests.support.building import statuses
from tests.support.describe import Sketch


@pytest.fixture
def mixed(project):
    sketch = Sketch("open")
    x = sketch.input([-1, 4])
    x["symbolic_shape"] = [{"name": "rows", "max": 64}, "4"]
    (project.src / "open.info").write_bytes(sketch.text(sketch.op("Abs", x)))
    project.describe("fixed")
    return project


def test_the_values_are_in_the_key_of_dynamic_descriptions_only(mixed):
    mixed.build()
    kernels = mixed.build("--dim", "rows=8")
    assert (kernels["open"]["reason"], kernels["fixed"]["in_place"]) == ("the dimensions changed", True)
    assert mixed.build("--dim", "rows = 8, unused=1")["open"]["in_place"]
    assert statuses(mixed.build("--dim=rows=9")) == {"open": "built", "fixed": "cached"}
    assert mixed.kernels("rebuild", "out", "--backend=one")["open"]["in_place"]
    assert "float32[9, 4]" in mixed.run("explain", "src/open.info", "-o", "out", "--backend=one").stdout
    assert (mixed.build()["open"]["reason"], len(mixed.calls())) == ("the dimensions changed", 4)


def test_a_specialised_kernel_verifies(mixed):
    report = kbuild.build(mixed.src / "open.info", mixed.out, dims={"rows": 5}, verify=True)
    assert report.kernels[0].verdict == "verified"
    assert "dynamic" not in json.loads(mixed.published()["open.json"])["schedules"]


def test_wrong_values(mixed):
    for command in ("build", "check"):
        assert "its max is 64" in mixed.kernels(command, "src", "--backend=one", "--dim=rows=65")["open"]["error"]
    assert "--dim rows=N" in mixed.build("--dim=columns=1")["open"]["error"]
    for dims in ("rows=-1", "rows", "=3", "rows=1.5", "rows=1,rows=2"):
        assert mixed.run("build", "src", f"--dim={dims}").returncode == 2
