import json
import os
import shutil
import sys

import pytest

from tests.support.building import assert_whole, statuses, wait_for

COMPILER = """
import hashlib, json, os, pathlib, sys
info, out = map(pathlib.Path, sys.argv[1:3])
binary = info.read_bytes() + pathlib.Path("tiling.json").read_bytes()
(out / f"{info.stem}.so").write_bytes(binary)
(out / f"{info.stem}.json").write_text(json.dumps({"sha256": hashlib.sha256(binary).hexdigest()}))
"""


def rebuild(project, *flags):
    return project.kernels("rebuild", "out", "--backend=one", *flags)


def reasons(kernels):
    return {name: kernel["reason"] for name, kernel in kernels.items() if not kernel["in_place"]}


@pytest.fixture
def built(project):
    for name in "abc":
        project.describe(name, folder=project.out)
    assert statuses(rebuild(project)) == dict.fromkeys("abc", "built")
    project.calls()
    return project


def test_only_the_changed_description_is_compiled(built):
    path = built.out / "a.info"
    before = path.stat()
    built.describe("a", 2.0, folder=built.out)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    (built.out / "b.info").write_text(json.dumps(json.loads((built.out / "b.info").read_text()), indent=4))
    files = built.published()
    planned = rebuild(built, "--dry-run")
    assert statuses(planned) == {"a": "stale", "b": "cached", "c": "cached"}
    assert built.run("rebuild", "out", "--backend=one", "--dry-run").stdout == "a: the description changed\n"
    assert built.published() == files and not built.calls()
    assert reasons(rebuild(built)) == {"a": "the description changed"}
    assert built.calls() == ["one a"] and built.published()["a.so"] != files["a.so"]


def test_missing_and_edited_files_come_back_from_the_cache(built):
    files = built.published()
    (built.out / "a.so").unlink()
    with open(built.out / "b.so", "r+b") as binary:
        binary.write(b"X")
    (built.out / "c.json").write_text("")
    assert reasons(rebuild(built)) == dict.fromkeys("abc", "a file is missing or was changed")
    assert built.published() == files and not built.calls()


def test_op_narrows_and_force_compiles(built):
    assert statuses(rebuild(built, "--force", "--op", "[ab]")) == dict.fromkeys("ab", "built")
    assert sorted(built.calls()) == ["one a", "one b"]
    assert "no kernel's name matches z*" in built.run("rebuild", "out", "--op", "z*").stderr


def test_a_failure_keeps_the_old_files_and_is_tried_again(built):
    files = built.published()
    built.describe("a", folder=built.out, one={"fail": "no"})
    (built.out / "b.info").write_text("{")
    kernels = rebuild(built)
    assert [(k["status"], k["kept_old"]) for k in kernels.values()] == [("failed", True)] * 2 + [("cached", False)]
    assert built.published() == files
    assert "earlier build are kept" in built.run("rebuild", "out", "--backend=one").stderr
    assert built.calls() == ["one a"] * 2


@pytest.mark.parametrize("damage", [b"", b"\xff\0junk\n" * 50, b"kbuild manifest 99\n", None])
def test_a_damaged_manifest_costs_only_time(built, damage):
    manifest, files = built.out / ".kbuild/manifest", built.published()
    manifest.write_bytes(manifest.read_bytes()[:-30] if damage is None else damage)
    assert reasons(rebuild(built))
    assert built.published() == files and not built.calls()
    assert not reasons(rebuild(built))


