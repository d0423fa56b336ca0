"""The blockDim selector: against MindSpore's `select_best`, and end to end."""

import hashlib
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.building import Project
from tests.support.describe import Sketch
from tests.support.vendor import cann_environment, mindspore_scripts, scaled_sum

BACKENDS = ("a", "b", "c")
# util.py imports all of MindSpore only for its logger, and for a table that `select_best` does not read.
SELECT_BEST = """
import os, runpy, sys
from unittest.mock import Mock
sys.modules["mindspore"] = sys.modules["mindspore._extends.parallel_compile.akg_compiler.tbe_topi"] = Mock()
select_best = runpy.run_path(sys.argv[1])["select_best"]
for name in sys.argv[2:]:
    try:
        select_best([f"made/{backend}" for backend in "abc"], "theirs", name)
    except (KeyError, ValueError) as error:
        print(name)
"""


@pytest.fixture
def project(tmp_path):
    """Each backend hands over whatever `made/<backend>` has for the kernel."""
    project = Project(tmp_path)
    script = (
        'k=made/$0/$(basename "$1" .info); for f in "$k".*; do [ -e "$f" ] && cp "$f" "$2"; done; [ ! -e "$k-fails" ]'
    )
    for backend in BACKENDS:
        (tmp_path / "made" / backend).mkdir(parents=True)
    project.configure(
        "".join(
            f'[backends.{name}]\ntargets = ["aicore"]\ninputs = ["made/{name}"]\n'
            f"command = {json.dumps(['sh', '-c', script, name, '{info}', '{out}'])}\n"
            for name in BACKENDS
        )
    )
    return project


def make(project, name, backend, suffixes=(".o", ".so"), text=None, **metadata):
    project.describe(name, process="aicore")
    stem, binary = project.root / "made" / backend / name, f"by {backend}".encode()
    for suffix in suffixes:
        stem.with_suffix(suffix).write_bytes(binary)
    metadata = {"kernelName": f"{name}_kernel0", "sha256": hashlib.sha256(binary).hexdigest(), **metadata}
    stem.with_suffix(".json").write_text(json.dumps(metadata) if text is None else text)


def both_selections(project, python, names):
    """The files that MindSpore chose, the kernels on which it raised, and kbuild's report."""
    (project.root / "theirs").mkdir()
    command = [python, "-c", SELECT_BEST, mindspore_scripts(python) / "util.py", *names]
    raised = subprocess.check_output(command, cwd=project.root, text=True).split()
    return project.published(project.root / "theirs"), raised, project.build(backends="a,b,c")


def kernel_files(project):
    return {name: data for name, data in project.published().items() if not name.startswith(".")}


def test_random_candidates_give_mindspores_choice(project, mindspore_python):
    draw = random.Random(4)
    names = [f"k{number}" for number in range(150)]
    for name in names:
        project.describe(name, process="aicore")
        for backend in draw.sample(BACKENDS, draw.randint(0, 3)):
            suffixes = draw.choice([(".o", ".so"), (".o", ".so"), ()])
            make(project, name, backend, suffixes, blockDim=draw.choice([-1, 0, 1, 1, 2, 2, 32, 48]))
    theirs, raised, kernels = both_selections(project, mindspore_python, names)
    assert not raised
    assert kernel_files(project) == theirs
    assert {kernel["backend"] for kernel in kernels.values()} == {*BACKENDS, None}


def test_the_intended_differences(project, mindspore_python):
    make(project, "only_an_object", "b", [".o"], blockDim=8)  # as TBE writes it; MindSpore demands a .so
    make(project, "no_block_dim", "b")  # counts as 1; MindSpore raises
    make(project, "broken_json", "b", text='{"blockDim": 8')  # loses; MindSpore raises
    make(project, "wrong_hash", "b", blockDim=8, sha256="0" * 64)  # loses; MindSpore takes it
    names = ["only_an_object", "no_block_dim", "broken_json", "wrong_hash"]
    for name in names:
        make(project, name, "a", blockDim=1)
    theirs, raised, kernels = both_selections(project, mindspore_python, names)
    assert [kernels[name]["backend"] for name in names] == ["b", "b", "a", "a"]
    assert raised == ["no_block_dim", "broken_json"]
    assert (theirs["only_an_object.o"], theirs["wrong_hash.o"]) == (b"by a", b"by b")


def test_the_report_says_why_each_backend_lost(project):
    reasons = {
        "fails": "exited with status 1",
        "silent": "wrote no silent.json",
        "broken": "broken .json",
        "hash": "sha256 does not match",
        "bare": "wrote no binary",
        "fewer": "blockDim of 1 is less than 2",
        "tie": "ties with a later",
    }
    make(project, "fails", "a", blockDim=8)
    (project.root / "made/a/fails-fails").touch()
    make(project, "broken", "a", text="")
    make(project, "hash", "a", blockDim=8, sha256="0" * 64)
    make(project, "bare", "a", [], blockDim=8)
    make(project, "fewer", "a", blockDim=1)
    make(project, "tie", "a", blockDim=2)
    for name in reasons:
        make(project, name, "b", [".so"], blockDim=2)
    for name, kernel in project.build(backends="a,b").items():
        assert kernel["backend"] == "b"
        assert reasons.pop(name) in kernel["candidates"][0]["reason"]
    assert not reasons


def test_a_new_winner_leaves_no_file_of_the_old_one(project):
    make(project, "k", "a", blockDim=4)
    project.build(backends="a,b")
    assert kernel_files(project).keys() == {"k.json", "k.o", "k.so"}
    make(project, "k", "b", [".o"], blockDim=8)
    project.build(backends="a,b")
    assert kernel_files(project).keys() == {"k.json", "k.o"}
    assert kernel_files(project)["k.o"] == b"by b"


def test_akg_and_tbe_compete_under_the_shipped_configuration(tmp_path, mindspore_python):
    project = Project(tmp_path)
    shutil.copy(Path(__file__).parents[2] / "configs/ascend.toml", tmp_path / "kbuild.toml")
    project.env |= cann_environment() | {"CANN_STAND_IN_BLOCK_DIM": "4"}
    project.env["PATH"] = f"{Path(mindspore_python).parent}{os.pathsep}{project.env['PATH']}"
    (project.src / "large.info").write_bytes(scaled_sum("large", shape=(1024, 512)))
    (project.src / "small.info").write_bytes(scaled_sum("small", shape=(8,), target_info={"arch": "Ascend910B2"}))
    sketch = Sketch("select", "aicore")
    chosen = sketch.op("Select", sketch.input([8], "bool"), sketch.input([8]), sketch.input([8]), dtype="float32")
    (project.src / "select.info").write_bytes(sketch.text(chosen))

    kernels = project.kernels("build", "src", "-o", "out", "-j1")
    assert {name: kernel["backend"] for name, kernel in kernels.items()} == {
        "large": "akg",
        "select": "akg",
        "small": "tbe",
    }
    assert kernels["select"]["candidates"][1]["reason"] == "TBE does not register Select"
    assert json.loads(project.published()["small.o"])["arch"] == "Ascend910B2"
    project.forget_output()
    assert {kernel["status"] for kernel in project.kernels("build", "src", "-o", "out").values()} == {"cached"}
    assert not project.processes()
    assert not list(project.tmp.iterdir())
