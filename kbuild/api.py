"""kbuild as a library."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from kbuild.engine.report import KernelResult, Report
from kbuild.engine.request import Request, Text
from kbuild.engine.sources import kernel_folder
from kbuild.errors import KbuildError, SettingsError
from kbuild.settings import read_dims

Path = str | os.PathLike[str]
_START_HELPER = "import sys; sys.path[:] = sys.argv[1:]; from kbuild.engine.api_process import main; main()"


class Options(TypedDict, total=False):
    """The flags of `kbuild build`. A setting that is left out comes from the environment or the configuration."""

    jobs: int
    backend: str | Sequence[str]
    target: str
    cpu: str
    fast_math: bool
    select: str
    verify: bool
    timeout: float
    memory: int | str
    cache_dir: Path
    no_cache: bool
    cache_size: int | str
    remote_cache: str
    remote_read_only: bool
    remote_anonymous: bool
    remote_timeout: float
    cluster: str
    cluster_timeout: float
    config: Path
    force: bool
    dry_run: bool
    dump: Path
    trace: Path
    attrs: Mapping[str, Any]
    dims: Mapping[str, int]
    on_kernel: Callable[[KernelResult], None]


def build(
    sources: Path | bytes | Iterable[Path | bytes], output: Path = "kernel_meta", **options: Unpack[Options]
) -> Report:
    """Builds descriptions (files, folders of `*.info`, or JSON as bytes) into the folder `output`.

    A kernel's failure is in the report. `KbuildError` is raised only if the build cannot run at all.
    """
    listed = [sources] if isinstance(sources, str | bytes | os.PathLike) else sources
    given = [
        Text(one, f"<description {n}>") if isinstance(one, bytes) else _source_path(one) for n, one in enumerate(listed)
    ]
    return _run(Request(given, os.fsdecode(output)), dict(options))


def rebuild(folder: Path, ops: str | Sequence[str] = (), **options: Unpack[Options]) -> Report:
    """Brings the kernels in a folder up to date, or only those whose names match one of the globs `ops`."""
    only = [ops] if isinstance(ops, str) else list(ops)
    return _run(Request([], kernel_folder(os.fsdecode(folder)), in_place=True, only=only), dict(options))


def _source_path(source: Path) -> str:
    path = os.fsdecode(source)
    if path.lstrip().startswith("{") and path.rstrip().endswith("}") and not os.path.exists(path):
        raise SettingsError("a source that is a str is a path; give a description's JSON as bytes, with .encode()")
    return path


def _read_attrs(attrs: Any) -> dict[str, Any] | None:
    try:
        return None if attrs is None else dict(json.loads(json.dumps({**attrs})))
    except (TypeError, ValueError) as error:
        raise SettingsError(f"'attrs' must be a mapping that JSON can hold: {error}") from None


def _run(request: Request, options: dict[str, Any]) -> Report:
    def path(name: str) -> str | None:
        given = options.pop(name, None)
        return None if given is None else os.path.abspath(given)

    attrs, on_kernel, config = options.pop("attrs", None), options.pop("on_kernel", None), path("config")
    switches = {name: bool(options.pop(name, False)) for name in ("force", "dry_run")}
    request = request._replace(attrs=_read_attrs(attrs), dump=path("dump"), trace=path("trace"))
    request = request._replace(force=switches["force"], dry_run=switches["dry_run"])
    request = request._replace(dims=read_dims((options.pop("dims", None) or {}).items()))
    call = pickle.dumps((request, options, config, on_kernel is not None))
    command = [sys.executable, "-P", "-c", _START_HELPER, *map(str, sys.path)]
    # In a group of its own, it hears of Ctrl-C only from here: leaving this block closes its input, which ends it.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0) as helper:
        assert helper.stdin and helper.stdout
        helper.stdin.write(call)
        helper.stdin.flush()
        while helper.stdout.peek(1):  # type: ignore[attr-defined]
            message = pickle.load(helper.stdout)
            if isinstance(message, Report):
                return message
            if isinstance(message, KbuildError):
                raise message
            on_kernel(message)
    raise KbuildError(f"the build's process ended early, with code {helper.returncode}")
