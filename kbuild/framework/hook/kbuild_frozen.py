"""What a frozen copy of the hook reads from its own folder, in place of asking kbuild."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

from . import kbuild_link as link

VERSION = 1
RUNTIME = "runtime.so"


def _facts() -> dict[str, Any]:
    return dict(json.loads(Path(link.FROZEN).read_bytes()))


def session_variables() -> dict[str, str]:
    """The hook lies in `akg_kernel_meta/.kbuild/hook`."""
    options = {"fuse": True, "chooses": _facts()["chooses"], "profile": None, "check": None, "cores": _quota()}
    root = str(Path(link.FROZEN).parents[3])
    return {link.SESSION: json.dumps(options), link.SOCKET: "kbuild-frozen", "MS_COMPILER_CACHE_PATH": root}


def _quota() -> int:
    """The cores that a container is allowed."""
    try:
        allowed, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return -(-int(allowed) // int(period))
    except (OSError, ValueError):
        return os.cpu_count() or 1


def runtime_library() -> bytes:
    return Path(link.FROZEN).with_name(RUNTIME).read_bytes()


def check_cpu() -> None:
    """The kernels would die of an illegal instruction."""
    facts, present = _facts(), {os.uname().machine, *Path("/proc/cpuinfo").read_text().split()}
    if missing := [name for name in facts["needs"] if name not in present]:
        sys.exit(f"kbuild: error: the frozen kernels are for {facts['cpu']}, and this CPU lacks {', '.join(missing)}")
