"""Listing and exporting kernels, near misses, and the stages that `explain` shows."""

import json
import shutil

import pytest

from kbuild.release import VERSION
from tests.support.building import statuses
from tests.support.describe import Sketch
from tests.support.running import ROOT


def listed(project, *words):
    return json.loads(project.run(*words, "--json").stdout)["kernels"]


@pytest.mark.parametrize("flags", [(), ("--no-cache",)])
def test_one_folders_kernels_are_exported_and_serve_another_cache(project, flags):
    project.kernels("build", project.describe("other", folder=project.root / "more"), "-o", "elsewhere")
    project.describe("k")
    project.build("--cpu=x86-64-v2", "--verify", *flags, backends="native")
    assert "exported 1 entries" in project.run("cache", "export", "b.zip", "--from", "out").stdout
    row = {"kernel": "k", "backend": "native", "target": "x86-64-v2", "release": VERSION, "verified": True}
    assert listed(project, "cache", "list", "b.zip") == [row]
    assert (
        listed(project, "cache", "list", "out") == listed(project, "explain", "out") == [row | {"ops": 1, "layer": ""}]
    )
    assert "other" in project.run("cache", "list").stdout

    shutil.rmtree(project.cache)
    project.forget_output()
    project.run("cache", "import", "b.zip")
    for flags, part in ((["--cpu=x86-64-v3"], "cpu"), (["--cpu=x86-64-v2", "--fast-math"], "numerics")):
        reason = project.build("--dry-run", *flags, backends="native")["k"]["reason"]
        assert f"differs in {part}: native built it for x86-64-v2, in kbuild {VERSION}" in reason
    assert statuses(project.build("--cpu=x86-64-v2", backends="native")) == {"k": "cached"}
    project.forget_output()
    project.describe("k", constant=2)
    assert "differs in description" in project.build("--cpu=x86-64-v2", backends="native")["k"]["reason"]


def test_an_edited_kernel_is_not_exported(project):
    project.describe("k")
    project.build()
    (project.out / "k.so").write_bytes(b"edited")
    done = project.run("cache", "export", "b.zip", "--from", "out")
    assert done.returncode == 1 and "rebuild" in done.stderr and not (project.root / "b.zip").exists()


def test_explain_shows_stages_and_why_they_are_apart(project):
    sketch = Sketch("k")
    product = sketch.op("MatMul", sketch.input([40, 30]), sketch.input([30, 20]), shape=[40, 20])
    total = sketch.op("ReduceSum", sketch.op("Tanh", product), sketch.constant([0], "int64"), shape=[20])
    (project.src / "k.info").write_bytes(sketch.text(total))
    first, second = json.loads(project.run("explain", "src/k.info", "--json").stdout)["stages"]
    assert (first["schedule"], first["flops"], first["bytes"]) == ("matmul", 48_000, 4 * (1200 + 600 + 800))
    assert second["apart"] == [[1, "a product's epilogue can neither reduce nor write into an input"]]
    assert "1 and 2 are not fused" in project.run("explain", "src/k.info").stdout
    assert "chain" in project.run("explain", ROOT / "examples/descriptions/Fused_Softmax.info").stdout
