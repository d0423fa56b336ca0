"""Builds descriptions with each backend, and times the kernels that are right against one another."""

import importlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

from kbuild.description import parse
from kbuild.engine import models
from kbuild.engine.engine import Engine
from kbuild.engine.report import KernelResult
from kbuild.engine.request import Request
from kbuild.settings import Settings


class Measurement(NamedTuple):
    name: str
    source: str
    seconds: dict[str, float]  # of one call, by backend
    errors: dict[str, str]  # why a backend has no time
    floor: float | None = None  # the seconds that its bytes or its products need, whichever is more
    bytes: int | None = None


def measure(
    paths: Sequence[str],
    backends: Sequence[str],
    settings: Settings,
    threads: int,
    dims: Mapping[str, int] | None = None,
) -> Iterator[Measurement]:
    """Every build ends before the first kernel is timed."""
    with tempfile.TemporaryDirectory(prefix="kbuild-bench-") as scratch:
        folders = {backend: os.path.join(scratch, str(position)) for position, backend in enumerate(backends)}
        results = []
        for backend, folder in folders.items():
            alone = settings._replace(backend=(backend,), kernels=(), select="first", target="cpu", verify=True)
            with Engine(alone) as engine:
                results.append(engine.build(Request(paths, folder, dims=dims)).kernels)
        # Once, ahead of every fork below, and after the engines' own: NumPy starts threads.
        importlib.import_module("kbuild.verify.timing")
        for kernels in zip(*results):
            name, source = kernels[0].name, kernels[0].source
            errors = {backend: fault for backend, kernel in zip(backends, kernels) if (fault := _fault(kernel))}
            libraries = {b: Path(folder, f"{name}.so") for b, folder in folders.items() if b not in errors}
            untimed = Measurement(name, source, {}, errors)
            with ProcessPoolExecutor(1) as apart:  # a kernel that crashes costs only its own row
                try:
                    yield (
                        apart.submit(_time, untimed, libraries, threads, settings, dims).result()
                        if libraries
                        else untimed
                    )
                except (BrokenProcessPool, MemoryError):
                    yield untimed._replace(errors=dict.fromkeys(libraries, "the timing crashed") | errors)


def _fault(kernel: KernelResult) -> str | None:
    return kernel.error or (None if kernel.verdict == "verified" else f"not verified: {kernel.verdict_reason}")


def _time(
    untimed: Measurement, libraries: dict[str, Path], threads: int, settings: Settings, dims: Mapping[str, int] | None
) -> Measurement:
    from kbuild.verify.timing import time_kernels

    description = parse(models.built_text(untimed.source, settings, dims))
    if description.dynamic:
        return untimed._replace(
            errors=dict.fromkeys(libraries, "its sizes are unknown; --dim gives them") | untimed.errors
        )
    timings = time_kernels(description, [path.read_bytes() for path in libraries.values()], threads)
    return untimed._replace(
        seconds=dict(zip(libraries, timings.seconds)), floor=timings.floor, bytes=timings.moved_bytes
    )
