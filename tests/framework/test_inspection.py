import shutil

import pytest

from kbuild.framework.inspection import inspect
from kbuild.settings import Settings


@pytest.fixture
def folder(project):
    for name in ("Fused_a_1234567890123", "b"):
        project.describe(name)
    project.build(backends="native")
    shutil.rmtree(project.src)
    (project.out / "akgs.so").write_bytes(b"binary")
    (project.out / "akgs.json").write_text('{"kernelName": "akgs_kernel", "sha256": "0"}')
    (project.out / "notes.json").write_text("not a kernel's")
    return project.out


def survivors(folder, **settings):
    names = set(inspect(str(folder), Settings(**settings)))
    assert names | {"notes"} == {path.stem for path in folder.glob("*.json")}
    return names


def test_sound_kernels_stay_also_in_a_copy(folder):
    copy = shutil.copytree(folder, folder.with_name("copy"))
    assert survivors(folder) == survivors(copy) == {"Fused_a_1234567890123", "b", "akgs"}


@pytest.mark.parametrize("left", [b"", b'{"kernelNa', b"\0" * 80, b"null"])
def test_a_cut_json_goes_whoever_wrote_it(folder, left):
    for name in ("b", "akgs", "Fused_alone_1234567890123"):
        (folder / f"{name}.json").write_bytes(left)
    assert survivors(folder) == {"Fused_a_1234567890123"}


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"backends": {"native": {"cpu": "x86-64-v2"}}}, {"akgs"}),
        ({"kernels": (("Fused_*", ("akg",)),)}, {"akgs", "b"}),
        ({"verify": True}, {"akgs"}),
    ],
)
def test_kbuilds_stale_kernels_go(folder, settings, kept):
    assert survivors(folder, **settings) == kept


def test_a_native_kernel_with_no_record_is_not_trusted(folder):
    shutil.rmtree(folder / ".kbuild")
    assert survivors(folder) == {"akgs"}
