import os
from pathlib import Path

import pytest

from kbuild import SettingsError
from kbuild.settings import load_settings, read_size


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "kbuild.toml"


def test_flag_then_variable_then_folder_then_user(local, monkeypatch):
    users = Path(os.environ["XDG_CONFIG_HOME"], "kbuild/kbuild.toml")
    users.parent.mkdir(parents=True)
    users.write_text(
        'jobs = 1\ntimeout = 1\nmemory = 1\ncache_size = 1\ncache_dir = "here"\n[backends.akg]\npython = "a"'
    )
    local.write_text('jobs = 2\ntimeout = 2\nmemory = 2\n[backends.akg]\ncompute_capability = "8.0"')
    monkeypatch.setenv("KBUILD_JOBS", "3")
    monkeypatch.setenv("KBUILD_TIMEOUT", "3")
    monkeypatch.setenv("KBUILD_AKG_PYTHON", "b")
    settings = load_settings({"jobs": "4", "memory": None})
    assert (settings.jobs, settings.timeout, settings.memory, settings.cache_size) == (4, 3, 2, 1)
    assert settings.cache_dir == str(users.parent / "here")
    assert settings.backends == {"akg": {"python": "b", "compute_capability": "8.0"}, "tbe": {"python": "b"}}


def test_config_stands_in_for_the_folders_file(local):
    local.write_text("jobs = 2\ntimeout = 2")
    Path("other.toml").write_text("jobs = 5")
    assert (load_settings(config="other.toml").jobs, load_settings(config="other.toml").timeout) == (5, 300)
    with pytest.raises(SettingsError, match=r"absent\.toml: No such file"):
        load_settings(config="absent.toml")


def test_a_file_saved_on_windows_is_the_same(local):
    text = 'cache-dir = "~/c"\nbackend = "akg, tbe"\nselect = "First"\n'
    local.write_text(text)
    clean = load_settings()
    local.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert load_settings() == clean
    assert (clean.cache_dir, clean.backend, clean.select) == (os.path.expanduser("~/c"), ("akg", "tbe"), "first")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"timout = 3", "'timout' is not a setting; did you mean 'timeout'?"),
        (b"jobs = true", "'jobs' must be a whole number"),
        (b"jobs = 1.5", "'jobs' must be a whole number"),
        (b"timeout = nan", "must be a number of seconds"),
        (b"memory = '4 gallons'", "such as 512M or 4G"),
        (b"backends = ['akg']", "the key that chooses backends is `backend`"),
        (b"[backend.mycc]\ncommand = []", "a backend's name"),
        (b"[kernels]\na = 1", "a table of globs"),
        (b"jobs =", "is not TOML"),
        ("jobs = 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_mistakes_name_the_file_and_the_cause(local, text, message):
    local.write_bytes(text)
    with pytest.raises(SettingsError) as raised:
        load_settings()
    assert str(raised.value).startswith("kbuild.toml: ") and message in str(raised.value)


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("KBUILD_VERIFY", "maybe")
    with pytest.raises(SettingsError, match="KBUILD_VERIFY must be true or false"):
        load_settings()


def test_sizes():
    assert [read_size(size) for size in ("4G", "4 GiB", "4gb", "4096M", 4 << 30)] == [4 << 30] * 5
    assert read_size("1.5k") == 1536


def test_a_size_with_no_unit_gets_a_warning_and_variables_in_a_file_are_expanded(project):
    project.env |= {"PLACE": str(project.root / "elsewhere")}
    del project.env["KBUILD_CACHE_DIR"]
    project.configure('cache_size = 5\ncache_dir = "$PLACE/kc"')
    done = project.run("cache", "stats")
    assert "give a unit, such as 5M or 5G" in done.stderr and f"{project.root}/elsewhere/kc" in done.stdout


@pytest.mark.parametrize(("cpu", "cause"), [("v3", "is not a CPU"), ("armv8-a", "cannot run the kernels")])
def test_a_cpu_that_will_not_do_stops_kbuild_run_before_the_program(project, cpu, cause):
    done = project.run("run", "--", "echo", "started", env=project.env | {"KBUILD_CPU": cpu})
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr
