import json
import os
from pathlib import Path

from tests.support.describe import Sketch


def test_the_fastest_sound_kernel_wins_alone_and_the_choice_is_cached(project):
    project.env["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[2])
    for name in "ab":
        project.describe(name)
    words = ("build", "src", "-o", "out", "--select=fastest", "--backend=liar,dawdler,native", "-j2")
    kernels = project.kernels(*words, "--trace=trace.json")
    liar, dawdler, *natives = kernels["a"]["candidates"]
    assert (kernels["a"]["backend"], liar["status"], dawdler["status"]) == ("native", "wrong", "lost")
    assert dawdler["call_seconds"] > max(native["call_seconds"] for native in natives)

    events = json.loads((project.root / "trace.json").read_text())["traceEvents"]
    jobs = [event for event in events if event.get("cat") in ("compile", "verify", "time")]
    timings = [job for job in jobs if job["cat"] == "time"]
    assert len(timings) == 2
    for timing in timings:
        end = timing["ts"] + timing["dur"]
        assert [job for job in jobs if job["ts"] < end and timing["ts"] < job["ts"] + job["dur"]] == [timing]

    assert all(kernel["in_place"] for kernel in project.kernels(*words).values())
    assert "of the winner's time" in project.run("explain", "src/a.info", *words[2:]).stdout
    project.forget_output()
    report = json.loads(project.run(*words[:-2], "--backend=dawdler,native", "--json").stdout)
    assert not {"compile", "verify", "time"} & report["phases"].keys()
    assert report["kernels"][0]["candidates"][0]["call_seconds"] == dawdler["call_seconds"]


def test_each_schedule_that_differs_is_a_candidate(project):
    sketch = Sketch("turned")
    turned = sketch.op("Transpose", sketch.input([96, 80]), sketch.constant([1, 0], "int64"), shape=[80, 96])
    (project.src / "turned.info").write_bytes(sketch.text(turned))
    project.describe("device", process="cuda")
    kernels = project.build("--select=fastest", backends="native")
    assert "runs kernels on this host's CPU" in kernels["device"]["error"]
    names = [candidate["backend"] for candidate in kernels["turned"]["candidates"]]
    assert names[0] == "native" and len(names) > 1 and kernels["turned"]["verdict"] == "verified"
    libraries = set()
    for name in names:
        project.kernels("build", "src/turned.info", "-o", "out", f"--backend={name}")
        libraries.add(project.published()["turned.so"])
    assert len(libraries) == len(names)
    assert "has no variant 'nope'" in project.run("build", "src", "--backend=native:nope").stderr
