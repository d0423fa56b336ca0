"""What a frozen copy of the hook reads from its own folder, in place of asking kbuild."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

from . import kbuild_link as link
from .kbuild_cores import usable_cores
from .kbuild_outline import PLANS

VERSION = 2
RUNTIME = "runtime.so"
_KERNEL_FOLDER = "akg_kernel_meta"
_FACTS = {"chooses", "cpu", "needs", "refused"}


def _facts() -> dict[str, Any]:
    """Raises `ValueError` with the cause."""
    try:
        facts = dict(json.loads(Path(link.FROZEN).read_bytes()))
    except (OSError, ValueError, TypeError):
        facts = {}
    if facts.get("version", VERSION) != VERSION:
        raise ValueError(f"{link.FROZEN} is from another release of kbuild than the files beside it; freeze again")
    if not facts.keys() >= _FACTS:
        raise ValueError(f"{link.FROZEN} is empty or damaged; copy the folder again, or freeze again")
    return facts


def start_session() -> bool:
    """Sets the variables that `kbuild run` would. If the folder cannot serve, it says why and gives False."""
    folder = Path(link.FROZEN).parents[2]  # the hook lies in `.kbuild/hook`
    try:
        if folder.name != _KERNEL_FOLDER:
            raise ValueError(f"MindSpore looks for kernels only in a folder named {_KERNEL_FOLDER}; rename {folder}")
        options = {"fuse": True, "chooses": _facts()["chooses"], "profile": None, "check": None}
    except ValueError as error:
        print(f"kbuild: warning: the frozen kernels are not used: {error}", file=sys.stderr)
        return False
    os.environ[link.SESSION] = json.dumps(options | {"cores": usable_cores()})
    os.environ[link.SOCKET], os.environ["MS_COMPILER_CACHE_PATH"] = "kbuild-frozen", str(folder.parent)
    return True


def open_refusals() -> None:
    """A file in memory, since the folder may be read-only."""
    os.environ[link.REFUSALS] = f"/proc/{os.getpid()}/fd/{os.memfd_create('kbuild-refusals')}"


def has_plans() -> bool:
    return (Path(link.FROZEN).parents[2] / PLANS).is_dir()


def runtime_library() -> bytes:
    return Path(link.FROZEN).with_name(RUNTIME).read_bytes()


def check_cpu() -> None:
    """The kernels would die of an illegal instruction."""
    facts, present = _facts(), {os.uname().machine, *Path("/proc/cpuinfo").read_text().split()}
    if missing := [name for name in facts["needs"] if name not in present]:
        sys.exit(f"kbuild: error: the frozen kernels are for {facts['cpu']}, and this CPU lacks {', '.join(missing)}")
