import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from kbuild.engine.local.pool import default_budget
from tests.support.building import statuses, wait_for

# A child, a daemon in a session of its own whose parent has gone, and a shell that ignores polite signals.
HYDRA = "trap '' TERM INT; touch $TMPDIR/litter; (setsid sleep 600 &); sleep 600 & touch hanging; wait"


def test_a_crash_costs_one_kernel(project):
    for number in range(30):
        project.describe(f"k{number}")
    project.describe("segv", one={"shell": "echo last words", "signal": "SIGSEGV"})
    project.describe("killed", one={"shell": "sleep 600 &", "signal": "SIGKILL"})
    kernels = project.build("-j1")
    assert {name for name, kernel in kernels.items() if kernel["status"] != "built"} == {"segv", "killed"}
    assert "Segmentation fault" in kernels["segv"]["error"] and "last words" in kernels["segv"]["error"]
    wait_for(lambda: not project.processes())


def test_a_worker_killed_when_idle_costs_nothing(project):
    project.describe("slow", process="aicore", one={"until": "go"})
    project.describe("quick", process="aicore", two={"shell": "echo $PPID > pid"})
    with project.start("build", "src", "-o", "out", "--backend=one,two", "-j2") as process:
        wait_for((project.out / "quick.json").exists)
        os.kill(int((project.root / "pid").read_text()), signal.SIGKILL)
        (project.root / "go").touch()
        process.communicate()
    assert process.returncode == 0 and (project.out / "slow.json").exists()


def test_a_timeout_ends_the_whole_tree(project):
    project.describe("hangs", one={"shell": HYDRA})
    project.describe("fine")
    kernels = project.build("--timeout=1.5", "-j1")
    assert statuses(kernels) == {"fine": "built", "hangs": "failed"}
    assert "timed out after 1.5 s" in kernels["hangs"]["error"] and (project.root / "hanging").exists()
    wait_for(lambda: not project.processes())
    assert not list(project.tmp.iterdir())


def test_quick_jobs_do_not_wait_behind_a_stuck_one(project):
    for number in range(40):
        project.describe(f"k{number}", one={"note": "x" * (number * 10)})  # the largest description goes first
    project.describe("stuck", one={"until": "go", "note": "x" * 200})
    with project.start("build", "src", "-o", "out", "--backend=one", "-j2") as process:
        wait_for(lambda: len(list(project.out.glob("*.json"))) == 40)
        (project.root / "go").touch()
        process.communicate()
    assert process.returncode == 0


def test_a_flood_of_output_blocks_nothing(project):
    project.describe("a")
    flood = "head -c 5000000 /dev/urandom; printf '\\\\n\\\\033[2Jerror: the end\\\\n' >&2; exit 1"
    project.configure(f'[backends.loud]\ntargets = ["cpu"]\ncommand = ["sh", "-c", "{flood}"]')
    kernel = project.build(backends="loud")["a"]
    assert "error: the end" in kernel["error"] and len(kernel["error"]) < 5000 and "\x1b" not in kernel["error"]
    assert Path(kernel["log"]).stat().st_size > 4_900_000


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_what_was_finished_and_leaves_nothing(project, number):
    project.describe("hangs", one={"shell": HYDRA})
    project.describe("done")
    heeding = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "process_group": 0}
    with project.start("build", "src", "-o", "out", "--backend=one", "-j2", **heeding) as process:
        wait_for(lambda: (project.root / "hanging").exists() and (project.out / "done.json").exists())
        os.killpg(process.pid, number)
        _, said = process.communicate()
    assert process.returncode == 128 + number and said.strip() == "kbuild: interrupted"
    wait_for(lambda: not project.processes())
    assert not list(project.tmp.iterdir())
    assert project.kernels("build", "src/done.info", "-o", "out", "--backend=one")["done"]["in_place"]


def test_workers_and_compilers_die_with_a_killed_parent_and_the_next_run_cleans_up(project):
    project.describe("a", one={"shell": "test -e hanging || { touch hanging; sleep 600; }"})
    with project.start("build", "src", "--backend=one") as process:
        wait_for((project.root / "hanging").exists)
        process.kill()
        process.communicate()
    wait_for(lambda: not project.processes())
    assert list(project.tmp.iterdir())
    assert statuses(project.build()) == {"a": "built"}
    assert not list(project.tmp.iterdir())


