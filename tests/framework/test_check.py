"""`kbuild run --check`, `kbuild replay` and `--unfused`, on real MindSpore."""

import json
import re
import shlex
import sys

import numpy as np
import pytest

from tests.support.running import HABITS, PROGRAMS, ROOT, TRAIN, WITH_ADAM_FAULT, run


def test_a_subtly_wrong_kernel_is_named_and_leaving_it_unfused_restores_the_loss(project, mindspore_python):
    train = ("--", mindspore_python, TRAIN, "perceptron")
    (unfused,), _, _ = run(project, *train)
    command = json.dumps([sys.executable, str(ROOT / "tests/support/askew.py"), "{info}", "{out}"])
    project.configure(f'[kernels]\n"Fused_*" = "askew"\n[backends.askew]\ntargets = ["cpu"]\ncommand = {command}\n')
    done = project.run("run", "--fuse", "--check", *train)
    assert done.returncode == 1 and not (project.root / "akg_kernel_meta").exists(), done.stderr
    assert json.loads(done.stdout)["losses"] != pytest.approx(unfused["losses"], rel=3e-6)
    name = re.search(r"check: call 1 of (Fused_\w+) differs", done.stderr)[1]
    assert re.search(r"layer: Default/.*/\d-Tanh\n  1 of its \d\d+ ops show it", done.stderr), done.stderr
    whole, shrunk = (shlex.split(line)[1:] for line in re.findall(r"repeat: (.*)", done.stderr))
    assert project.run(*whole).returncode == project.run(*shrunk).returncode == 1
    assert project.run(*shrunk, "--backend=native").stdout == f"{name} agrees with the reference\n"

    run(project, "--fuse", *train)  # the wrong kernel is now in place
    for glob, told in ((name, "1 left unfused"), ("*-Tanh", "Tanh was left unfused")):
        (fused,), _, err = run(project, "--fuse", f"--unfused={glob}", "--unfused=no-such-layer", *train)
        assert fused["losses"] == pytest.approx(unfused["losses"], rel=3e-6)
        assert told in err and re.findall(r"unfused has '(.*)', which", err) == ["no-such-layer"]


@pytest.mark.thorough(any_mindspore_python="2.7.1")
def test_a_late_nan_is_traced_to_its_op_and_its_line(project, any_mindspore_python):
    done = project.run("run", "--fuse", "--check", "--", any_mindspore_python, PROGRAMS, "small", "late_nan")
    assert done.returncode == 1 and "call 31 of" in done.stderr and "makes a NaN" in done.stderr, done.stderr
    assert re.search(r"1 of its \d+ ops show it:\n.*\n.* = Log\(", done.stderr)
    line = PROGRAMS.read_text().splitlines().index("    y = ops.log(x * 2 + 0.5)") + 1
    assert (
        f"  {PROGRAMS}:{line}: y = ops.log(" in done.stderr
        and "step 31 of _logarithm leaves the first NaN" in done.stderr
    )

    inputs = next(project.root.glob("kbuild-check-*/shrunk/inputs.npz"))
    for wrong in (np.ones((4, 6), np.int32), np.ones((6, 4), np.float32), np.ones((4, 3))):
        np.savez(inputs, wrong)
        done = project.run("replay", inputs.parent)
        assert done.returncode == 1 and "but the kernel takes float32 [4, 6]" in done.stderr


@pytest.mark.thorough
def test_a_nan_from_an_unfused_op_is_found_by_its_step(project, mindspore_python):
    done = project.run("run", "--fuse", "--check", "--", mindspore_python, PROGRAMS, "nan_of_an_unfused_op")
    assert done.returncode == 1 and "step 4 of _gamma leaves the first NaN, in output" in done.stderr, done.stderr
    assert "look at the ops that were not fused" in done.stderr


@pytest.mark.thorough(any_mindspore_python="2.10.0")
def test_a_step_that_updates_a_weight_twice_is_named_though_every_kernel_is_right(project, any_mindspore_python):
    project.env |= WITH_ADAM_FAULT
    done = project.run("run", "--fuse", "--check", "--", any_mindspore_python, HABITS, "optimizers_with_a_schedule")
    assert done.returncode == 1 and "kernels are right" in done.stderr, done.stderr
    assert re.search(r"step 1 of Adam does not end .*: the parameter 'w\d' is 0.7656\d* at \[0\], not 0.9", done.stderr)


@pytest.mark.thorough(any_mindspore_python="2.10.0")
def test_right_steps_pass_and_the_program_sees_nothing_of_the_check(project, any_mindspore_python):
    project.env["MS_COMPILER_CACHE_PATH"] = str(project.root / "mine")
    programs = ("writes_into_the_cache_folder", "index_from_the_end", "noisy_training")
    done = project.run("run", "--fuse", "--check", "--", any_mindspore_python, PROGRAMS, *programs)
    assert done.returncode == 0 and "check: 4 steps end where the unfused ones do" in done.stderr, done.stderr
    assert done.stdout.split() == ["null", "null", "0", "1", "2", "3"] and "not compared" not in done.stderr
    assert [path.name for path in (project.root / "mine").iterdir()] == ["notes"]


@pytest.mark.parametrize(("program", "cause"), [("eager_with_jit", "eager mode"), ("any_batch", "unknown sizes")])
def test_the_last_line_says_why_little_was_fused(project, mindspore_python, program, cause):
    assert cause in run(project, "--fuse", "--", mindspore_python, PROGRAMS, program)[2].splitlines()[-1]


def test_a_folder_that_is_no_saved_call(project):
    done = project.run("replay", "src")
    assert done.returncode == 1 and "src is not a call that" in done.stderr
