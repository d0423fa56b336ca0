"""No command loses a file of the user's."""

import os
import shutil
import stat
import subprocess
import zipfile

import pytest

from kbuild.errors import KbuildError
from kbuild.store import bundle
from kbuild.store.cache import Cache
from tests.store.test_file_systems import launcher
from tests.support.building import KBUILD, statuses

WRITERS = [
    ("build", "src", "--backend=one", "--trace"),
    ("rebuild", "out", "--backend=one", "--trace"),
    ("explain", "src/k.info", "--backend=one", "--dot"),
    ("cache", "export"),
]


@pytest.fixture
def built(project):
    project.describe("k")
    project.build()
    return project


@pytest.mark.parametrize("words", [*WRITERS, ("run", "--profile-json"), ("run", "--profile-trace")])
@pytest.mark.thorough(words=("run", "--profile-trace"))
def test_an_output_replaces_only_its_own_kind(built, words):
    rest = ["--", "true"] * (words[0] == "run")
    with zipfile.ZipFile(built.root / "photos.zip", "w") as other:
        other.writestr("a.jpg", "picture")
    for name in ("src/k.info", "out/k.json", "photos.zip"):
        before = (built.root / name).read_bytes()
        done = built.run(*words, name, *rest)
        assert done.returncode == 2 and name in done.stderr and (built.root / name).read_bytes() == before
    (built.root / "mine").touch()
    for _ in range(2):
        assert built.run(*words, "mine", *rest).returncode == 0 and (built.root / "mine").stat().st_size


@pytest.mark.parametrize(
    ("name", "text"), [("k.json", None), ("k.json", '{"lr": 0.1}'), ("k.json", "// settings"), ("k.so", "a library")]
)
def test_a_kernel_does_not_replace_a_file_that_is_no_kernels(project, name, text):
    path, theirs = project.describe("k"), project.root / name
    project.describe("other")
    theirs.write_bytes(before := text.encode() if text else path.read_bytes())
    kernels = project.kernels("build", "src", "-o", ".", "--backend=one")
    assert statuses(kernels) == {"k": "failed", "other": "built"}
    assert f"{name} is not a kernel's file" in kernels["k"]["error"] and theirs.read_bytes() == before


def test_a_kernel_of_mindspores_own_server_is_replaced(project):
    project.describe("k")
    project.out.mkdir()
    (project.out / "k.json").write_text('{"kernelName": "k_kernel", "sha256": "0"}')
    (project.out / "k.so").write_text("old")
    assert statuses(project.build()) == {"k": "built"} and (project.out / "k.so").read_text() != "old"


def test_an_empty_export_does_not_replace_a_bundle(built):
    built.run("cache", "export", "b.zip")
    before = (built.root / "b.zip").read_bytes()
    shutil.rmtree(built.cache)
    done = built.run("cache", "export", "b.zip")
    assert done.returncode == 2 and "cache import" in done.stderr and (built.root / "b.zip").read_bytes() == before


def test_an_export_follows_a_link_and_writes_into_a_pipe(built):
    (built.root / "link").symlink_to("real.zip")
    os.mkfifo(built.root / "pipe")
    assert built.run("cache", "export", "link").returncode == 0 and (built.root / "link").is_symlink()
    with built.start("cache", "export", "pipe") as export:
        (built.root / "piped.zip").write_bytes((built.root / "pipe").read_bytes())
        export.communicate()
    (built.root / "printed.zip").write_bytes(
        subprocess.check_output([*KBUILD, "cache", "export", "/dev/stdout"], env=built.env)
    )
    assert stat.S_ISFIFO((built.root / "pipe").stat().st_mode)
    for name in ("real.zip", "piped.zip", "printed.zip"):
        assert "imported 1 " in built.run("cache", "import", name, f"--cache-dir=for-{name}").stdout


@pytest.mark.parametrize("locked", ["v1", "v1/?", "v1/?/*"])
@pytest.mark.parametrize("action", [("verify",), ("export", "b.zip")])
def test_a_cache_that_cannot_be_read_is_not_empty_or_damaged(built, locked, action):
    (entry,), (path,) = built.cache.glob("v1/?/*"), built.cache.glob(locked)
    path.chmod(0)
    powerless = launcher("setpriv", "--bounding-set=-all", "--inh-caps=-all") if not os.geteuid() else {}
    done = built.run("cache", *action, **powerless)
    path.chmod(0o700)
    assert done.returncode == 1 and "permission denied" in done.stderr.lower()
    assert entry.exists() and not (built.root / "b.zip").exists()


def test_no_flipped_bit_loses_an_entry_of_a_bundle_silently(built):
    built.describe("second")
    built.build()
    built.run("cache", "export", "b.zip")
    sound, path = (built.root / "b.zip").read_bytes(), built.root / "flipped.zip"
    cache = Cache(str(built.cache), 1 << 30)
    for bit in range(8 * sound.index(b"PK\x01\x02"), 8 * len(sound)):
        path.write_bytes((int.from_bytes(sound, "little") ^ 1 << bit).to_bytes(len(sound), "little"))
        try:
            _, present, refused = bundle.import_into(cache, str(path))
        except KbuildError:
            continue
        assert present == 2 or refused, bit
