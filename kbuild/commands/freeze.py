"""Puts a copy of the hook into a folder of kernels, so that it serves a program where kbuild is not installed."""

import json
import shutil
from pathlib import Path

from kbuild import log
from kbuild.compiler.cpu import target
from kbuild.engine import origin
from kbuild.errors import KbuildError
from kbuild.framework import KERNEL_FOLDER
from kbuild.framework.hook import kbuild_frozen, kbuild_link
from kbuild.framework.session import HOOK_FOLDER, runtime_library
from kbuild.framework.unfused import refused_ops
from kbuild.release import VERSION
from kbuild.store.folder import OWN_FOLDER, Folder


def freeze(path: str) -> Path:
    """Gives the folder to put on `PYTHONPATH`. Raises `KbuildError`."""
    folder, asker = Folder(path), origin.read(path)
    if not asker or Path(folder.path).name != KERNEL_FOLDER or not folder.manifest.records:
        raise KbuildError(f"{path} is not an {KERNEL_FOLDER} that a program filled under `kbuild run`")
    cpus = set()
    for name, record in folder.manifest.records.items():
        if not folder.intact_stamp(record):
            raise KbuildError(f"{name} has a file that is missing or was changed; run `kbuild rebuild` first")
        if built_for := json.loads(Path(path, f"{name}.json").read_bytes()).get("target"):
            named = target.NAMED.get("armv8-a" if built_for["cpu"] == "generic" else built_for["cpu"])
            if not named or tuple(built_for["features"]) != named.features or named.arch != target.HOST_ARCH:
                raise KbuildError(f"{name} is for one host's CPU; run `kbuild rebuild --cpu LEVEL` on {path} first")
            cpus.add(named)
    # As /proc/cpuinfo spells them. Every Arm CPU has NEON.
    needs = {name.replace(".", "_") for cpu in cpus for name in (cpu.arch, *cpu.features) if name != "neon"}
    facts: dict[str, object] = {
        "chooses": asker.has_whole_clusters,
        "cpu": ", ".join(sorted(x.cpu for x in cpus)),
        "needs": sorted(needs),
    }
    unbuilt = (info for info in Path(path).glob("*.info") if not info.with_suffix(".json").exists())
    facts["refused"] = {info.stem: ops for info in unbuilt if (ops := refused_ops(info.read_bytes()))}
    if any(folder.manifest.provenance_of(record).release != VERSION for record in folder.manifest.records.values()):
        log.warning("another release filled this folder, and may have fused other ops; run the program again first")
    hook = Path(path, OWN_FOLDER, "hook")
    shutil.rmtree(hook, ignore_errors=True)
    shutil.copytree(HOOK_FOLDER, hook, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    (hook / kbuild_frozen.RUNTIME).write_bytes(runtime_library())
    (hook / Path(kbuild_link.FROZEN).name).write_text(json.dumps({"version": kbuild_frozen.VERSION, **facts}))
    return hook
