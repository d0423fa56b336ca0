import json
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import kbuild
from tests.support.building import PLUG_INS, description, wait_for


@pytest.fixture
def inside(project, monkeypatch):
    monkeypatch.chdir(project.root)
    monkeypatch.syspath_prepend(PLUG_INS)
    for name in ("KBUILD_CACHE_DIR", "PUPPET_CALLS"):
        monkeypatch.setenv(name, project.env[name])
    return project


def script(project, text):
    path = project.root / "script.py"
    path.write_text(textwrap.dedent(text))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, path], cwd=project.root, env=project.env, **pipes)


def test_from_threads_with_paths_and_bytes(inside, capfd):
    sources, ended = [inside.describe("a"), description("b"), b"{"], []
    with ThreadPoolExecutor() as threads:
        first = threads.submit(kbuild.build, sources, inside.out, on_kernel=ended.append)
        second = threads.submit(kbuild.build, "src", "other", backend="one", jobs=1)
    report = first.result()
    assert [(k.name, k.status) for k in report.kernels] == [
        ("a", "built"),
        ("b", "built"),
        ("<description 2>", "failed"),
    ]
    assert sorted(ended) == sorted(report.kernels) and not report.ok and second.result().ok
    assert [k.in_place for k in kbuild.rebuild(inside.out, "a").kernels] == [True]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "arguments, kind, message",
    [
        ({"job": 2}, kbuild.SettingsError, "^'job' is not a setting; did you mean 'jobs'"),
        ({"attrs": {"tile": {4}}}, kbuild.SettingsError, "'attrs' must be a mapping that JSON can hold"),
        ({"attrs": '{"tile": 4}'}, kbuild.SettingsError, "'attrs' must be a mapping"),
        ({"sources": description("a").decode()}, kbuild.SettingsError, "JSON as bytes"),
        ({"output": "/dev/null/out"}, kbuild.KbuildError, "cannot be written"),
        ({"output": "a\0b"}, kbuild.KbuildError, "null byte"),
    ],
)
def test_errors_that_stop_the_build_are_raised_and_nothing_is_printed(inside, capfd, arguments, kind, message):
    with pytest.raises(kind, match=message):
        kbuild.build(**{"sources": description("a")} | arguments)
    assert capfd.readouterr() == ("", "")


def test_attributes_are_in_the_key_but_for_those_without_effect(inside):
    inside.describe("a")

    def status(**attrs):
        return kbuild.build("src", "out", backend="one", attrs=attrs).kernels[0].status

    assert [status(), status(compile_cache="./", log_level=1), status(tile=4)] == ["built", "cached", "built"]
    assert json.loads(inside.published()["a.so"])[3] == {"tile": 4}
    assert kbuild.rebuild("out", backend="one").kernels[0].in_place
    assert kbuild.rebuild("out", backend="one", attrs={}).kernels[0].reason == "the attributes changed"


def test_from_a_daemon_in_a_script_with_no_guard(project):
    project.describe("a")
    text = """
        import multiprocessing, kbuild
        print("top", flush=True)
        def work():
            print(kbuild.build("src", backend="one").kernels[0].status, flush=True)
        daemon = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        daemon.start()
        daemon.join()
        work()
    """
    assert script(project, text).communicate()[0].split() == ["top", "built", "cached"]


def test_the_build_ends_with_a_killed_caller(project):
    project.describe("a", one={"shell": "touch hanging; sleep 600"})
    with script(project, "import kbuild; kbuild.build('src', backend='one')") as caller:
        wait_for((project.root / "hanging").exists)
        caller.kill()
    wait_for(lambda: not project.processes())
    assert not os.listdir(project.tmp)


def test_one_engine_serves_many_batches_with_deadlines_and_rests(project):
    project.describe("a", one={"shell": "echo $PPID >> pids"})
    project.describe("hangs", one={"until": "never"})
    text = """
        import os, psutil, signal
        from kbuild.engine.engine import Engine
        from kbuild.engine.request import Request
        from kbuild.settings import load_settings

        def build(path, **more):
            kernel = engine.build(Request([path], force=True, **more)).kernels[0]
            print(kernel.error or kernel.status)

        with Engine(load_settings({"backend": "one", "jobs": 1})) as engine:
            build("src/a.info")
            build("src/a.info")
            psutil.Process().children()[0].send_signal(signal.SIGKILL)
            build("src/a.info")
            build("src/hangs.info", seconds=0.3)
            build("src/a.info")
            engine.rest()
            print(psutil.Process().children())
            build("src/a.info")
    """
    late = "src/hangs.info: one: was not done in the 0.3 s that the whole batch was given"
    assert script(project, text).communicate()[0].splitlines() == [*["built"] * 3, late, "built", "[]", "built"]
    pids = (project.root / "pids").read_text().split()
    assert pids[0] == pids[1] and len(set(pids)) == 4
