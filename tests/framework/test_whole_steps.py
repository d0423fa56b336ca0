"""What `kbuild run --fuse` makes of real models."""

import json
import re
import subprocess

import pytest

from tests.support.running import EVERYDAY, PROGRAMS, THROUGH_THE_PASS, TRAIN, backends, plainly, run

MODELS = ("perceptron", "convnet", "transformer", "lstm", "wide_deep", "decoder", "encoder", "resnet", "mobile")


@pytest.mark.thorough(any_mindspore_python="2.7.1")
def test_the_models_follow_their_unfused_losses_for_50_steps(project, any_mindspore_python, is_thorough):
    train = [any_mindspore_python, TRAIN, *(MODELS if is_thorough else ("convnet", "encoder")), "--steps=50"]
    unfused = map(json.loads, subprocess.check_output(train, cwd=project.tmp, text=True).splitlines())
    fused, tally, err = run(project, "--fuse", "--", *train)
    for ours, theirs in zip(fused, unfused, strict=True):
        first = abs(theirs["losses"][0])
        assert ours["losses"][:3] == pytest.approx(theirs["losses"][:3], abs=1e-4 * first), ours["model"]
        assert ours["losses"] == pytest.approx(theirs["losses"], abs=5e-3 * first), ours["model"]  # rounding adds up
    assert (
        "will be split" not in err
        and "runs unfused" not in err
        and tally["failed"] == 0
        and set(backends(project.root)) == {"native"}
    )
    infos = [info.read_text() for info in project.root.glob("akg_kernel_meta/*.info")]
    assert max(info.count("MatMul") for info in infos) > 20 and any("Conv2DBackpropFilter" in x for x in infos)


@pytest.mark.thorough(any_mindspore_python="2.10.0")
def test_the_everyday_models_are_whole_kernels_and_follow_their_unfused_losses(project, any_mindspore_python):
    train = [any_mindspore_python, EVERYDAY, "digits", "bert", "tagger", "unet", "oscillator", "--steps=4", "--jit"]
    unfused = map(json.loads, subprocess.check_output(train, cwd=project.tmp, text=True).splitlines())
    fused, tally, err = run(project, "--fuse", "--verify", "--", *train)
    for ours, theirs in zip(fused, unfused, strict=True):
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-4), ours["model"]
    assert tally["built"] == 5 and re.search(r"5 verified, 0 unverified; ([\d,]+) of \1 ops are in kernels$", err)


def test_a_jit_function_sees_a_parameter_that_was_loaded(project, mindspore_python):
    """Without kbuild, MindSpore goes on with the old memory."""
    assert run(project, "--fuse", "--", mindspore_python, PROGRAMS, "loaded_in_eager_mode")[0] == [[3, 11]]


def test_an_op_without_a_rule_is_handed_back_and_only_custom_ops_go_to_akg(project, mindspore_python):
    project.env["MS_DEV_GRAPH_KERNEL_FLAGS"] = "--enable_cluster_ops=Lgamma"
    _, tally, err = run(project, "--fuse", "--", mindspore_python, PROGRAMS, "op_without_a_rule")
    assert tally["failed"] == 1 and "'Lgamma' is an unknown op" in err and "akg:" not in err
    assert "again, with Lgamma left to MindSpore" in err and tally["built"] > 0
    (custom,), tally, _ = run(project, "--fuse", "--", mindspore_python, TRAIN, "custom")
    assert custom["losses"][-1] < custom["losses"][0] and tally["failed"] == 0


@pytest.mark.thorough
def test_batch_norm_keeps_its_statistics_and_its_second_gradient(project, any_mindspore_python):
    (unfused,), (fused,) = (
        run(project, *flags, "--", any_mindspore_python, PROGRAMS, "batch_norm")[0] for flags in ((), ["--fuse"])
    )
    assert fused == pytest.approx(unfused, rel=1e-3, abs=1e-4)


@pytest.mark.thorough(any_mindspore_python="2.10.0")
def test_gradients_of_slices_group_norm_and_adaptive_pooling(project, any_mindspore_python):
    program = (any_mindspore_python, PROGRAMS, "slices_norms_and_pools")
    (unfused,), ((fused,), tally, err) = run(project, "--", *program)[0], run(project, "--fuse", "--", *program)
    assert fused == pytest.approx(unfused, rel=1e-4, abs=1e-4) and tally["failed"] == 0 and "runs unfused" not in err
    infos = "".join(info.read_text() for info in project.root.glob("akg_kernel_meta/*.info"))
    assert '"StridedSliceGrad"' in infos and '"AdaptiveAvgPool2DGrad"' in infos


