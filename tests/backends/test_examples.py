"""The worked examples of docs/backends.md."""

import shutil
import tomllib
from pathlib import Path

from tests.support.building import Project

EXAMPLES = Path(__file__).parents[2] / "examples"
NAME = "Fused_Add_Mul_mean_of_two"


def test_the_command_backend_builds_a_right_kernel(tmp_path):
    project = Project(tmp_path)
    shutil.copytree(EXAMPLES / "command_backend", tmp_path, dirs_exist_ok=True)
    kernel = project.kernels("build", f"{NAME}.info", "--verify")[NAME]
    assert (kernel["backend"], kernel["verdict"]) == ("mycc", "verified")
    assert project.kernels("build", f"{NAME}.info")[NAME]["status"] == "cached"
    project.env["MYCC_FLAGS"] = "-no-such-flag"
    assert "-no-such-flag" in project.kernels("build", f"{NAME}.info")[NAME]["error"]


def test_the_plug_in_is_found_through_its_entry_point(tmp_path):
    project, package = Project(tmp_path), EXAMPLES / "plugin_backend"
    ((group, entries),) = tomllib.loads((package / "pyproject.toml").read_text())["project"]["entry-points"].items()
    installed = tmp_path / "site/kbuild_prebuilt-1.0.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Name: kbuild-prebuilt\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\nprebuilt = {entries['prebuilt']}\n")
    shutil.copy(package / "kbuild_prebuilt.py", installed.parent)
    project.env["PYTHONPATH"] = str(installed.parent)

    for name in ("same", "changed"):
        project.describe(name, folder=tmp_path / "tuned")
    project.kernels("build", "tuned", "-o", "tuned")
    project.describe("same")
    project.describe("changed", constant=2.0)
    project.describe("other")
    project.configure('[backends.prebuilt]\nfolder = "tuned"\n')
    kernels = project.build(backends="prebuilt,native")
    winners = {name: kernel["backend"] for name, kernel in kernels.items()}
    assert winners == {"changed": "native", "other": "native", "same": "prebuilt"}
