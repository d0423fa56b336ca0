"""What backends share that run a compiler in another process: its input, its files and its complaint."""

import os
import re
import signal
from pathlib import Path
from typing import Any

from kbuild.backends.base import Job

_HOST_TARGETS = {"x86_64": {"cpu": "core-avx2", "feature": "avx"}, "aarch64": {"feature": "neon"}}  # as MindSpore's
_DEVICE_PLANS = ("buffer_stitch", "parallel_fusion", "compute_capability")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception): ")
_DIAGNOSTIC = re.compile(r"\berror( #[\w-]+)?\s*:|\bfatal\s*:", re.IGNORECASE)
_SEARCHED_CHARACTERS = 1 << 16
_LINE_CHARACTERS = 400


def document_for(job: Job) -> dict[str, Any]:
    """The description as a compiler that knows nothing of `Job.retarget` must see it."""
    document = job.description.document
    if not job.retarget:
        return document
    arch = os.uname().machine
    target = {"arch": arch, "system": "linux", **_HOST_TARGETS.get(arch, {})}
    dropped = () if job.description.process == "cpu" else _DEVICE_PLANS
    kept = {key: value for key, value in document.items() if key not in dropped}
    return kept | {"process": "cpu", "target_info": target}


def files_named(folder: Path, kernel: str) -> dict[str, bytes]:
    """The files `<kernel>.<suffix>` in a folder, by suffix."""
    return {path.suffix: path.read_bytes() for path in folder.glob("*.*") if path.stem == kernel and path.is_file()}


def ending(status: int) -> str:
    """`status` is negative for a signal."""
    return f"exited with status {status}" if status >= 0 else f"was killed: {signal.strsignal(-status)}"


def complaint(log: str) -> str:
    """The lines near the end of a log that say what went wrong: a Python exception, and a C compiler's diagnostic."""
    lines = [line for line in map(str.strip, log[-_SEARCHED_CHARACTERS:].splitlines()) if line]
    exceptions = [line for line in lines if _EXCEPTION.match(line)]
    diagnostics = [line for line in lines if _DIAGNOSTIC.search(line) and not _EXCEPTION.match(line)]
    chosen = "; ".join(line[:_LINE_CHARACTERS] for line in exceptions[-1:] + diagnostics[:1])
    chosen = chosen or "".join(lines[-1:])[-_LINE_CHARACTERS:]
    return "".join(character if character.isprintable() else "?" for character in chosen)
