"""What `kbuild tune` has found: for each CPU, the pin for each stage that has a faster one than its usual schedule."""

import fcntl
import json
import os
from collections.abc import Mapping
from pathlib import Path

VERSION = 1
_NAME = "tunings.json"

Tunings = dict[str, dict[str, str]]  # by the CPU's part of `native`'s identity, and then by the stage's key


def read_tunings(cache: str) -> Tunings:
    """A file that is missing, damaged or of a later version has none."""
    try:
        document = json.loads(Path(cache, _NAME).read_bytes())
        tables = document["cpus"].items() if document["version"] == VERSION else ()
        return {cpu: {key: str(pin) for key, pin in pins.items()} for cpu, pins in tables}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def add_tunings(cache: str, cpu: str, pins: Mapping[str, str]) -> None:
    """An empty pin takes a stage's away."""
    os.makedirs(cache, exist_ok=True)
    with open(Path(cache, f"{_NAME}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        tunings = read_tunings(cache)
        tunings[cpu] = {key: pin for key, pin in {**tunings.get(cpu, {}), **pins}.items() if pin}
        (partial := Path(cache, f"{_NAME}.new")).write_text(json.dumps({"version": VERSION, "cpus": tunings}))
        partial.replace(Path(cache, _NAME))
