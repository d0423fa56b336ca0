"""Reads an exported model's file, with its weights, which lie in it or in side files."""

import os
from pathlib import Path
from typing import Any

from kbuild.model import mindir
from kbuild.model.errors import ModelError

_ENCRYPTED = {number.to_bytes(4, "little") for number in (0x7F3A5ED8, 0x7F3A5ED9, 0x7F3A5EDA)}


def read_file(path: str) -> Any:
    """Raises `ModelError`."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if os.fstat(file.fileno()).st_size > mindir.MAX_BYTES:
                raise ModelError(f"is larger than the limit of {mindir.MAX_BYTES >> 20} MiB")
            data = file.read(mindir.MAX_BYTES + 1 if not Path(path).is_file() else -1) or b""
    except OSError as error:
        raise ModelError(f"cannot be read: {error.strerror}") from None
    if data[:4] in _ENCRYPTED:
        raise ModelError("is encrypted; export it without `enc_key`")
    return mindir.read_model(data)


def weight_of(parameter: Any, folder: Path) -> bytes:
    """Raises `ModelError`."""
    name, place = str(parameter.name).rpartition(":")[2][:80], parameter.external_data
    size = mindir.tensor_type(parameter).nbytes
    if parameter.compression_type:
        raise ModelError(f"has the weight {name!r} in a compressed form")
    raw = _from_side_file(folder, str(place.location), place.offset, size) if place.location else parameter.raw_data
    if len(raw) != size or (place.location and place.length != size):
        raise ModelError(
            f"has {len(raw):,} bytes for the weight {name!r}, which needs {size:,}; it is cut, or has none"
        )
    return bytes(raw)


def _from_side_file(folder: Path, location: str, offset: int, size: int) -> bytes:
    if os.path.isabs(location) or ".." in Path(location).parts or "\0" in location or offset < 0:
        raise ModelError(f"names the side file {location[:200]!r}, which is outside its folder")
    path = folder / location
    if not path.resolve().is_relative_to(folder.resolve()):
        raise ModelError(f"names the side file {location[:200]!r}, which is a link that leads outside its folder")
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            file.seek(offset)
            return file.read(max(0, min(size, os.fstat(file.fileno()).st_size - offset)))
    except OSError as error:
        raise ModelError(f"has the side file {location[:200]!r}, which cannot be read: {error.strerror}") from None
