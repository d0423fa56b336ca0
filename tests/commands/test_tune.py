"""`kbuild tune`, and the builds that follow it. Which tiling wins is the machine's affair."""

import json

import pytest

from kbuild.backends.native import NativeBackend
from kbuild.commands import tune
from kbuild.compiler import pipeline
from kbuild.compiler.alternatives import alternatives, pin_key
from kbuild.compiler.cpu.describing import describe_program
from kbuild.compiler.passes.pins import Pins
from kbuild.store.tunings import add_tunings, read_tunings
from tests.support.attention import attention
from tests.support.native import HOST
from tests.support.products import product

CPU = NativeBackend("native", {}).host()[0]


def write(project, description):
    (project.src / "k.info").write_text(json.dumps(description.document))
    return description


def test_it_tries_tilings_with_progress_and_names_what_it_cannot_read(project):
    (stage,) = pipeline.program_of(write(project, product(300, 400, 512)).graph, HOST).stages
    project.describe("tiny")
    (project.src / "cut.info").write_text('{"op": ')
    done = project.run("tune", "src", "--seconds=100", "--threads=2", "--json")
    found = {kernel["name"]: kernel for kernel in json.loads(done.stdout)["kernels"]}
    assert done.returncode == 1 and found["src/cut.info"]["error"] and found["tiny"]["seconds"] is None
    tuned, others = found["Fused_test"], alternatives(stage, HOST)
    assert tuned["trials"] == len(others) > 2 and f"Fused_test: trial 1 of {len(others)}" in done.stderr
    assert read_tunings(str(project.cache))[CPU] == {key: pin for key, pin in tuned["pins"].items() if pin}


@pytest.mark.parametrize(("again", "kept"), [(0.5, "matmul.narrow_strips"), (1.0, "")])
def test_a_winner_is_kept_only_if_it_wins_again(monkeypatch, again, kept):
    graph, wins = product(300, 400, 512).graph, iter([0.5, again])
    (stage,) = pipeline.program_of(graph, HOST).stages
    best = describe_program(pipeline.program_of(graph, HOST, Pins("matmul.narrow_strips")))

    def ratios(trial, usual):
        return {pin_key(stage.stage): next(wins) if describe_program(trial.program) == best else 0.9}

    class Timer:
        def __init__(self, *given):
            self.loaded = lambda library, steps: lambda: [1.0] * steps

    monkeypatch.setattr(tune, "_ratios", ratios)
    monkeypatch.setattr("kbuild.verify.step_timer.StepTimer", Timer)
    tuned = tune._tune("k", graph, HOST, 1, float("inf"), print)
    assert tuned.pins == {pin_key(stage.stage): kept} and tuned.speedup == 1 / again


def loops_of(project, *flags):
    return json.loads(project.run("explain", "src/k.info", "-o", "out", "--json", *flags).stdout)


def test_builds_follow_the_tunings_for_their_cpu(project):
    sketch, results = attention([1, 2, 600, 8])
    (stage,) = pipeline.program_of(write(project, sketch.parse(*results)).graph, HOST).stages
    project.build(backends="native")
    add_tunings(str(project.cache), "another CPU", {pin_key(stage.stage): "attention.tall_rows"})
    assert project.build(backends="native")["Fused_test"]["in_place"]
    add_tunings(str(project.cache), CPU, {pin_key(stage.stage): "attention.short_rows"})
    tuned = loops_of(project)
    assert "tunings" in tuned["stale"] and "for each 48x600 of" in tuned["stages"][0]["loops"][0]
    assert project.build("--verify", backends="native")["Fused_test"]["verdict"] == "verified"
    project.configure('[backends.native.schedules]\n"*" = "attention.rows"\n')
    assert "for each 96x600 of" in loops_of(project)["stages"][0]["loops"][0]


@pytest.mark.parametrize(
    "text", ["", "{", "[]", '{"version": 2, "cpus": {"a": {"b": "c"}}}', '{"version": 1, "cpus": {"a": 3}}']
)
def test_a_damaged_or_later_file_has_no_tunings(tmp_path, text):
    (tmp_path / "tunings.json").write_text(text)
    assert read_tunings(str(tmp_path)) == {}


@pytest.mark.parametrize("flag", ["--seconds=0", "--seconds=nan", "--threads=0"])
def test_bad_flags(project, flag):
    done = project.run("tune", "src", flag)
    assert done.returncode == 2 and flag.partition("=")[0] in done.stderr
