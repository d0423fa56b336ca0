"""Whole programs give under `kbuild run --fuse` what they give without it."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.running import (
    HABITS,
    PLANNED,
    PROGRAMS,
    ROOT,
    THROUGH_THE_PASS,
    WITH_ADAM_FAULT,
    assert_the_same,
    run,
)


@pytest.fixture(scope="module")
def unfused(any_mindspore_python, tmp_path_factory):
    printed = subprocess.check_output([any_mindspore_python, HABITS], cwd=tmp_path_factory.mktemp("unfused"))
    return [json.loads(line) for line in printed.splitlines()]


@pytest.mark.parametrize("way", ("plan", "clusters", "mindspore"))
@pytest.mark.thorough(any_mindspore_python="2.10.0", way="clusters")
@pytest.mark.thorough(way="mindspore")
def test_habits_that_fusion_could_change(project, any_mindspore_python, unfused, way):
    project.env |= THROUGH_THE_PASS if way == "clusters" else {}
    options = ["--fusion=mindspore"] * (way == "mindspore")
    fused, tally, err = run(project, "--fuse", *options, "--", any_mindspore_python, HABITS)
    assert_the_same(fused, unfused)
    assert unfused[2]["indices_out_of_range"].count("RuntimeError") >= 5 and tally["built"] > 5
    assert re.findall(r"a graph runs unfused.* whether (.*) is read", err) == ["'r'"]
    assert err.count("a graph runs unfused") == 1 and ("ops are in kernels" in err) == (way == "plan")
    assert ("with MaskedFill, UnsortedSegmentSum left to MindSpore" in err) == (way == "clusters")


def test_what_a_plan_must_get_right_beside_the_arithmetic(project, any_mindspore_python):
    plain = subprocess.check_output([any_mindspore_python, PLANNED], cwd=project.tmp).splitlines()
    fused, _, err = run(project, "--fuse", "--", any_mindspore_python, PLANNED)
    assert_the_same(fused, list(map(json.loads, plain)))
    assert err.count("runs unfused") == err.count("changes a tensor that the graph holds as a constant") == 1
    assert "has no rule" in err and "has the op ApplyMomentum, which" in err


@pytest.mark.thorough(any_mindspore_python="2.10.0")
def test_mindspores_own_choice_of_fusion_updates_each_weight_once(project, any_mindspore_python, unfused):
    command = ("--fuse", "--fusion=mindspore", "--", any_mindspore_python, HABITS, "optimizers_with_a_schedule")
    assert_the_same(run(project, *command)[0], unfused[:1])


@pytest.mark.thorough(any_mindspore_python="2.10.0")
@pytest.mark.parametrize("has_plan", [False, True])
def test_more_compiles_move_no_random_number_and_no_cached_graph(project, any_mindspore_python, has_plan):
    command = (any_mindspore_python, PROGRAMS, "compiled_twice", "next_draws")
    plain = [json.loads(line) for line in subprocess.check_output(command, cwd=project.root).splitlines()]
    project.env |= {"MS_COMPILER_CACHE_ENABLE": "1"} | ({} if has_plan else THROUGH_THE_PASS)
    cold, _, err = run(project, "--fuse", "--", *command)
    assert cold == plain and ("MaskedFill has the attribute" if has_plan else "fusing a graph again") in err
    assert len(list(project.root.glob("rank_0/graph_cache/compile_cache_*.mindir"))) == 2
    warm, _, err = run(project, "--fuse", "--", *command)
    assert warm[0] == plain[0] and re.findall(r"with (.*) left to MindSpore", err) == ["MaskedFill"] * (not has_plan)


def generated(project, python, seeds, *options, flags=()):
    """The exit code, the counts and all that was printed."""
    command = [sys.executable, ROOT / "scripts/programs", "--python", python, "--seeds", seeds, *flags, "--", *options]
    done = subprocess.run(command, env=project.env, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout.splitlines()[-1]), done.stdout


def test_a_few_generated_programs(project, mindspore_python):
    code, counts, printed = generated(project, mindspore_python, "1-6")
    assert code == 0 and counts["agrees"] == 6 and counts["raise alike"] and counts["kernels"] > 10, printed


@pytest.mark.thorough
@pytest.mark.parametrize("flags", [(), ("--eager",)])
@pytest.mark.parametrize("first", range(0, 330, 110))
def test_many_generated_programs(project, mindspore_python, first, flags):
    code, counts, printed = generated(project, mindspore_python, f"{first}-{first + 109}", flags=flags)
    assert code == 0 and counts["agrees"] >= 90, printed


@pytest.mark.thorough
@pytest.mark.parametrize(("seeds", "fusion", "least"), [("400-509", "kbuild", 100), ("0-29", "mindspore", 25)])
def test_generated_programs_on_the_later_release(project, later_mindspore_python, seeds, fusion, least):
    code, counts, printed = generated(project, later_mindspore_python, seeds, f"--fusion={fusion}")
    assert code == 0 and counts["agrees"] >= least, printed


@pytest.mark.thorough
def test_generated_programs_catch_an_optimizer_that_runs_twice(project, mindspore_python):
    project.env |= WITH_ADAM_FAULT
    code, counts, printed = generated(project, mindspore_python, "6,60,90,94")
    assert code == 1 and counts["differs"] == 4, printed


@pytest.mark.thorough
def test_the_result_of_a_write_stays_whole_under_mindspores_other_generators(project, mindspore_python):
    command = [sys.executable, ROOT / "scripts/sweep", "--python", mindspore_python, "--flags=v2,dynamic"]
    done = subprocess.run([*command, "--match=assign"], env=project.env, capture_output=True, text=True)
    assert done.returncode == 0 and "known" not in done.stdout, done.stdout
