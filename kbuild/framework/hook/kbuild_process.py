"""Changes to the whole process that last for one block."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def variable_set(name: str, text: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), text
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@contextlib.contextmanager
def errors_dropped_on_failure() -> Iterator[None]:
    """MindSpore logs why a compile or an export fails, and the program has asked for neither."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as errors:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(errors.fileno(), 2)
        held.seek(0)
        errors.write(held.read())
