"""Finds descriptions, and learns enough of each to look it up without checking it."""

import json
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kbuild.description import MAX_BYTES, DescriptionError, canonical, parse
from kbuild.description.parse import MAX_NAME_BYTES, TOO_LARGE_FOR_MEMORY
from kbuild.engine.request import Text
from kbuild.errors import SettingsError
from kbuild.store import files
from kbuild.store.folder import has_manifest

SUFFIX = ".info"
CLASH = "also names a different description"


class Unreadable(NamedTuple):
    label: str
    cause: str


class DescriptionHeader(NamedTuple):
    name: str
    process: str
    digest: str
    dynamic: bool


def find(sources: Iterable[str | Text]) -> Iterator[str | Text | Unreadable]:
    """Files and texts in the order given, with each folder replaced by its descriptions in the order of their names."""
    for source in sources:
        if isinstance(source, str) and os.path.isdir(source):
            found = list(search(source))
            yield from found or [Unreadable(source, f"holds no *{SUFFIX} file")]
        else:
            yield source


def search(folder: str, descend: bool = True) -> Iterator[str | Unreadable]:
    """Passes over hidden folders, and the `._*` files that macOS leaves in archives. Follows each link once."""
    pending, seen = [folder], set()
    while pending:
        current = pending.pop()
        paths, inner = [], []
        try:
            status = os.stat(current)
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            with os.scandir(current) as listing:
                for entry in listing:
                    name = entry.name
                    # `is_dir` raises for a link that cannot be followed, which would cost the rest of the folder.
                    if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                        if descend and not name.startswith("."):
                            inner.append(entry.path)
                    elif name.endswith(SUFFIX) and not name.startswith("._"):
                        paths.append(entry.path)
        except OSError as error:
            yield Unreadable(current, f"cannot be read: {error.strerror}")
        yield from sorted(paths)
        pending += sorted(inner, reverse=True)


def kernel_folder(path: str) -> str:
    """`path`, or else the one folder under it that has kernels, as MindSpore's compile cache has `akg_kernel_meta`."""
    if not os.path.isdir(path):
        raise SettingsError(f"{path} is not a folder")
    if has_manifest(path):
        return path
    found = []
    for folder, inner, names in os.walk(path):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        if has_manifest(folder) or any(name.endswith(SUFFIX) for name in names):
            found.append(folder)
            inner.clear()
    if len(found) > 1:
        raise SettingsError(f"{path} holds {len(found)} folders of kernels; name one, such as {found[0]}")
    return found[0] if found else path


def read(path: str) -> tuple[bytes, os.stat_result]:
    """Raises `DescriptionError`."""
    try:
        # Opening a pipe that nobody writes would otherwise wait for ever.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode):
                if status.st_size > MAX_BYTES:
                    raise DescriptionError("", f"is larger than the limit of {MAX_BYTES >> 20} MiB")
                return file.readall(), status
            os.set_blocking(file.fileno(), True)
            with open(file.fileno(), "rb", closefd=False) as stream:
                return stream.read(MAX_BYTES + 1), status
    except OSError as error:
        raise DescriptionError("", f"cannot be read: {error.strerror}") from None
    except MemoryError:
        raise DescriptionError("", TOO_LARGE_FOR_MEMORY) from None


def label(found: str | Text | Unreadable) -> str:
    return found if isinstance(found, str) else found.label


def contents(found: str | Text | Unreadable) -> bytes:
    """Raises `DescriptionError`."""
    if isinstance(found, Unreadable):
        raise DescriptionError("", found.cause)
    return read(found)[0] if isinstance(found, str) else found.data


def kernel_name(label: str, error: DescriptionError) -> str:
    return error.kernel or os.path.basename(label).removesuffix(SUFFIX).removesuffix(".mindir")


def name_clash(name: str, others: Iterable[str]) -> DescriptionError:
    cause = f"{name!r} {CLASH}, in {', '.join(others)}; rename one, or build them apart"
    return DescriptionError("op", cause, name)


def source_stamp(status: os.stat_result) -> str:
    return str(files.stamp(status)) if stat.S_ISREG(status.st_mode) and files.is_settled(status) else ""


def read_header(data: bytes) -> DescriptionHeader:
    """Raises `DescriptionError` for some faults; a worker finds the others."""
    try:
        document = json.loads(data) if len(data) <= MAX_BYTES else {}
        name, process = document["op"], document["process"]
        is_plain = name.isprintable() and "/" not in name and 0 < len(name.encode()) <= MAX_NAME_BYTES
        if is_plain and process in ("cpu", "cuda", "aicore"):
            shapes = (tensor["shape"] for group in document["input_desc"] or () for tensor in group)
            return DescriptionHeader(
                name, process, canonical.digest(document), any(min(s, default=0) < 0 for s in shapes)
            )
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, MemoryError):
        document = None
    description = parse(data)
    return DescriptionHeader(description.name, description.process, description.digest, description.dynamic)


def specialised(data: bytes, dims: Mapping[str, int] | None) -> bytes:
    """The description that is built in this one's place. Raises `DescriptionError`."""
    if not dims or not read_header(data).dynamic:
        return data
    from kbuild.description.specialise import specialise

    return specialise(parse(data), dims)


def for_gpu(data: bytes) -> bytes:
    """The description that `--target cuda` builds in this one's place. Raises `DescriptionError`."""
    if read_header(data).process == "cuda":
        return data
    document = {key: value for key, value in json.loads(data).items() if key != "target_info"}
    return json.dumps(document | {"process": "cuda"}).encode()
