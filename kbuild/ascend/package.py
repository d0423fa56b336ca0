"""Brings an op package's files up to date."""

import contextlib
import fcntl
import itertools
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from kbuild.ascend.registrations import STANDARD_ARITIES, Arity, with_registrations

_MODE = 0o660
_ENTRY_TEMPLATE = Path(__file__).with_name("custom.py")


class Outcome(NamedTuple):
    path: Path
    status: Literal["current", "outdated", "written", "failed"]
    note: str = ""


def update_package(
    config_dir: Path, dsl_dir: Path, architectures: Iterable[str], more: Iterable[Arity] = (), check: bool = False
) -> Iterator[Outcome]:
    """A file that fails is left as it is, and the others are still written. With `check`, nothing is written."""
    arities = (*STANDARD_ARITIES, *sorted(more))
    for arch in architectures:
        path = config_dir / arch / f"aic-{arch}-ops-info.json"
        yield _update(path, lambda existing: with_registrations(existing, arities), check)
    yield _update(dsl_dir / "custom.py", lambda _: _entry_file(), check, set_aside=_is_foreign)


def _entry_file(python: str = sys.executable) -> bytes:
    return _ENTRY_TEMPLATE.read_text().replace('"<python>"', ascii(python)).encode()


def _is_foreign(entry_file: bytes) -> bool:
    """Whether it holds anything that kbuild would not write again, for one Python or another."""
    ours, theirs = (
        [line for line in text.splitlines() if not line.startswith(b"KBUILD_PYTHON = ")]
        for text in (_entry_file(), entry_file)
    )
    return ours != theirs


def _update(
    path: Path,
    revise: Callable[[bytes | None], bytes],
    check: bool,
    set_aside: Callable[[bytes], bool] = lambda _: False,
) -> Outcome:
    real = Path(os.path.realpath(path))
    try:
        with contextlib.nullcontext() if check else _locked(real.parent):
            old = real.read_bytes() if real.exists() else None
            new = revise(old)
            if new == old or check:
                return Outcome(path, "current" if new == old else "outdated")
            note = f"the file that was there is now {_keep_copy(real).name}" if old and set_aside(old) else ""
            _replace(real, new)
            return Outcome(path, "written", note)
    except OSError as error:
        where = f"{error.filename}: " if error.filename not in (None, str(real)) else ""
        return Outcome(path, "failed", f"{where}{error.strerror}")
    except ValueError as error:
        return Outcome(path, "failed", f"{error}. It is left as it is")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, since a lock file would be shipped with the package."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _keep_copy(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
    copy = next(name for name in names if not name.exists())
    shutil.copy2(path, copy)
    return copy


def _replace(path: Path, text: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, _MODE)) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
