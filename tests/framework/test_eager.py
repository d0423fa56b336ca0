"""Scripts with no `jit` under `kbuild run --fuse`."""

import json
import re

import pytest

from tests.support.running import EAGER, EVERYDAY, assert_the_same, plainly, run


def traces(err):
    """How many ran compiled, and how many there were."""
    return tuple(map(int, re.search(r"(\d+) of (\d+) traces of eager code ran compiled", err).groups()))


@pytest.mark.thorough(any_mindspore_python="2.10.0")
def test_habits_that_a_trace_could_miss(project, any_mindspore_python):
    plain = plainly(project.tmp, any_mindspore_python, EAGER)
    cold, tally, cold_err = run(project, "--fuse", "--", any_mindspore_python, EAGER)
    assert_the_same(cold, plain, 1e-3)
    warm, _, warm_err = run(project, "--fuse", "--", any_mindspore_python, EAGER)
    assert_the_same(warm, plain, 1e-3)
    assert tally["built"] > 10 and traces(warm_err)[0] > traces(cold_err)[0]


@pytest.mark.thorough
def test_the_everyday_models_follow_their_plain_losses(project, any_mindspore_python):
    train = [any_mindspore_python, EVERYDAY, "digits", "bert", "tagger", "unet", "oscillator", "--steps=6"]
    fused, _, err = run(project, "--fuse", "--verify", "--", *train)
    for ours, theirs in zip(fused, plainly(project.tmp, *train), strict=True):
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-3), ours["model"]
    compiled, total = traces(err)
    assert compiled / total > 0.6 and " 0 unverified" in err


def test_a_second_run_is_checked_and_profiled_and_builds_nothing(project, later_mindspore_python):
    train = ["--", later_mindspore_python, EVERYDAY, "digits", "--steps=8"]
    (first,), tally, err = run(project, "--fuse", *train)
    assert tally["built"] == 2 and traces(err) == (6, 8)
    kept = {path: path.stat().st_mtime_ns for path in project.root.glob("akg_kernel_meta/.kbuild/traces/*")}
    (second,), tally, err = run(project, "--fuse", "--profile-json=profile.json", *train)
    assert second["losses"] == pytest.approx(first["losses"], rel=1e-5) and tally["built"] == 0
    assert (
        len(kept) == 2
        and traces(err) == (8, 8)
        and all(path.stat().st_mtime_ns == stamp for path, stamp in kept.items())
    )
    (profile,) = json.loads((project.root / "profile.json").read_bytes())["processes"]
    (trace,) = (graph for graph in profile["graphs"] if graph["name"].startswith("the trace of "))
    assert [kernel["calls"] for kernel in trace["kernels"]] == [7]
    assert "check: 4 steps end where the unfused ones do" in run(project, "--fuse", "--check", *train)[2]


@pytest.mark.thorough
def test_a_profile_names_the_line_at_which_a_trace_is_cut(project, mindspore_python):
    _, _, err = run(project, "--fuse", "--profile", "--", mindspore_python, EAGER)
    assert re.search(r"traces ran eagerly, since \w+ was cut at eager.py:\d+, where", err)


SHORT_TRAINING = """
import mindspore as ms
net = ms.nn.SequentialCell(ms.nn.Dense(8, 8), ms.nn.ReLU(), ms.nn.Dense(8, 2))
optimizer = ms.nn.SGD(net.trainable_params(), 0.1)
gradient = ms.value_and_grad(lambda x: net(x).sum(), None, optimizer.parameters)
for rows in [4] * 8 + [5] * 8:
    loss, gradients = gradient(ms.ops.ones((rows, 8)))
    optimizer(gradients)
    (loss + 1).asnumpy()
"""


@pytest.mark.thorough(any_mindspore_python="2.10.0")
def test_mindspore_does_not_warn_of_the_passes_that_kbuild_disables(project, any_mindspore_python):
    (project.root / "train.py").write_text(SHORT_TRAINING)
    _, _, err = run(project, "--fuse", "--", any_mindspore_python, "train.py")
    assert "is not valid" not in err
