"""What `kbuild run` does for any program, MindSpore or not."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.support.building import wait_for

WAITS = "import signal, sys, time; signal.signal({}, lambda *_: sys.exit(7)); print(flush=True); time.sleep(600)"


def test_the_program_keeps_its_arguments_streams_and_exit_code(project):
    with project.start("run", "--", "sh", "-c", 'cat; echo "$@"; exit 3', "sh", "--fuse", "--", "a b", stdin=-1) as run:
        out, err = run.communicate("typed\n")
    assert (run.returncode, out) == (3, "typed\n--fuse -- a b\n")
    assert err.startswith(
        "kbuild: 0 built, 0 cached, 0 already in place, 0 failed in 0.00 s; MindSpore was not imported"
    )
    assert err.count("\n") == 1
    assert not project.processes() and not list(project.tmp.iterdir())


def test_the_users_sitecustomize_and_path_are_for_the_program_alone(project):
    (project.src / "sitecustomize.py").write_text("MARK = 'theirs'")
    for module in ("platformdirs", "llvmlite", "jsonschema"):
        (project.src / f"{module}.py").write_text("raise SystemExit('kbuild imported a module of the user')")
    project.env["PYTHONPATH"] = str(project.src)
    script = "import sitecustomize, sys; print(sitecustomize.MARK, sys.path)"
    alone = subprocess.check_output([sys.executable, "-c", script], env=project.env, cwd=project.root, text=True)
    done = project.run("run", "--", sys.executable, "-c", script)
    assert (done.returncode, done.stdout) == (0, alone)
    assert alone.startswith("theirs") and "of the user" not in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_is_passed_on(project, number):
    with project.start("run", "--", sys.executable, "-c", WAITS.format(int(number))) as run:
        run.stdout.readline()
        run.send_signal(number)
        assert run.wait(60) == 7


def test_ctrl_c_at_a_terminal_reaches_the_program_once(project):
    script = (
        "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2]); print(flush=True)\n"
        "print(signal.sigwaitinfo([2]).si_pid, signal.sigtimedwait([2], 0.5))"
    )
    keyboard, terminal = pty.openpty()
    with project.start("run", "--", sys.executable, "-c", script, launcher=["setsid", "-c"], stdin=terminal) as run:
        run.stdout.readline()
        os.write(keyboard, b"\x03")
        assert (run.stdout.read(), run.wait(60)) == ("0 None\n", 0)
    os.close(keyboard)
    os.close(terminal)


def test_killing_kbuild_leaves_nothing_running(project):
    with project.start("run", "--", sys.executable, "-c", WAITS.format(15)) as run:
        run.stdout.readline()
        run.kill()
        wait_for(lambda: not project.processes())


def test_a_program_that_a_signal_ends(project):
    assert project.run("run", "--", "sh", "-c", "kill -TERM $$").returncode == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ([], 2, "give either a command"),
        (["--", "no-such-program"], 127, "no-such-program cannot be run"),
        (["--backend=nativ", "--", "touch", "ran"], 2, "did you mean 'native'"),
    ],
)
def test_mistakes(project, words, code, message):
    done = project.run("run", *words)
    assert done.returncode == code and message in done.stderr
    assert not (project.root / "ran").exists()


def test_attach_raises_for_a_wrong_setting(project):
    script = "import kbuild\ntry: kbuild.attach('--jobs=none')\nexcept kbuild.KbuildError as error: print(error)"
    printed = subprocess.check_output([sys.executable, "-c", script], env=project.env, cwd=project.root, text=True)
    assert "--jobs must be a whole number" in printed


def test_doctor_says_what_each_backend_lacks(project):
    project.configure('[backends.mine]\ntargets = ["aicore"]\ncommand = ["no-such-compiler", "{info}", "{out}"]')
    del project.env["PYTHONPATH"]
    done = project.run("doctor", "--json")
    trials = {(trial["backend"], trial["target"]): trial for trial in json.loads(done.stdout)["backends"]}
    assert done.returncode == 0
    assert [key for key, trial in trials.items() if trial["works"]] == [("native", "cpu"), ("native", "cuda")]
    assert "verified" in trials["native", "cpu"]["detail"]
    assert "KBUILD_AKG_PYTHON" in trials["akg", "cpu"]["detail"]
    assert "no-such-compiler" in trials["mine", "aicore"]["detail"]
    assert project.run("doctor", "--backend=mine").returncode == 1


def test_the_signal_that_ended_a_program_is_named(project):
    done = project.run("run", "--", "sh", "-c", "kill -ILL $$")
    assert done.returncode == 128 + signal.SIGILL and "the program was ended by SIGILL" in done.stderr


def test_a_profile_never_replaces_what_the_program_wrote(project):
    files = ("--profile-json=p.json", "--profile-trace=t.json")
    done = project.run("run", *files, "--", "sh", "-c", "echo mine | tee p.json p.1.json > t.json")
    assert {(project.root / name).read_text() for name in ("p.json", "p.1.json", "t.json")} == {"mine\n"}
    assert "processes" in json.loads((project.root / "p.2.json").read_bytes()) and "goes to t.1.json" in done.stderr


def test_a_profile_and_its_trace_cannot_share_a_file(project):
    done = project.run("run", "--profile-json=p.json", "--profile-trace=./p.json", "--", "touch", "ran")
    assert done.returncode == 2 and "a file of its own" in done.stderr and not (project.root / "ran").exists()
