"""A frozen folder, beyond the manual's recipe."""

import json
import shutil
import subprocess
import sys

import pytest

from kbuild.framework.hook import kbuild_frozen
from kbuild.framework.session import HOOK_FOLDER
from tests.support.running import PROGRAMS, THROUGH_THE_PASS, run


@pytest.mark.thorough(any_mindspore_python="2.7.1")
@pytest.mark.parametrize("has_plan", [False, True])
def test_it_leaves_to_mindspore_the_ops_that_the_run_did(project, any_mindspore_python, has_plan):
    project.env |= {} if has_plan else THROUGH_THE_PASS
    program = (any_mindspore_python, PROGRAMS, "too_many_windows")
    (kernels,), tally, _ = run(project, "--fuse", "--cpu=x86-64-v2", "--", *program)
    assert project.run("freeze", "akg_kernel_meta").returncode == 0 and kernels and tally["failed"] != has_plan
    environment = project.env | {"PYTHONPATH": str(project.root / "akg_kernel_meta/.kbuild/hook")}
    done = subprocess.run(program, cwd=project.tmp, env=environment, capture_output=True, text=True)
    assert json.loads(done.stdout) == kernels and "lacks kernels" not in done.stderr, done.stderr


SOUND = {"version": kbuild_frozen.VERSION, "chooses": True, "cpu": "", "needs": [], "refused": {}}


@pytest.mark.parametrize(
    ("name", "facts", "cause"),
    [
        ("akg_kernel_meta", "", "frozen.json is empty or damaged"),
        ("akg_kernel_meta", "[1]", "frozen.json is empty or damaged"),
        ("akg_kernel_meta", json.dumps(SOUND | {"version": 99}), "from another release"),
        ("kernels", json.dumps(SOUND), "only in a folder named akg_kernel_meta; rename"),
        ("akg_kernel_meta", json.dumps(SOUND), None),
    ],
)
def test_one_that_cannot_serve_says_why_and_the_program_runs(tmp_path, name, facts, cause):
    hook = shutil.copytree(HOOK_FOLDER, tmp_path / name / ".kbuild/hook")
    (hook / "frozen.json").write_text(facts)
    program = [sys.executable, "-c", "import os; print('MS_COMPILER_CACHE_PATH' in os.environ)"]
    done = subprocess.run(program, env={"PYTHONPATH": str(hook)}, capture_output=True, text=True)
    assert done.stdout == f"{not cause}\n" and done.stderr.count("\n") == bool(cause) and (cause or "") in done.stderr
