"""Makes a release's `stored.tar`, with the kbuild that Python finds. Usage: store.py PYTHON_WITH_MINDSPORE TAR

It has what `test_promises.py` opens. The puppets must be on `PYTHONPATH`.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.building import description
from tests.support.describe import Sketch

CONFIGURATION = """jobs = 2
cache_dir = "cache"

[backends.native]
cpu = "x86-64-v2"

[backends.one]
version = "1"

[kernels]
"[ab]" = ["one"]
"""
PROGRAM = """import mindspore as ms


@ms.jit
def shifted_logarithm(x):
    return ms.ops.log(x * 2 + 1) * x


print(shifted_logarithm(ms.Tensor([0.0, float(input())])).asnumpy().round(3).tolist())
print(any("/Fused_" in line for line in open("/proc/self/maps")))
"""


def kbuild(*words, typed=""):
    subprocess.run([sys.executable, "-m", "kbuild", *words], input=typed, text=True)


def descriptions():
    rows, any_size = Sketch("rows"), Sketch("any_size")
    yield from ((name, description(name, 3.0)) for name in ("a", "b", "by_native"))
    yield "rows", rows.text(rows.op("Gather", rows.input([4, 2]), rows.input([3], "int32"), shape=[3, 2], axis=0))
    yield "any_size", any_size.text(any_size.op("Neg", any_size.input([-1])))


def store(python):
    Path("program.py").write_text(PROGRAM)
    kbuild("run", "--fuse", "--no-cache", "--cpu=x86-64-v2", "--", python, "program.py", typed="1")
    kbuild("freeze", "akg_kernel_meta")
    kbuild("run", "--fuse", "--no-cache", "--cpu=x86-64-v2", "--check", "--", python, "program.py", typed="-1")
    next(Path().glob("kbuild-check-*")).rename("saved_call")
    for path in Path().glob("**/origin.json"):
        elsewhere = {"python": "/opt/venv/bin/python", "mindspore": "/opt/venv/lib/mindspore"}
        path.write_text(json.dumps(json.loads(path.read_bytes()) | elsewhere))
    Path("kbuild.toml").write_text(CONFIGURATION)
    Path("kernel_meta").mkdir()
    for name, text in descriptions():
        Path(f"kernel_meta/{name}.info").write_bytes(text)
    kbuild("rebuild", "kernel_meta")
    kbuild("cache", "export", "bundle.zip")


def main(python, target):
    kept = ("kbuild.toml", "cache", "kernel_meta", "bundle.zip", "program.py", "akg_kernel_meta", "saved_call")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(target, "w") as archive:
        os.chdir(folder)
        os.environ["PUPPET_CALLS"] = f"{folder}/calls"
        store(python)
        for name in kept:
            archive.add(name, filter=lambda member: None if "__pycache__" in member.name else member)


if __name__ == "__main__":
    main(*map(os.path.abspath, sys.argv[1:]))
