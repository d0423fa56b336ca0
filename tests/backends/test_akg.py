"""The real AKG. Only the CANN toolkit is a stand-in."""

import ctypes
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from kbuild.backends.akg import AkgBackend
from kbuild.backends.base import CompileError, Job, OptionError
from kbuild.description import parse
from kbuild.verify import verify
from tests.support.building import wait_for
from tests.support.describe import Sketch
from tests.support.vendor import CANN, run_mindspore_compiler, scaled_sum, use_cann

ON_910B = {"target_info": {"arch": "Ascend910B2"}}


@pytest.fixture
def akg(mindspore_python, monkeypatch):
    use_cann(monkeypatch)
    return AkgBackend("akg", {"python": mindspore_python})


def built(backend, text, **job):
    job = Job(parse(text), **job)
    assert backend.refusal(job) is None
    return backend.compile(job)


def unknown_op(process):
    sketch = Sketch("Fused_unknown", process)
    return sketch.text(sketch.op("Frobnicate", sketch.input([8])))


def drivers(parent=None):
    return [child for child in psutil.Process(parent).children() if "driver.py" in " ".join(child.cmdline())]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_on_the_cpu_it_builds_a_custom_op_and_retargets(any_mindspore_python, tmp_path, monkeypatch):
    monkeypatch.setenv("KBUILD_AKG_PYTHON", any_mindspore_python)
    monkeypatch.chdir(tmp_path)
    akg = AkgBackend("akg", {})
    source = (
        "def twice(a):\n    c = output_tensor(a.shape, a.dtype)\n"
        "    for i in range(a.shape[0]):\n        c[i] = a[i] * 2.0\n    return c\n"
    )
    sketch = Sketch("Fused_Custom")
    custom = sketch.op("Custom", sketch.input([8]), func_type="hybrid", func_name="twice", func_source_str=source)
    product = built(akg, sketch.text(custom), attrs={"compile_cache": "./"})
    for_cuda = scaled_sum(process="cuda", shape=(33,), target_info={"compute_capability": "8.0"})
    assert verify(parse(scaled_sum(process="cpu", shape=(33,))), built(akg, for_cuda, retarget=True).files).status == (
        "verified"
    )
    assert not list(tmp_path.iterdir())

    (tmp_path / "kernel.so").write_bytes(product.files[".so"])
    x, y, callbacks = np.arange(8, dtype="f"), np.zeros(8, "f"), np.zeros(4, "q")
    arguments = (ctypes.c_void_p * 3)(callbacks.ctypes.data, x.ctypes.data, y.ctypes.data)
    ctypes.CDLL(str(tmp_path / "kernel.so")).Fused_Custom_kernel(arguments)
    assert y.tolist() == (2 * x).tolist()


def test_a_kernel_is_what_akg_gives_alone_whatever_came_before(akg, mindspore_python, tmp_path):
    (tmp_path / "k.info").write_bytes(scaled_sum())
    assert run_mindspore_compiler(mindspore_python, "k.info", "AKG", tmp_path).returncode == 0

    newer = built(akg, scaled_sum(**ON_910B))
    assert json.loads(newer.files[".o"]) == {"arch": "Ascend910B2", "by": "akg"}
    with pytest.raises(CompileError, match=r"AKG failed: .*Frobnicate"):
        built(akg, unknown_op("aicore"))
    dumped = {}
    product = built(akg, scaled_sum(), dump=dumped.__setitem__)

    assert json.loads(product.files[".json"])["blockDim"] > 1
    for suffix in (".json", ".o"):
        assert product.files[suffix] == (tmp_path / f"kernel_meta/Fused_scaled_sum{suffix}").read_bytes()
    graph = json.loads(product.byproducts["composite.info"])
    assert graph == json.loads((tmp_path / "composite/Fused_scaled_sum.info").read_text())
    assert {"given.info", "composite.info"} <= dumped.keys()


def test_a_failed_build_says_why_and_still_leaves_the_dump(akg, tmp_path, monkeypatch):
    (tmp_path / "ccec").write_text("#!/bin/sh\necho 'k.cce:1: error: no licence' >&2\nexit 1\n")
    (tmp_path / "ccec").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("PYTHONPATH")
    with pytest.raises(CompileError, match="no licence") as failure:
        built(akg, scaled_sum())
    assert "composite.info" in failure.value.byproducts
    with pytest.raises(CompileError, match="No module named 'tbe'; install Huawei's CANN toolkit"):
        built(akg, scaled_sum(**ON_910B))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_cuda_gives_ptx_that_ptxas_accepts(mindspore_python, tmp_path):
    akg = AkgBackend("akg", {"python": mindspore_python, "compute_capability": "8.0"})
    for capability, top_level in (
        ("80", {"compute_capability": "7.0"}),
        ("86", {"target_info": {"compute_capability": "8.6"}}),
    ):
        sketch = Sketch("Fused_Tanh", "cuda", **top_level)
        product = built(akg, sketch.text(sketch.op("Tanh", sketch.input([4096], "float16"))))
        ptx = product.files[".ptx"]
        assert f".target sm_{capability}".encode() in ptx
        assert json.loads(product.files[".json"])["sha256"] == hashlib.sha256(ptx).hexdigest()
        (tmp_path / "k.ptx").write_bytes(ptx)
        subprocess.run(["nvcc", "--cubin", f"-arch=sm_{capability}", "k.ptx"], cwd=tmp_path, check=True)


