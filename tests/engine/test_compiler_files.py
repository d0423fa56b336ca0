"""What the engine makes of the files of a command backend."""

import json
import sys

import numpy
import pytest

from tests.support.building import assert_whole

COMPILER = """
import hashlib, json, pathlib, sys

info, out, flags = (pathlib.Path(path) for path in (*sys.argv[1:], "flags"))
binary = flags.read_bytes()
(out / f"{info.stem}.so").write_bytes(binary)
facts = {"kernelName": info.stem, "sha256": hashlib.sha256(binary).hexdigest()}
(out / f"{info.stem}.json").write_text(json.dumps(facts))
"""


def configure(project, *inputs):
    (project.root / "mycc.py").write_text(COMPILER)
    (project.root / "flags").write_text("old")
    command = json.dumps([sys.executable, "mycc.py", "{info}", "{out}"])
    project.configure(f'[backends.mycc]\ntargets = ["cpu"]\ncommand = {command}\ninputs = {json.dumps(inputs)}')


@pytest.mark.parametrize("flag, folders", [("--cache-dir=chosen", ["chosen"]), ("--no-cache", [])])
def test_hashes_are_remembered_only_in_the_cache_that_is_in_use(project, flag, folders):
    large_and_old = numpy._core._multiarray_umath.__file__
    configure(project, large_and_old)
    project.describe("a")
    assert project.build(flag, backends="mycc")["a"]["status"] == "built"
    assert [path.parent.name for path in project.root.rglob("file-hashes")] == folders


def test_what_was_built_while_the_compiler_changed_is_not_trusted_when_it_changes_back(project):
    configure(project, "flags")
    project.describe("a")
    (project.root / "edit").touch()
    edit = 'import os, pathlib\nif os.path.exists("edit"): pathlib.Path("flags").write_text("new")'
    (project.root / "mycc.py").write_text(edit + COMPILER)
    assert "mycc changed during the build" in project.run("build", "src", "-o", "out", "--backend=mycc").stderr
    assert project.published()["a.so"] == b"new"
    (project.root / "edit").unlink()
    (project.root / "flags").write_text("old")
    assert project.build(backends="mycc")["a"]["status"] == "built"
    assert project.published()["a.so"] == b"old"


def test_an_input_that_does_not_exist_gets_one_warning(project):
    configure(project, "flags", "tilings/*.json")
    project.describe("a")
    done = project.run("build", "src", "--backend=mycc")
    assert done.returncode == 0 and done.stderr.count("warning") == 1 and "tilings/*.json" in done.stderr


def test_remembered_hashes_have_the_caches_permissions(project):
    configure(project, numpy._core._multiarray_umath.__file__)
    project.describe("k")
    project.cache.mkdir()
    project.cache.chmod(0o2770)
    project.build(backends="mycc", umask=0o077)
    modes = {path.stat().st_mode & 0o2777 for path in project.cache.glob("file-hashes/*")}
    assert modes == {0o660} and (project.cache / "file-hashes").stat().st_mode & 0o2777 == 0o2770


def test_a_missing_hash_is_filled_in_and_a_missing_name_is_warned_of(project):
    project.describe("k", one={"files": {".json": "{}"}})
    done = project.run("build", "src", "-o", "out", "--backend=one")
    assert done.returncode == 0 and "no kernelName" in done.stderr
    assert_whole(project.out)
