"""Machines as they are: folders that are read-only, full, shared, flaky or missing."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.building import assert_whole, statuses

IS_ROOT = os.getuid() == 0


def launcher(*words):
    if subprocess.run([*words, "true"], capture_output=True).returncode:
        pytest.skip(f"{words[0]} is not allowed here")
    return {"launcher": words}


def bound_by_permissions():
    return launcher("setpriv", "--bounding-set=-all", "--inh-caps=-all") if IS_ROOT else {}


def as_user(number):
    """One who has no entry in /etc/passwd. Reading stays allowed, for the sake of the test's Python."""
    powers = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
    return launcher("setpriv", f"--reuid={number}", f"--regid={number}", "--clear-groups", *powers)


def with_mount(folder, options):
    folder.mkdir(exist_ok=True)
    mount = f'mount -t tmpfs -o {options} none {shlex.quote(str(folder))} && exec "$@"'
    return launcher("unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh")


def test_a_read_only_cache_is_still_read(project):
    project.describe("old")
    project.build()
    project.describe("new")
    subprocess.run(["chmod", "-R", "a-w", project.cache], check=True)
    done = project.run("build", "src", "--backend=one", **bound_by_permissions())
    assert done.returncode == 0 and "1 built, 1 from the cache" in done.stderr
    assert done.stderr.count("could not be written: Permission denied") == 1


def test_users_share_a_cache_whose_folder_allows_it(project):
    project.cache.mkdir()
    (project.root / "calls").touch()
    for path in (project.root, project.cache, project.tmp, project.root / "calls"):
        path.chmod(0o777)
    for number, name in enumerate("ab"):
        project.describe(name)
        done = project.run("build", "src", "-o", name, "--backend=one", umask=0o077, **as_user(54321 + number))
        assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    assert project.calls() == ["one a", "one b"]
    assert all(path.stat().st_mode & 0o066 == 0o066 for path in project.cache.rglob("*"))


def test_a_flaky_cache_never_fails_a_build(project):
    for number in range(20):
        project.describe(f"k{number}", one={"sleep": 0.06 * (number == 0)})
    project.build("--no-cache")
    assert not project.cache.exists()
    files = project.published()
    faulty = [sys.executable, Path(__file__).parents[1] / "support/faulty.py", project.cache]
    for seed in range(4):
        project.forget_output()
        words = [str(seed), "build", "src", "-o", "out", "--backend=one", "--cache-size=5K"]
        done = subprocess.run([*faulty, *words], cwd=project.root, env=project.env, capture_output=True, text=True)
        assert done.returncode == 0 and "could not be written" in done.stderr, done.stderr
        assert project.published() == files


def test_a_cache_that_is_a_file_or_is_full(project):
    project.describe("a", one={"padding": 100_000})
    assert statuses(project.build("--cache-dir=src/a.info")) == {"a": "built"}
    project.forget_output()
    assert statuses(project.build(**with_mount(project.cache, "size=16k"))) == {"a": "built"}


def test_no_home_and_an_unwritable_working_folder(project):
    project.describe("a")
    project.out.mkdir()
    for folder in (project.out, project.tmp):
        folder.chmod(0o777)
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "KBUILD_CACHE_DIR"):
        project.env.pop(name, None)
    assert statuses(project.build(backends="native", **as_user(54321))) == {"a": "built"}
    assert_whole(project.out)


def test_a_noexec_temporary_folder(project):
    project.describe("a")
    assert (
        project.build("--verify", backends="native", **with_mount(project.tmp, "noexec"))["a"]["verdict"] == "verified"
    )


def test_an_unwritable_output_folder_is_a_clear_error_unless_it_is_up_to_date(project):
    project.describe("a")
    project.build()
    subprocess.run(["chmod", "-R", "a-w", project.out], check=True)
    assert project.build(**bound_by_permissions())["a"]["in_place"]
    project.describe("b")
    for output, cause in (
        ("out", "Permission denied"),
        ("out/new", "Permission denied"),
        ("src/a.info", "not a folder"),
    ):
        done = project.run("build", "src", "-o", output, "--backend=one", **bound_by_permissions())
        assert done.returncode == 1 and f"the output folder {output} cannot be written" in done.stderr
        assert cause in done.stderr


def test_a_full_output_folder_fails_only_what_does_not_fit(project):
    project.describe("large", one={"padding": 200_000})
    project.describe("small")
    kernels = project.build(**with_mount(project.out, "size=64k"))
    assert statuses(kernels) == {"large": "failed", "small": "built"}
    assert "No space left on device" in kernels["large"]["error"]
    assert statuses(project.build()) == dict.fromkeys(kernels, "cached")


def test_a_full_standard_output_is_one_clear_error(project):
    project.describe("a")
    with open("/dev/full", "w") as full:
        done = project.run("build", "src", "--backend=one", "--json", stdout=full)
    assert done.returncode == 1 and done.stderr.count("kbuild: error: No space left on device") == 1


def test_a_read_only_cache_is_not_said_to_be_cleaned(project):
    project.describe("a")
    project.build()
    (entry,) = project.cache.glob("v1/?/*")
    entry.write_bytes(b"damaged")
    subprocess.run(["chmod", "-R", "a-w", project.cache], check=True)
    assert "1 damaged and 0 removed" in project.run("cache", "verify", **bound_by_permissions()).stdout
    done = project.run("cache", "gc", "--cache-size=1", **bound_by_permissions())
    assert done.returncode == 1 and "removed 0 entries" in done.stdout and "could not be written" in done.stderr
