import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.building import statuses, wait_for


@pytest.mark.thorough
def test_sigkill_at_a_hundred_moments(project):
    tests = Path(__file__).parents[1]
    env = project.env | {"PYTHONPATH": os.pathsep.join([project.env["PYTHONPATH"], str(tests.parent)])}
    command = [sys.executable, tests / "support/killer.py", "100"]
    done = subprocess.run(command, cwd=project.root, env=env, capture_output=True, text=True)
    assert done.stdout == "100\n", done.stderr[-2000:]
    project.build()
    project.kernels("build", "src", "-o", "clean", "--backend=one", "--no-cache")
    assert project.published() == project.published(project.root / "clean")
    assert not list(project.out.rglob("*.tmp"))
    assert project.run("cache", "verify").returncode == 0
    wait_for(lambda: not project.processes())


def test_eight_builds_agree_with_one_and_compile_each_kernel_once(project):
    for number in range(24):
        project.describe(f"k{number}", one={"until": "go"})
    for number in range(4):
        project.describe(f"real{number}", float(number))
    project.configure('[kernels]\n"k*" = "one"')
    builds = [project.start("build", "src", "-o", "out", "-j2") for _ in range(8)]
    wait_for(lambda: (project.root / "calls").exists() and (project.root / "calls").read_text().count("\n") >= 16)
    (project.root / "go").touch()
    for build in builds:
        assert (build.communicate()[1], build.returncode)[1] == 0
    assert sorted(project.calls()) == sorted(f"one k{number}" for number in range(24))
    assert all(kernel["in_place"] for kernel in project.kernels("build", "src", "-o", "out").values())
    project.kernels("build", "src", "-o", "alone", "--no-cache")
    assert project.published() == project.published(project.root / "alone")


def test_a_reader_sees_no_torn_kernel_while_builds_disagree(project):
    for version in range(6):
        for number in range(20):
            project.describe(f"k{number}", float(version), folder=project.root / f"v{version}")
    project.kernels("build", "v0", "-o", "out", "--backend=one")
    builds = [project.start("build", f"v{version}", "-o", "out", "--backend=one") for version in range(1, 6)]
    seen = set()
    while any(build.poll() is None for build in builds):
        for path in project.out.glob("*.json"):
            try:
                with open(path) as facts:
                    binary = path.with_suffix(".so").read_bytes()
                    if os.fstat(facts.fileno()).st_nlink:  # it was still the kernel's .json after the binary was read
                        assert json.load(facts)["sha256"] == hashlib.sha256(binary).hexdigest()
                        seen.add(binary)
            except FileNotFoundError:
                continue
    assert [build.communicate() and build.returncode for build in builds] == [0] * 5
    assert len(seen) >= 20


def test_a_build_that_is_stuck_on_a_job_holds_up_others_only_until_their_timeout(project):
    project.describe("a", one={"shell": "test -e stuck || { touch stuck; sleep 600; }"})
    with project.start("build", "src", "--backend=one") as stuck:
        wait_for((project.root / "stuck").exists)
        assert statuses(project.build("--timeout=1")) == {"a": "built"}
        stuck.send_signal(signal.SIGTERM)
        stuck.communicate()