def test_every_part_of_a_command_backend_is_watched(project):
    project.describe("a", folder=project.out)
    script, tiling, program = (project.root / name for name in ("cc.py", "tiling.json", "cc"))
    script.write_text(COMPILER)
    tiling.write_text("1")
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    program.chmod(0o755)
    table = '[backends.cc]\ntargets = ["cpu"]\ninputs = ["tiling.json"]\nenv = ["CC_FLAGS"]\n'
    project.configure(table + 'command = ["./cc", "cc.py", "{info}", "{out}"]')

    def outcome():
        kernel = project.kernels("rebuild", "out", "--backend=cc")["a"]
        return kernel["status"], kernel["reason"].removeprefix("backend cc changed: ")

    assert outcome()[0] == "built"
    project.env["UNDECLARED"] = "1"
    os.utime(script)
    assert outcome() == ("cached", "")
    script.write_text(COMPILER + "#")
    assert outcome() == ("built", "file cc.py")
    program.write_text(program.read_text() + "#")
    assert outcome() == ("built", "executable")
    tiling.write_text("2")
    assert outcome() == ("built", "file tiling.json")
    project.env["CC_FLAGS"] = "-O3"
    assert outcome() == ("built", "environment CC_FLAGS")
    del project.env["CC_FLAGS"]
    assert outcome() == ("cached", "environment CC_FLAGS")
    project.configure(table + 'command = ["./cc", "cc.py", "{info}", "{out}", "-g"]')
    assert outcome() == ("built", "command")


def test_another_cpu_and_the_remembered_source_and_target(project):
    project.describe("a", process="cuda")
    project.describe("gone")
    project.kernels("build", "src", "-o", "out", "--target=cpu")
    (project.src / "gone.info").unlink()
    project.env["KBUILD_CPU"] = "x86-64-v2"
    assert reasons(project.kernels("rebuild", "out")) == {"a": "backend native changed: cpu"}
    assert json.loads(project.published()["a.json"])["target"]["cpu"] == "x86-64-v2"
    assert "gone is left as it is" in project.run("rebuild", "out").stderr


def test_mindspores_own_folder(project):
    folder = project.root / "compile_cache/akg_kernel_meta"
    project.describe("a", folder=folder).chmod(0o400)
    for name in ("a.json", "a.so", "notes.txt", "orphan.json"):
        (folder / name).write_text("theirs")
        (folder / name).chmod(0o400)
    assert statuses(project.kernels("rebuild", "compile_cache")) == {"a": "built"}
    assert (folder / "notes.txt").read_text() == (folder / "orphan.json").read_text() == "theirs"
    (folder / "orphan.json").unlink()
    assert_whole(folder)
    shutil.copytree(folder, project.root / "compile_cache/copy")
    assert project.kernels("rebuild", "compile_cache/copy", "--no-cache")["a"]["in_place"]
    assert "2 folders of kernels" in project.run("rebuild", "compile_cache").stderr
    assert project.run("rebuild", "absent").returncode == 2


def test_a_description_that_changes_during_the_build_is_not_taken_for_built(project):
    project.describe("a", one={"until": "go"})
    with project.start("build", "src", "-o", "out", "--backend=one") as process:
        wait_for((project.root / "calls").exists)
        project.describe("a", 2.0, one={"until": "go"})
        (project.root / "go").touch()
        process.communicate()
    assert reasons(project.build()) == {"a": "the description changed"}


def test_explain(project):
    path = project.describe('a"b', one={"facts": {"blockDim": 8}}, two={"facts": {"blockDim": 2}})
    project.configure('backend = ["one", "two"]\nselect = "block-dim"')
    unbuilt = json.loads(project.run("explain", path, "--json").stdout)
    assert (unbuilt["backend"], unbuilt["stale"]) == ("one", "it was not built here before")
    assert not (project.root / "kernel_meta").exists()
    project.kernels("build", "src")
    text = project.run("explain", path, "--dot", "graph.dot").stdout
    assert "output_2: float32[8] = Add(input_0, 1.0)" in text and "up to date" in text
    assert "won: has the largest blockDim" in text and "lost: its blockDim of 2 is less than 8" in text
    dot = (project.root / "graph.dot").read_text()
    assert dot.startswith('digraph "a\\"b" {') and "in0 -> op0" in dot and "op0 -> out0" in dot
    project.env["PUPPET_VERSION"] = "2"
    assert "would be built, because backend one changed: version" in project.run("explain", path).stdout
    project.kernels("build", "src")
    assert "last built because backend one changed: version" in project.run("explain", path).stdout
