"""Times a cold build of Ascend descriptions by kbuild, and by MindSpore's compiler.py run once a kernel and backend.

Both sides use the same AKG, the same `build_tbe_kernel` and the tests' stand-ins for CANN, two kernels at a time.
Exits 1 unless both give every kernel the same blockDim on each backend.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.support.vendor import cann_environment, mindspore_scripts, run_mindspore_compiler

JOBS = 2
BlockDims = dict[str, int]  # of the backends that built a kernel


def tbe_ops(python: str) -> set[str]:
    script = "import tbe_topi; print(*tbe_topi.reg_op.registered_ops)"
    return set(subprocess.check_output([python, "-Bc", script], cwd=mindspore_scripts(python), text=True).split())


def build_as_mindspore(python: str, info: Path, folder: Path, registered: set[str]) -> tuple[str, BlockDims]:
    original = json.loads(info.read_bytes())
    name = original["op"]
    run_mindspore_compiler(python, info, "AKG", folder / "akg")
    dump = folder / "akg" / "composite" / f"{name}.info"
    graph = json.loads(dump.read_bytes()) if dump.exists() else original
    is_whole = original["input_desc"] and not original.keys() & {"buffer_stitch", "parallel_fusion"}
    if is_whole and {op["name"] for op in graph["op_desc"]} <= registered:
        dump.write_text(json.dumps(graph | {"target_info": original.get("target_info")}))
        run_mindspore_compiler(python, dump, "TBE", folder / "tbe")
    return name, {
        path.parts[-3]: json.loads(path.read_bytes())["blockDim"] for path in folder.glob("*/kernel_meta/*.json")
    }


def time_mindspore(python: str, infos: list[Path], scratch: Path) -> tuple[float, dict[str, BlockDims]]:
    registered, start = tbe_ops(python), time.perf_counter()
    with ThreadPoolExecutor(JOBS) as pool:
        builds = [
            pool.submit(build_as_mindspore, python, info, scratch / str(n), registered) for n, info in enumerate(infos)
        ]
    return time.perf_counter() - start, dict(build.result() for build in builds)


def time_kbuild(python: str, infos: list[Path], scratch: Path) -> tuple[float, list[dict]]:
    environment = {**os.environ, **cann_environment(), "KBUILD_AKG_PYTHON": python}
    options = [f"-j{JOBS}", "--backend=akg", "--backend=tbe", "--json", "--cache-dir", scratch / "cache"]
    start = time.perf_counter()
    command = [sys.executable, "-m", "kbuild", "build", *infos, *options]
    done = subprocess.run(command, cwd=scratch, env=environment, stdout=subprocess.PIPE)
    return time.perf_counter() - start, json.loads(done.stdout)["kernels"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of descriptions for the AI core")
    parser.add_argument("--python", default=os.environ.get("KBUILD_AKG_PYTHON"), help="has MindSpore 2.7.1")
    parser.add_argument("--part", default="1/1", metavar="I/N", help="take every Nth description, from the Ith")
    arguments = parser.parse_args()
    if not arguments.python:
        parser.error("give --python, or set KBUILD_AKG_PYTHON")
    first, step = map(int, arguments.part.split("/"))
    infos = sorted(arguments.corpus.resolve().rglob("*.info"))[first - 1 :: step]
    python = os.path.abspath(arguments.python)
    with tempfile.TemporaryDirectory() as scratch:
        ours, kernels = time_kbuild(python, infos, Path(scratch))
        theirs, expected = time_mindspore(python, infos, Path(scratch))

    found = {
        kernel["name"]: {one["backend"]: one["block_dim"] for one in kernel["candidates"] if one["block_dim"]}
        for kernel in kernels
    }
    differing = [name for name in expected if found.get(name) != expected[name]]
    for name in differing:
        print(f"{name}: kbuild gave {found.get(name)}, and MindSpore {expected[name]}")
    counts = ", ".join(f"{name} built {sum(name in built for built in found.values())}" for name in ("akg", "tbe"))
    inside = sum(one["seconds"] for kernel in kernels for one in kernel["candidates"]) / JOBS
    print(f"{len(infos)} descriptions: {counts}; {len(differing)} differ from MindSpore's in blockDim")
    print(f"MindSpore  {theirs:6.1f} s")
    print(f"kbuild     {ours:6.1f} s, of which {inside:.1f} s are inside the vendor's compilers")
    print(f"ratio      {theirs / ours:6.1f}")
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
