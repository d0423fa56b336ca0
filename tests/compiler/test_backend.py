"""The files that the native backend makes, and its options."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kbuild
from kbuild.backends.base import Job, OptionError
from kbuild.backends.native import NativeBackend
from kbuild.compiler.cpu import target
from kbuild.compiler.cpu.link import LinkError, link
from kbuild.compiler.llvm import codegen
from kbuild.description.dtypes import DTYPES
from tests.support.describe import Sketch
from tests.support.native import HOST, assert_right, files_of
from tests.support.random_graphs import random_description

LEVELS = ("x86-64-v2", "x86-64-v3", "x86-64-v4", "armv8-a")


def scaled(name="Fused_test", size=1000, **top_level):
    sketch = Sketch(name, **top_level)
    return sketch.parse(sketch.op("Mul", sketch.input([size]), sketch.constant(2.5)))


def metadata_of(description, retarget=False, **options):
    return json.loads(NativeBackend("native", options).compile(Job(description, retarget)).files[".json"])


def test_the_json_is_what_mindspore_checks():
    files = files_of(scaled())
    metadata = json.loads(files[".json"])
    assert metadata["kernelName"] == "Fused_test_kernel"
    assert metadata["sha256"] == hashlib.sha256(files[".so"]).hexdigest()
    assert metadata["objSha256"] == hashlib.sha256(files[".o"]).hexdigest()
    assert metadata["target"]["features"] == list(HOST.features)


def test_block_dim_counts_the_blocks_that_threads_share():
    assert metadata_of(scaled(size=1000))["blockDim"] == 1
    assert metadata_of(scaled(size=1 << 22))["blockDim"] > 64


@pytest.mark.parametrize("cpu", LEVELS)
@pytest.mark.parametrize("suffix", (".so", ".o"))
def test_readelf_finds_no_fault_and_no_undefined_symbol(tmp_path, cpu, suffix):
    (tmp_path / "kernel").write_bytes(files_of(scaled(size=1 << 20), target.NAMED[cpu])[suffix])
    strictness = ["--lint"] if suffix == ".so" else []  # it takes an object's empty stack note for a mistake
    done = subprocess.run(["readelf", "-aW", *strictness, tmp_path / "kernel"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Fused_test_kernel" in done.stdout
    assert all(line.split()[-1] == "UND" for line in done.stdout.splitlines() if " UND" in line)


def test_an_outside_symbol_stops_the_build():
    ir = "define float @f(float %a, float %b) nounwind {\n%c = frem float %a, %b\nret float %c\n}"
    with pytest.raises(LinkError, match="outside symbol 'fmodf'"):
        link(codegen.object_code(ir, HOST))


@pytest.mark.parametrize("cpu", LEVELS)
def test_every_cast_and_random_graphs_link_on_every_level(cpu):
    for size in (1, 1000):
        sketch = Sketch()
        inputs = [sketch.input([size], name) for name in DTYPES]
        casts = [sketch.op("Cast", x, dtype=name) for x in inputs for name in DTYPES]
        assert files_of(sketch.parse(*casts), target.NAMED[cpu])[".so"]
    for seed in range(30):
        assert files_of(random_description(seed, 100_000), target.NAMED[cpu])[".so"]


@pytest.mark.parametrize(("cpu", "register"), [("x86-64-v3", "%ymm"), ("x86-64-v4", "%zmm"), ("armv8-a", ".4s")])
def test_vectors_fill_the_targets_registers(cpu, register):
    stages = {}
    description = scaled(target_info={"arch": target.NAMED[cpu].arch})
    NativeBackend("native", {"cpu": cpu}).compile(Job(description, dump=stages.__setitem__))
    assert sorted(stages) == ["1-graph.txt", "2-stages.txt", "2-steps.txt", "3-kernel.ll", "4-kernel.s"]
    assert any("mul" in line and register in line for line in stages["4-kernel.s"].decode().splitlines())


def test_llvm_knows_every_named_cpu(capfd):
    for cpu in target.NAMED.values():
        assert files_of(scaled(), cpu)[".so"]
    assert capfd.readouterr().err == ""


def test_the_bytes_are_the_same_in_every_process():
    program = (
        "import hashlib, sys; from tests.support.native import *; from tests.support.random_graphs import *\n"
        "seeds = sorted(range(25), reverse=sys.argv[1] == '1')\n"
        "print(sorted(hashlib.sha256(files_of(random_description(s, 90_000))['.so']).hexdigest() for s in seeds))"
    )
    runs = [
        subprocess.check_output([sys.executable, "-c", program, seed], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in ("1", "2")
    ]
    assert runs[0] == runs[1]


@pytest.mark.parametrize("name", ['a"b c', "llvm.trap", ".Lx", "核函数", "step0", "%s$(x);", "x" * 250])
def test_a_name_stays_text(name):
    assert assert_right(scaled(name)).status == "verified"


def test_target_cpu_overrides_the_descriptions_architecture():
    other = "aarch64" if HOST.arch == "x86_64" else "x86_64"
    description = scaled(target_info={"arch": other})
    assert metadata_of(description)["target"]["arch"] == other
    assert metadata_of(description, retarget=True)["target"]["arch"] == HOST.arch


def test_an_unknown_architecture_is_refused():
    refusal = NativeBackend("native", {}).refusal(Job(scaled(target_info={"arch": "riscv64"})))
    assert refusal == "target_info.arch: 'riscv64' is not one of x86_64, aarch64"


def test_a_schedule_is_pinned_by_the_kernels_name():
    pins = {"Fused_slow*": "plain"}
    assert metadata_of(scaled("Fused_slow_1"), schedules=pins)["schedules"] == ["plain"]
    assert metadata_of(scaled("Fused_other"), schedules=pins)["schedules"] == ["elementwise"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": "pentium9"}, "'pentium9' is not a CPU.*x86-64-v3"),
        ({"cpu": ["x86-64-v3"]}, "is not a CPU"),
        ({"cup": "host"}, "no option 'cup'"),
        ({"schedules": {"*": "quick"}}, "'quick' is not a schedule.*plain"),
        ({"schedules": "plain"}, "must be a table"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(OptionError, match=message):
        NativeBackend("native", options)


def test_options_are_in_the_identity():
    choices = ({}, {"cpu": "x86-64-v2"}, {"cpu": "x86-64-v3"}, {"schedules": {"*": "plain"}})
    assert len({str(NativeBackend("native", options).identity()) for options in choices}) == len(choices)


def built_for(cpu, arch):
    sketch = Sketch(target_info={"arch": arch})
    x = sketch.input([50, 70], "int64")
    dumps = {}
    job = Job(sketch.parse(sketch.op("Mul", x, x)), dump=dumps.__setitem__)
    return json.loads(NativeBackend("native", {"cpu": cpu}).compile(job).files[".json"]), dumps["4-kernel.s"].decode()


@pytest.mark.parametrize("cpu", ["armv8-a", "neoverse-v1", "neoverse-v2"])
def test_an_arm_cpu_gives_neon_kernels_whatever_the_description_names(cpu):
    facts, assembly = built_for(cpu, "x86_64")
    assert facts["target"]["arch"] == "aarch64" and not re.search(r"\bz\d+\.[bhsd]", assembly)


def test_a_host_below_the_least_level_is_told_so():
    backend, sketch = NativeBackend("native", {}), Sketch()
    backend.build_for(("old", target.Target("x86_64", "core2", ("sse2", "ssse3"))))
    assert "x86-64-v2" in backend.refusal(Job(sketch.parse(sketch.op("Floor", sketch.input([4])))))


def test_the_key_covers_every_file_that_a_compile_loads(tmp_path):
    copy = shutil.copytree(Path(kbuild.__file__).parent, tmp_path / "kbuild", ignore=shutil.ignore_patterns("*.pyc"))
    program = """
import pathlib, sys
from kbuild.backends import native
before = set(sys.modules)
import kbuild.compiler.pipeline, kbuild.compiler.cuda.pipeline
paths = [native.__file__, *(sys.modules[name].__file__ for name in sys.modules.keys() - before if "kbuild" in name)]
paths += map(str, pathlib.Path("kbuild/description").rglob("*.py"))
digests = set()
for path in paths:
    with open(path, "a") as file:
        file.write("# changed\\n")
    native._source_digest.cache_clear()
    digests.add(native.NativeBackend("native", {}).identity()["compiler"])
assert len(digests) == len(paths) > 50 and all(path.startswith(("kbuild", sys.argv[1])) for path in paths)
"""
    subprocess.run([sys.executable, "-c", program, copy], cwd=tmp_path, check=True)
