"""What each release promised. Its folder here holds what that release printed and wrote, and never changes.

`surface.json` is the output of `surface.py`, and `stored.tar` that of `store.py`. The first release's has just a
`kbuild.toml`, the `cache` and the `kernel_meta` of two kernels by a puppet and one by `native`, and a `bundle.zip`.
"""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import kbuild
from tests.support.building import statuses

HERE = Path(__file__).parent
FIRST, *LATER = "3e83696", "3ab3bf3"
releases, later_releases = (pytest.mark.parametrize("release", some) for some in ([FIRST, *LATER], LATER))


def test_every_public_name_flag_exit_code_and_field_is_still_there(project):
    now = subprocess.check_output([sys.executable, HERE / "surface.py"], cwd=project.root, env=project.env)
    for path in HERE.glob("*/surface.json"):
        assert set(json.loads(path.read_bytes())) - set(json.loads(now)) == set(), path


@pytest.fixture
def stored(project, release):
    with tarfile.open(HERE / release / "stored.tar") as archive:
        archive.extractall(project.root, filter="data")
    del project.env["KBUILD_CACHE_DIR"]
    return project


@releases
def test_its_output_folder_and_configuration_open(stored):
    folder = stored.root / "kernel_meta"
    assert kbuild.load(folder / "by_native.so")(np.arange(8, dtype="f"))[0].tolist() == list(range(3, 11))
    rows = json.loads(stored.run("cache", "list", "kernel_meta", "--json").stdout)["kernels"]
    assert {"a", "b", "by_native"} <= {row["kernel"] for row in rows if row["backend"] and row["release"] == "0.1.0"}
    kernels = stored.kernels("rebuild", "kernel_meta")
    assert kernels["a"]["in_place"] and kernels["b"]["in_place"] and not stored.calls()
    assert kernels["by_native"]["reason"] == "backend native changed: compiler"


@releases
@pytest.mark.parametrize("cache", ["cache", "from the bundle", "from the folder"])
def test_its_cache_and_bundle_open_whole(stored, cache):
    flag, count = f"--cache-dir={cache}", len(list(stored.root.glob("kernel_meta/*.json")))
    if cache == "from the folder":
        assert stored.run("cache", "export", "bundle.zip", "--from", "kernel_meta", flag).returncode == 0
    if cache != "cache":
        assert f"imported {count} entries" in stored.run("cache", "import", "bundle.zip", flag).stdout
    assert f"{count} entries are sound, 0 damaged" in stored.run("cache", "verify", flag).stdout
    rows = json.loads(stored.run("cache", "list", "--json", flag).stdout)["kernels"]
    assert ("by_native", "native", "x86-64-v2", "0.1.0") in [tuple(row.values())[:4] for row in rows]
    kernels = stored.kernels("build", "kernel_meta/a.info", "kernel_meta/b.info", "-o", "out", flag)
    assert statuses(kernels) == {"a": "cached", "b": "cached"}
    assert stored.published().items() <= stored.published(stored.root / "kernel_meta").items()


@later_releases
def test_its_kernels_with_indices_or_unknown_sizes_load(stored):
    x = np.arange(8, dtype="f")
    assert kbuild.load(stored.root / "kernel_meta/any_size.so")(x[:3])[0].tolist() == [0, -1, -2]
    (rows,) = kbuild.load(stored.root / "kernel_meta/rows.so")(x.reshape(4, 2), np.int32([3, -4, 1]))
    assert rows.tolist() == [[6, 7], [0, 1], [2, 3]]


@later_releases
@pytest.mark.parametrize("part", ("whole", "shrunk"))
def test_its_saved_calls_are_replayed(stored, part):
    done = stored.run("replay", f"saved_call/{part}")
    assert done.returncode == 1 and "makes a NaN at [1]" in done.stdout, done.stderr


@later_releases
@pytest.mark.parametrize("change", ("none", "rebuild", "freeze"))
@pytest.mark.thorough(change="freeze")
def test_its_frozen_folder_serves_its_program(stored, mindspore_python, change):
    if change != "none":
        assert stored.run(change, "akg_kernel_meta").returncode == 0
    environment = stored.env | {"PYTHONPATH": "akg_kernel_meta/.kbuild/hook"}
    command = [mindspore_python, "program.py"]
    done = subprocess.run(command, cwd=stored.root, env=environment, input="2", capture_output=True, text=True)
    assert json.loads(done.stdout.split("\n")[0]) == pytest.approx([0, 3.219]) and done.stdout.endswith("True\n"), (
        done.stderr
    )
