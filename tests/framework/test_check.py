"""`kbuild run --check`, `kbuild replay` and `--unfused`, on real MindSpore."""

import json
import re
import shlex
import sys

import pytest

from tests.support.running import PROGRAMS, ROOT, TRAIN, run


def test_a_subtly_wrong_kernel_is_named_and_leaving_it_unfused_restores_the_loss(project, mindspore_python):
    train = ("--", mindspore_python, TRAIN, "perceptron")
    (unfused,), _, _ = run(project, *train)
    command = json.dumps([sys.executable, str(ROOT / "tests/support/askew.py"), "{info}", "{out}"])
    project.configure(f'[kernels]\n"*Tanh*" = "askew"\n[backends.askew]\ntargets = ["cpu"]\ncommand = {command}\n')
    done = project.run("run", "--fuse", "--check", *train)
    assert done.returncode == 1 and not (project.root / "akg_kernel_meta").exists(), done.stderr
    assert json.loads(done.stdout)["losses"] != pytest.approx(unfused["losses"], rel=3e-6)
    name = re.search(r"check: call 1 of (Fused_\w+) differs", done.stderr)[1]
    assert re.search(r"layer: Default/.*/\d-Tanh\n  1 of its \d\d+ ops show it", done.stderr), done.stderr
    whole, shrunk = (shlex.split(line)[1:] for line in re.findall(r"repeat: (.*)", done.stderr))
    assert project.run(*whole).returncode == project.run(*shrunk).returncode == 1
    assert project.run(*shrunk, "--backend=native").stdout == f"{name} agrees with the reference\n"

    run(project, "--fuse", *train)  # the wrong kernel is now in place
    (fused,), _, err = run(project, "--fuse", *(f"--unfused={x}" for x in (name, "*-Tanh", "no-such-layer")), *train)
    assert fused["losses"] == pytest.approx(unfused["losses"], rel=3e-6)
    assert "1 left unfused" in err and re.findall(r"unfused has '(.*)', which", err) == ["no-such-layer"]


@pytest.mark.thorough("2.7.1")
def test_a_nan_is_traced_to_its_op(project, any_mindspore_python):
    done = project.run("run", "--fuse", "--check-calls=3", "--", any_mindspore_python, PROGRAMS, "small", "late_nan")
    assert done.returncode == 1 and "call 3 of" in done.stderr and "makes a NaN" in done.stderr, done.stderr
    assert re.search(r"1 of its \d+ ops show it:\n.*\n.* = Log\(", done.stderr)


@pytest.mark.thorough
def test_right_kernels_pass(project, mindspore_python):
    _, _, err = run(project, "--fuse", "--check", "--", mindspore_python, PROGRAMS, "small", "late_nan")
    assert "check: 4 calls of 3 kernels are right" in err


@pytest.mark.parametrize(("program", "cause"), [("eager_with_jit", "eager mode"), ("any_batch", "unknown sizes")])
def test_the_last_line_says_why_little_was_fused(project, mindspore_python, program, cause):
    assert cause in run(project, "--fuse", "--", mindspore_python, PROGRAMS, program)[2].splitlines()[-1]


def test_a_folder_that_is_no_saved_call(project):
    done = project.run("replay", "src")
    assert done.returncode == 1 and "src is not a call that" in done.stderr
