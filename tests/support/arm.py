"""Runs Arm programs under qemu-user."""

import shutil
import subprocess
from pathlib import Path

_EMULATOR, _COMPILER = "qemu-aarch64", "aarch64-linux-gnu-gcc"


def can_emulate():
    return all(map(shutil.which, (_EMULATOR, _COMPILER)))


def arm_program(source, path):
    """Compiles C, and gives the command that runs it."""
    subprocess.run([_COMPILER, "-x", "c", "-", "-o", path, "-ldl"], input=source, text=True, check=True)
    loader = subprocess.check_output([_COMPILER, "-print-file-name=ld-linux-aarch64.so.1"], text=True).strip()
    return [_EMULATOR, "-L", Path(loader).resolve().parents[1], path]