@pytest.mark.thorough(any_mindspore_python="2.10.0")
def test_updates_that_share_a_learning_rate_are_one_remainder(project, any_mindspore_python):
    program = (any_mindspore_python, PROGRAMS, "updates_with_no_rule")
    (fused,), (unfused,) = run(project, "--fuse", "--", *program)[0], plainly(project.tmp, *program)
    assert fused == pytest.approx(unfused, abs=1e-5)
    plans = project.root.glob("akg_kernel_meta/.kbuild/plans/*.json")
    assert [len(json.loads(plan.read_bytes())["remainders"]) for plan in plans] == [1, 1, 1]


@pytest.mark.thorough
def test_one_layer_with_same_padding_on_two_image_sizes(project, any_mindspore_python):
    unfused, _, fused = run(project, "--", any_mindspore_python, PROGRAMS, "two_sizes", "fuse", "two_sizes")[0]
    assert fused == unfused == run(project, "--fuse", "--", any_mindspore_python, PROGRAMS, "two_sizes")[0][0]


@pytest.mark.parametrize(("variables", "on_pool"), [({}, True), ({"OMP_WAIT_POLICY": "active"}, False)])
@pytest.mark.thorough(any_mindspore_python="2.7.1")
@pytest.mark.thorough(on_pool=False)
def test_kernels_run_on_kbuilds_threads_unless_openmp_is_set(project, any_mindspore_python, variables, on_pool):
    project.env |= variables
    assert run(project, "--fuse", "--", any_mindspore_python, PROGRAMS, "uses_pool")[0] == [on_pool]


@pytest.mark.thorough(any_mindspore_python="2.7.1")
def test_a_profile_accounts_for_the_step(project, any_mindspore_python):
    files = ("--profile-json=profile.json", "--profile-trace=trace.json")
    project.env["MS_DEV_GRAPH_KERNEL_FLAGS"] = "--disable_cluster_ops=MaxPool"  # so that one op is MindSpore's
    _, _, err = run(project, "--fuse", *files, "--", any_mindspore_python, TRAIN, "convnet", "--steps=6")
    (profile,) = json.loads((project.root / "profile.json").read_bytes())["processes"]
    names = {kernel["name"] for kernel in profile["kernels"]}
    assert profile["steps"] == 5 and names <= {path.stem for path in project.root.glob("akg_kernel_meta/*.so")}
    assert any("Conv2D" in name for name in names)
    assert all(kernel["calls"] % 5 == 0 and kernel["floor"] > 0 and kernel["stages"] for kernel in profile["kernels"])
    assert all(re.search(r"convnet\.py:\d+$", kernel["source"]) for kernel in profile["kernels"])
    assert profile["ops"] and "kbuild's kernels" in err and "MindSpore's own ops" in err
    events = json.loads((project.root / "trace.json").read_bytes())["traceEvents"]
    assert names | {"step"} <= {event["name"] for event in events if event["ph"] == "X"}


@pytest.mark.thorough(any_mindspore_python="2.10.0")
def test_a_graph_that_mindspore_cannot_fuse_runs_unfused_and_the_next_is_fused(project, any_mindspore_python):
    project.env |= THROUGH_THE_PASS
    _, tally, err = run(project, "--fuse", "--", any_mindspore_python, PROGRAMS, "cannot_be_fused", "small")
    assert err.count("a graph runs unfused") == 1 and tally["built"] > 0


@pytest.mark.thorough(any_mindspore_python="2.10.0")
def test_each_jit_function_has_a_profile_of_its_own(project, any_mindspore_python):
    _, _, err = run(project, "--fuse", "--profile-json=p.json", "--", any_mindspore_python, PROGRAMS, "only_jit")
    (profile,) = json.loads((project.root / "p.json").read_bytes())["processes"]
    graphs = {graph["name"]: graph for graph in profile["graphs"]}
    expected = {"_logarithm([4, 6])": 3, "_logarithm([2000, 60])": 3, "_logarithm([1, 6])": 2}
    expected["the backward pass through _logarithm([1, 6])"] = 2
    assert {name: graph["steps"] for name, graph in graphs.items()} == expected and profile["steps"] == 10
    assert [kernel["calls"] for kernel in graphs["_logarithm([2000, 60])"]["kernels"]] == [3]
    assert err.count("kbuild: profile of ") == 4 and "eager mode" not in err
