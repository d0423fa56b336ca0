"""What the host that asks and a worker agree on."""

import functools
import os
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, NamedTuple

from kbuild.backends.base import Backend
from kbuild.engine.jobs import Outcome, Task


class BackendSpec(NamedTuple):
    """A backend as the host that asks has it. A worker keeps a warm pool for each spec that it can meet."""

    backend: str
    options: dict[str, dict[str, Any]]  # of every backend, as the registry takes them
    identity: dict[str, str]  # with `host_identity`
    host: object  # the backend's `host()`, if it has one
    memory: int | None


class BatchResult(NamedTuple):
    """A worker's answer to a batch."""

    worker: str
    outcomes: dict[int, Outcome]  # a task that is not here was not finished
    mismatch: str  # why the worker cannot meet the spec, if it cannot
    failure: str = ""  # why tasks were lost, if any were


def host_identity(backend: Backend) -> dict[str, str]:
    """What two hosts must have in common beyond the backend's identity, which takes these for granted."""
    parts = {"kbuild's release": _release()}
    return parts if hasattr(backend, "build_for") else {**parts, "architecture": os.uname().machine}


@functools.cache
def _release() -> str:
    return repr((version("kbuild"), Task._fields, Outcome._fields))


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return sorted(part for part in ours.keys() | theirs.keys() if ours.get(part) != theirs.get(part))
