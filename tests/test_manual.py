"""The manual's recipes, followed word for word."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support.manual import blocks, follow, machine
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
    assert any(" native " in line and line.endswith("Default/network-WithLossCell") for line in printed)


@pytest.fixture(scope="module")
def build_host(tmp_path_factory, mindspore_python):
    runnable("x86-64-v3")
    folder = tmp_path_factory.mktemp("builder") / "work"
    follow(blocks("shipping.md", "console", "On the build host"), folder, with_script(folder, mindspore_python))
    return folder


def test_shipping_to_a_machine_with_kbuild(build_host, tmp_path, mindspore_python):
    folder = tmp_path / "srv/app"
    environment = with_script(folder, mindspore_python)
    shutil.copy(build_host / "kernels.zip", folder)
    follow(blocks("shipping.md", "console", "With kbuild there"), folder, environment)
    shutil.rmtree(folder / "akg_kernel_meta")
    printed = follow(["$ kbuild run --fuse --cpu x86-64-v2 -- python train.py\n"], folder, environment)
    assert "nearest entry differs in cpu: native built it for x86-64-v3" in printed[-1]


def test_shipping_to_a_machine_without_kbuild(build_host, tmp_path, mindspore_python):
    folder = tmp_path / "opt/app"
    environment = with_script(folder, mindspore_python, has_kbuild=False)
    kernels = shutil.copytree(build_host / "akg_kernel_meta", folder / "akg_kernel_meta")
    before = {path.name: path.stat().st_mtime_ns for path in kernels.glob("*.[sj]*")}
    with open(folder / "train.py", "a") as script:
        script.write("print(*{line.split()[-1] for line in open('/proc/self/maps') if '/Fused_' in line}, sep='\\n')\n")
    printed = follow(blocks("shipping.md", "console", "Without kbuild"), folder, environment)
    assert set(map(str, kernels.glob("*.so"))) <= set(printed) and not any("kbuild: " in line for line in printed)
    assert {path.name: path.stat().st_mtime_ns for path in kernels.glob("*.[sj]*")} == before

    max(kernels.glob("*.json"), key=os.path.getsize).unlink()
    printed = follow(blocks("shipping.md", "console", "Without kbuild"), folder, environment)
    assert any("their ops run unfused" in line for line in printed)

    facts = kernels / ".kbuild/hook/frozen.json"
    facts.write_text(json.dumps(json.loads(facts.read_text()) | {"needs": ["avx9000"]}))
    with pytest.raises(AssertionError, match="this CPU lacks avx9000"):
        follow(blocks("shipping.md", "console", "Without kbuild"), folder, environment)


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
