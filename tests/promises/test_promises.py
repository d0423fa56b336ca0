"""What each release promised. Its folder here holds what that release printed and wrote, and never changes.

`surface.json` is the output of `surface.py`. `stored.tar` has a `kbuild.toml`, the `cache` and the `kernel_meta` of a
build of two kernels by a puppet backend and one by `native`, and that cache's `bundle.zip`.
"""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from kbuild.description import parse
from kbuild.verify import verify
from tests.support.building import statuses

HERE = Path(__file__).parent
releases = pytest.mark.parametrize("release", [path.parent.name for path in HERE.glob("*/surface.json")])


@releases
def test_every_public_name_flag_exit_code_and_field_is_still_there(project, release):
    now = subprocess.check_output([sys.executable, HERE / "surface.py"], cwd=project.root, env=project.env)
    assert set(json.loads((HERE / release / "surface.json").read_bytes())) - set(json.loads(now)) == set()


@pytest.fixture
def stored(project, release):
    with tarfile.open(HERE / release / "stored.tar") as archive:
        archive.extractall(project.root, filter="data")
    del project.env["KBUILD_CACHE_DIR"]
    return project


@releases
def test_its_output_folder_and_configuration_open(stored):
    folder = stored.root / "kernel_meta"
    files = {suffix: (folder / f"by_native{suffix}").read_bytes() for suffix in (".so", ".json")}
    assert verify(parse((folder / "by_native.info").read_bytes()), files).status == "verified"
    kernels = stored.kernels("rebuild", "kernel_meta")
    assert kernels["a"]["in_place"] and kernels["b"]["in_place"] and not stored.calls()
    assert kernels["by_native"]["reason"] == "backend native changed: compiler"


@releases
@pytest.mark.parametrize("cache", ["cache", "from the bundle"])
def test_its_cache_and_bundle_open_whole(stored, cache):
    flag = f"--cache-dir={cache}"
    if cache != "cache":
        assert "imported 3 entries" in stored.run("cache", "import", "bundle.zip", flag).stdout
    assert "3 entries are sound, 0 damaged" in stored.run("cache", "verify", flag).stdout
    kernels = stored.kernels("build", "kernel_meta/a.info", "kernel_meta/b.info", "-o", "out", flag)
    assert statuses(kernels) == {"a": "cached", "b": "cached"}
    assert stored.published().items() <= stored.published(stored.root / "kernel_meta").items()
