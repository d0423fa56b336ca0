"""The manual's recipes, followed word for word."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.manual import blocks, follow, machine, set_writable
from tests.support.native import runnable
from tests.support.running import ROOT
from tests.support.vendor import cann_environment


def with_script(folder, python, has_kbuild=True):
    environment = machine(folder, python, has_kbuild)
    (folder / "train.py").write_text(blocks("first-run.md", "python")[0])
    return environment


def test_the_first_run(tmp_path, mindspore_python):
    folder = tmp_path / "work"
    printed = follow(blocks("first-run.md", "console"), folder, with_script(folder, mindspore_python))
    assert any(" native " in line and line.startswith("Fused_Adam") for line in printed)


def test_serving(tmp_path, later_mindspore_python):
    environment = machine(folder := tmp_path / "work", later_mindspore_python)
    export, serve = blocks("serving.md", "python")
    (folder / "export.py").write_text(export)
    follow(blocks("serving.md", "console"), folder, environment)
    subprocess.run([sys.executable, "-c", serve], cwd=folder, check=True)


@pytest.fixture(scope="module")
def build_host(tmp_path_factory, mindspore_python):
    runnable("x86-64-v3")
    folder = tmp_path_factory.mktemp("builder") / "work"
    follow(blocks("shipping.md", "console", "On the build host"), folder, with_script(folder, mindspore_python))
    return folder


@pytest.mark.thorough
def test_shipping_to_a_machine_with_kbuild(build_host, tmp_path, mindspore_python):
    folder = tmp_path / "srv/app"
    environment = with_script(folder, mindspore_python)
    shutil.copy(build_host / "kernels.zip", folder)
    follow(blocks("shipping.md", "console", "With kbuild there"), folder, environment)
    set_writable(folder, False)
    printed = follow(["$ kbuild run --fuse --cpu x86-64-v3 -- python train.py\n"], folder, environment)
    assert (
        printed[-1].startswith("kbuild: 0 built, 0 cached, 2 already in place, 0 failed") and "only" not in printed[-1]
    )
    set_writable(folder, True)
    shutil.rmtree(folder / "akg_kernel_meta")
    printed = follow(["$ kbuild run --fuse --cpu x86-64-v2 -- python train.py\n"], folder, environment)
    assert "nearest entry differs in cpu: native built it for x86-64-v3" in printed[-1]


def test_shipping_to_a_machine_without_kbuild(build_host, tmp_path, mindspore_python):
    folder = tmp_path / "opt/app"
    environment = with_script(folder, mindspore_python, has_kbuild=False)
    kernels = shutil.copytree(build_host / "akg_kernel_meta", folder / "akg_kernel_meta")
    with open(folder / "train.py", "a") as script:
        script.write("print(*{line.split()[-1] for line in open('/proc/self/maps') if '/Fused_' in line}, sep='\\n')\n")
    set_writable(folder, False)
    printed = follow(blocks("shipping.md", "console", "Without kbuild"), folder, environment)
    assert set(map(str, kernels.glob("*.so"))) <= set(printed) and not any("kbuild: " in line for line in printed)

    set_writable(folder, True)
    stem = max(kernels.glob("*.info"), key=os.path.getsize).stem
    for path in kernels.glob(f"{stem}.*"):
        path.unlink()
    set_writable(folder, False)
    printed = follow(blocks("shipping.md", "console", "Without kbuild"), folder, environment)
    assert any("eager code runs unfused" in line for line in printed)

    set_writable(folder, True)
    facts = kernels / ".kbuild/hook/frozen.json"
    facts.write_text(json.dumps(json.loads(facts.read_text()) | {"needs": ["avx9000"]}))
    with pytest.raises(AssertionError, match="this CPU lacks avx9000"):
        follow(blocks("shipping.md", "console", "Without kbuild"), folder, environment)


def test_a_program_in_a_read_only_folder_runs_and_is_told_why_nothing_was_fused(tmp_path, mindspore_python):
    environment = with_script(tmp_path / "work", mindspore_python)
    set_writable(tmp_path / "work", False)
    printed = follow(["$ kbuild run --fuse -- python train.py\nloss 2.32 -> 0.05\n"], tmp_path / "work", environment)
    assert "the kernel folder is read-only" in printed[-1]


def test_the_ascend_page(tmp_path, mindspore_python):
    folder = tmp_path / "clone"
    environment, cann = machine(folder, mindspore_python), cann_environment()
    environment |= {"PATH": f"{cann['PATH'].split(':')[0]}:{environment['PATH']}", "PYTHONPATH": cann["PYTHONPATH"]}
    for part in ("examples/ascend", "examples/descriptions", "configs"):
        shutil.copytree(ROOT / part, folder / part)
    script = "".join(blocks("ascend.md", "sh", heading)[0] for heading in ("Build kernels", "Write the op package"))

    def run(commands):
        return subprocess.run(["sh", "-ec", commands], cwd=folder, env=environment, capture_output=True, text=True)

    done = run(script)
    assert done.returncode == 0 and "2 built" in done.stderr and "warning" not in done.stderr, done.stderr
    (registrations,) = folder.glob("vendors/mine/**/aic-ascend910-ops-info.json")
    assert "Fused_x8_y1" in json.loads(registrations.read_bytes())
    assert "is written for cpu" in run("kbuild gen-op-info config impl --from examples/descriptions").stderr
