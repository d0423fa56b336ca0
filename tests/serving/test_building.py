"""`kbuild build model.mindir`."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import kbuild
from kbuild.model.mindir import read_model
from tests.support.running import ROOT
from tests.support.serving import MODELS, SCALE, some_tokens, tagged

TAGGER = (MODELS / "tagger.mindir").read_bytes()
EXAMPLES = ROOT / "examples/serving"


def build(project, data, *flags, name="tagger"):
    (project.src / f"{name}.mindir").write_bytes(data)
    (kernel,) = project.kernels("build", f"src/{name}.mindir", "-o", "out", *flags).values()
    return kernel


def changed(change):
    change(model := read_model(TAGGER))
    return model.SerializeToString()


def with_side_file(location):
    """The model, and what its side file holds."""
    model, data = read_model(TAGGER), b""
    for weight in model.graph.parameter:
        place = weight.external_data
        place.location, place.offset, place.length = location, len(data), len(weight.raw_data)
        data += weight.raw_data
        weight.ClearField("raw_data")
    return model.SerializeToString(), data


def assert_tags(library):
    for ours, theirs in zip(kbuild.load(library)(tokens := some_tokens(2, 5), SCALE), tagged(tokens), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_it_leaves_a_library_with_its_header_and_weights(built):
    names = {re.sub(r"\.[0-9a-f]{16}", "", path.name) for path in built.glob("tagger*")}
    assert names == {f"tagger.{suffix}" for suffix in ("o", "so", "json", "h", "safetensors", "runtime")}
    assert json.loads((built / "tagger.json").read_bytes())["model"]["version"] == 1


def test_the_cache_and_a_bundle_serve_a_model(project):
    assert build(project, TAGGER)["status"] == "built"
    assert project.run("cache", "export", "bundle.zip").returncode == 0
    project.forget_output()
    shutil.rmtree(project.cache)
    assert project.run("cache", "import", "bundle.zip").returncode == 0
    assert build(project, TAGGER)["status"] == "cached"
    assert_tags(project.out / "tagger.so")


def test_new_weights_replace_the_old_ones_and_a_failed_build_replaces_nothing(project):
    build(project, changed(lambda model: setattr(model.graph.parameter[0], "raw_data", bytes(160))))
    assert not kbuild.load(project.out / "tagger.so")(some_tokens(1, 2), SCALE)[0].any()
    build(project, TAGGER)
    before = project.published()
    assert build(project, TAGGER[:900])["status"] == "failed" and project.published() == before
    assert len(list(project.out.glob("*.safetensors"))) == 1
    assert_tags(project.out / "tagger.so")


def test_weights_in_a_side_file(project):
    model, data = with_side_file("weights/data_0")
    (project.src / "weights").mkdir()
    (project.src / "weights/data_0").write_bytes(data)
    build(project, model)
    assert_tags(project.out / "tagger.so")
    (project.src / "weights/data_0").write_bytes(data[:-1])
    assert "it is cut" in build(project, model)["error"]


@pytest.mark.parametrize("location", ["../outside", "link", "absolute"])
def test_a_side_file_stays_in_the_models_folder(project, location):
    outside = project.root / "outside"
    model, data = with_side_file(str(outside) if location == "absolute" else location)
    outside.write_bytes(data)
    (project.src / "link").symlink_to(outside)
    assert "outside its folder" in build(project, model)["error"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TAGGER[:900], "cut"),
        (b"", "MindIR"),
        (b"\xd8\x5e\x3a\x7f" + TAGGER, "is encrypted"),
        (changed(lambda model: setattr(model, "mind_ir_version", 99)), "of version 99"),
    ],
    ids=["cut", "empty", "encrypted", "newer"],
)
def test_a_file_that_cannot_be_read(project, data, cause):
    assert cause in build(project, data)["error"]


def test_every_op_without_a_rule_is_listed_with_its_place(project):
    error = build(project, (MODELS / "sorter.mindir").read_bytes())["error"]
    assert re.findall(r"(\w+) has no rule: Default/\1-op", error) == ["Sort", "Cummax"]


def test_a_name_stays_text(project):
    build(project, TAGGER, name=(name := '1 "é" $x*'))
    assert_tags(project.out / f"{name}.so")
    subprocess.run(["gcc", "-fsyntax-only", "-xc", "-"], input=(project.out / f"{name}.h").read_bytes(), check=True)


def test_fixed_sizes_bench_and_explain(project):
    dims = "--dim=tokens.0=2,tokens.1=5"
    build(project, TAGGER, dims)
    assert_tags(project.out / "tagger.so")
    with pytest.raises(ValueError, match=r"must have the shape \[2, 5\]"):
        kbuild.load(project.out / "tagger.so")(some_tokens(2, 4), SCALE)
    (timed,) = json.loads(project.run("bench", "src/tagger.mindir", dims, "--json").stdout)["kernels"]
    assert timed["seconds"]["native"] > 0
    assert "--dim gives them" in project.run("bench", "src/tagger.mindir").stdout
    assert "MatMul" in project.run("explain", "src/tagger.mindir").stdout


@pytest.mark.thorough(any_mindspore_python="2.7.1")
def test_the_examples_agree_with_mindspore_from_python_and_from_c(project, any_mindspore_python, is_thorough):
    names = ("encoder", "decoder", "resnet", "mobile")[: 4 if is_thorough else 2]
    subprocess.run([any_mindspore_python, EXAMPLES / "export.py", *names], cwd=project.src, check=True)
    project.kernels("build", *project.src.glob("*.mindir"), "-o", "out", "--verify")
    for name in names:
        state, saved = kbuild.load(project.out / f"{name}.so").open(), np.load(project.src / f"{name}.npz")
        for number in range(sum(key.endswith("output") for key in saved)):
            (output,) = state(*(saved[key] for key in saved if key.startswith(f"{number}.input")))
            np.testing.assert_allclose(output, saved[f"{number}.output"], rtol=1e-3, atol=1e-5)
    program = project.root / "encode"
    subprocess.run(["gcc", EXAMPLES / "encode.c", "-I", project.out, "-ldl", "-pthread", "-o", program], check=True)
    printed = subprocess.check_output([program, project.out, "3", "14", "15"]).split()
    (vectors,) = kbuild.load(project.out / "encoder.so")([[3, 14, 15]], [[1, 1, 1]])
    assert list(map(float, printed)) == pytest.approx(vectors[0, 0], rel=1e-5)