def test_workers_hold_no_pipe_of_the_callers(project):
    project.describe("a", one={"until": "go"})
    reader, writer = os.pipe()
    with project.start("build", "src", "--backend=one", pass_fds=[writer]) as process:
        wait_for((project.root / "calls").exists)
        (worker,) = psutil.Process(process.pid).children()
        held = set()
        for link in Path(f"/proc/{worker.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                held.add(link.stat().st_ino)
        assert not held & {os.fstat(pipe).st_ino for pipe in (writer, process.stdout.fileno(), process.stderr.fileno())}
        (project.root / "go").touch()
        process.communicate()
    os.close(reader)
    os.close(writer)


def test_a_job_over_the_budget_is_stopped(project):
    hog = f"{sys.executable} -S -c 'import time; held = b\"x\" * (150 << 20); time.sleep(600)'"
    project.describe("itself", one={"megabytes": 150, "until": "never"})
    project.describe("child", one={"shell": hog})
    project.describe("small")
    kernels = project.build("--memory=100M", "-j1")
    assert statuses(kernels) == {"child": "failed", "itself": "failed", "small": "built"}
    assert all("over the memory budget of 100 MiB" in kernels[name]["error"] for name in ("child", "itself"))
    wait_for(lambda: not project.processes())


def test_jobs_that_fit_only_alone_take_turns(project):
    for name in "ab":
        marks = {"shell": "echo start >> turns", "after": "echo end >> turns"}
        project.describe(name, one={"megabytes": 80, "sleep": 0.4, **marks})
    kernels = project.build("--memory=120M", "-j2")
    assert statuses(kernels) == dict.fromkeys("ab", "built")
    assert all(70 << 20 < kernel["candidates"][0]["memory"] < 120 << 20 for kernel in kernels.values())
    (project.root / "turns").unlink()
    project.build("--memory=120M", "-j2", "--force")
    assert (project.root / "turns").read_text().split() == ["start", "end"] * 2


def test_history_starts_the_long_job_first(project):
    project.describe("long", one={"sleep": 0.7})
    project.describe("wordy", one={"note": "x" * 1000})
    project.build("-j1")
    assert project.calls() == ["one wordy", "one long"]
    project.build("-j1", "--force")
    assert project.calls() == ["one long", "one wordy"]


def test_jobs_default_to_the_cores_that_may_be_used(project):
    for name in "abc":
        project.describe(name, one={"shell": "echo $PPID >> pids", "sleep": 0.05})
    project.build(preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]))
    assert len(set((project.root / "pids").read_text().split())) == 1


def test_a_job_that_takes_memory_as_fast_as_it_can_is_ended(project):
    project.describe("greedy", one={"megabytes": 6000, "sleep": 60})
    kernel = project.build("--memory=300M")["greedy"]
    assert "over the memory budget" in kernel["error"] and kernel["candidates"][0]["memory"] < 3000 << 20


@pytest.mark.parametrize("free", [600 << 20, 4 << 30, 1 << 40])
def test_the_default_budget_leaves_a_reserve(free):
    assert free / 2 <= default_budget(free) <= 0.85 * free


def test_the_scratch_folder_of_another_host_is_left_alone(project):
    (project.tmp / "kbuild-scratch-0therh0s-abc/1").mkdir(parents=True)
    project.describe("k")
    project.build()
    assert [path.name for path in project.tmp.iterdir()] == ["kbuild-scratch-0therh0s-abc"]


def test_a_description_that_does_not_fit_in_memory_fails_alone(project):
    project.describe("good")
    (project.src / "huge.info").write_text('{"op": "huge", "unknown": [' + "[]," * 20_000_000 + "[]]}")
    limited = ("sh", "-c", 'ulimit -v 400000; exec "$@"', "sh")
    kernels = project.build(launcher=limited)
    assert statuses(kernels) == {"good": "built", "huge": "failed"} and "memory" in kernels["huge"]["error"]