def test_a_killed_driver_is_started_again(akg):
    before = drivers()
    first = built(akg, scaled_sum())
    (driver,) = set(drivers()) - set(before)
    driver.kill()
    wait_for(lambda: has_ended(driver))
    assert built(akg, scaled_sum()).files == first.files


@pytest.mark.parametrize("victim", ["worker", "driver"])
def test_a_hung_compiler_descends_from_the_worker_and_does_not_outlive_a_kill(mindspore_python, tmp_path, victim):
    (tmp_path / "ccec").write_text("#!/bin/sh\nexec sleep 600\n")
    (tmp_path / "ccec").chmod(0o755)
    script = (
        "import sys; from kbuild.backends import akg, base; from kbuild.description import parse\n"
        "akg.AkgBackend('akg', {'python': sys.argv[1]}).compile(base.Job(parse(sys.argv[2].encode())))"
    )
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", script, mindspore_python, scaled_sum()]
    with psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as worker:
        try:
            wait_for(lambda: any(child.info["name"] == "sleep" for child in descendants(worker)))
            family = worker.children(recursive=True)
            (worker if victim == "worker" else drivers(worker.pid)[0]).send_signal(signal.SIGKILL)
            wait_for(lambda: all(map(has_ended, family)))
            assert ("AKG was killed" in worker.stderr.read()) == (victim == "driver")
        finally:
            worker.kill()


def descendants(process):
    family = {child.pid for child in process.children(recursive=True)}
    return [other for other in psutil.process_iter(["name"]) if other.pid in family]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (scaled_sum("a;touch b"), "not a C identifier"),
        (scaled_sum().replace(b"input_0", b"x, int y"), "not a C identifier"),
        (scaled_sum(shape=(-1, 4)), "only static shapes"),
    ],
)
def test_refusals(akg, text, reason):
    assert reason in akg.refusal(Job(parse(text)))


def test_what_is_missing_is_named(mindspore_python, tmp_path, monkeypatch):
    def refusal(process, **options):
        return AkgBackend("akg", options).refusal(Job(parse(scaled_sum(process=process))))

    monkeypatch.setenv("PATH", str(tmp_path))
    assert "set KBUILD_AKG_PYTHON" in refusal("cpu")
    assert "is not an executable file" in refusal("cpu", python=str(tmp_path / "python"))
    assert "has no MindSpore" in refusal("cpu", python=sys.executable)
    assert "not the folder of MindSpore" in refusal("cpu", python=mindspore_python, mindspore=str(tmp_path))
    assert "source its set_env.sh" in refusal("aicore", python=mindspore_python)
    assert "install the CUDA toolkit" in refusal("cuda", python=mindspore_python)
    shutil.copy(CANN / "bin/ccec", tmp_path / "nvcc")
    assert "backends.akg.compute_capability" in refusal("cuda", python=mindspore_python)


@pytest.mark.parametrize("options", [{"pyton": "x"}, {"python": 3}, {"compute_capability": "sm_80"}, {"env": "A"}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(OptionError, match=f"backends.akg.{next(iter(options))} "):
        AkgBackend("akg", options)


def test_the_identity_follows_the_installation_and_not_its_place(tmp_path, monkeypatch):
    def install(folder, when):
        for name in ("mindspore/_extends/x.py", "mindspore/_akg/akg/ms/message.py", "mindspore-1.dist-info/RECORD"):
            (folder / name).parent.mkdir(parents=True)
            (folder / name).write_text("one")
            os.utime(folder / name, (when, when))
        return lambda: dict(AkgBackend("akg", {"mindspore": str(folder / "mindspore")}).identity())

    identity = install(tmp_path / "here", 1000)
    seen = [identity()]
    assert install(tmp_path / "there", 2000)() == seen[0]
    tiling = tmp_path / "tiling.json"
    for change in (
        lambda: (tmp_path / "here/mindspore/_akg/akg/ms/message.py").write_text("two"),
        lambda: (tmp_path / "here/mindspore/.commit_id").write_text("another release"),
        lambda: use_cann(monkeypatch),
        lambda: monkeypatch.setenv("MS_DEV_POLY_SCHEDULER", "isl"),
        lambda: monkeypatch.setenv("MS_GRAPH_KERNEL_TILING", str(tiling)),
        lambda: tiling.write_text("{}"),
    ):
        change()
        assert identity() not in seen
        seen.append(identity())
