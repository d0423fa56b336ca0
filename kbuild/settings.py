"""Settings: from a flag, else a `KBUILD_*` variable, else `./kbuild.toml`, else the user's own `kbuild.toml`."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from kbuild import log
from kbuild.errors import SettingsError
from kbuild.store.tunings import read_tunings

FILE_NAME = "kbuild.toml"
SELECTORS = ("block-dim", "first", "fastest")
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_LIKELY_BYTES = 100_000  # a smaller size lacks its unit
_PATHS, _BACKEND_PATHS = ("cache_dir", "remote_cache"), ("python", "mindspore", "inputs")
_BACKEND_VARIABLES = {"KBUILD_AKG_PYTHON": ("akg", "python")}
_NATIVE_OPTIONS = ("cpu", "fast_math")  # settings that stand for options under [backends.native]


class Settings(NamedTuple):
    jobs: int = 0  # 0: every core that the process may use
    backend: tuple[str, ...] = ()  # in the selector's order; empty: the default for each kind of device
    target: str | None = None
    select: str | None = None
    fusion: str = "kbuild"  # who chooses the ops that are fused, under `kbuild run --fuse` and after `attach`
    unfused: tuple[str, ...] = ()  # globs on a kernel's name or layers; a running framework does not get those kernels
    verify: bool = False
    timeout: float = 300.0
    memory: int | None = None
    cache_dir: str | None = None  # None if there is no place for a cache
    no_cache: bool = False
    cache_size: int = 5 << 30
    remote_cache: str | None = None
    remote_read_only: bool = False
    remote_anonymous: bool = False
    remote_timeout: float = 4.0
    cluster: str | None = None
    cluster_timeout: float = 5.0
    log_level: str = "warning"
    kernels: tuple[tuple[str, tuple[str, ...]], ...] = ()  # a glob on the name, and its backends; the first match wins
    backends: Mapping[str, Mapping[str, Any]] = MappingProxyType({})  # each backend's options
    tables: tuple[str, ...] = ()  # the backends that a file gives options to
    warnings: tuple[str, ...] = ()  # of values that are valid, but unlikely to be meant

    @property
    def local_cache(self) -> str | None:
        """The local cache's folder, if one is to be used."""
        return None if self.no_cache else self.cache_dir


def _text(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise ValueError("text")
    return text


def _path(value: Any) -> str:
    return os.path.expanduser(_text(value))


def _count(value: Any) -> int:
    if not re.fullmatch(r"\s*0*[1-9]\d{0,8}\s*", str(value)):
        raise ValueError("a whole number, 1 or more")
    return int(value)


def _seconds(value: Any) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError("a number of seconds above 0")
    return seconds


def read_size(value: Any) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])i?)?b?", str(value).strip().lower())
    if not match or not float(match[1]):
        raise ValueError("a size above 0, such as 512M or 4G")
    return math.ceil(float(match[1]) * _UNITS[match[2] or ""])


def _switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("true or false")
    return word in ("1", "true", "yes", "on")


def _names(value: Any) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(item, str) for item in listed):
        names = [name.strip() for item in listed for name in item.split(",")]
        if names and all(names):
            return tuple(dict.fromkeys(names))
    raise ValueError("a backend's name, or a list of them")


def _globs(value: Any) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) and item.strip() for item in listed):
        raise ValueError('a glob on the names of kernels or layers, such as "*LayerNorm*", or a list of them')
    return tuple(item.strip() for item in listed)


def _one_of(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise ValueError(" or ".join(choices))
        return word

    return read


def _routes(value: Any) -> tuple[tuple[str, tuple[str, ...]], ...]:
    try:
        return tuple((glob, _names(backends)) for glob, backends in value.items())
    except (AttributeError, ValueError):
        raise ValueError('a table of globs and backends, such as "Fused_Conv2D_*" = "akg"') from None


def _tables(value: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(value, dict) or not all(isinstance(options, dict) for options in value.values()):
        raise ValueError("tables such as [backends.NAME] (the key that chooses backends is `backend`)")
    return value


_READERS: dict[str, Callable[[Any], Any]] = {
    "jobs": _count,
    "backend": _names,
    "target": _one_of("cpu", "cuda"),
    "cpu": _text,
    "fast_math": _switch,
    "select": _one_of(*SELECTORS),
    "fusion": _one_of("kbuild", "mindspore"),
    "unfused": _globs,
    "verify": _switch,
    "timeout": _seconds,
    "memory": read_size,
    "cache_dir": _path,
    "no_cache": _switch,
    "cache_size": read_size,
    "remote_cache": _text,
    "remote_read_only": _switch,
    "remote_anonymous": _switch,
    "remote_timeout": _seconds,
    "cluster": _text,
    "cluster_timeout": _seconds,
    "log_level": _one_of(*log.LEVELS),
    "kernels": _routes,
    "backends": _tables,
}
# The settings that can be a flag or a variable: `cache_dir` is `--cache-dir` and `KBUILD_CACHE_DIR`.
PLAIN = tuple(key for key in _READERS if key not in ("kernels", "backends"))


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def load_settings(
    flags: Mapping[str, Any] | None = None, config: str | None = None, spell: Callable[[str], str] = as_flag
) -> Settings:
    """`flags` holds settings by name, None for those not given, and `spell` names one of them in a message.

    `config` is read in place of `./kbuild.toml`.
    """
    files = [_read_file(path) for path in _config_files(config or os.environ.get("KBUILD_CONFIG"))]
    given = {key: value for key, value in (flags or {}).items() if value is not None}
    merged: dict[str, Any] = {}
    backends: dict[str, dict[str, Any]] = {}
    for layer in (*files, _read_variables(), _read(given, spell)):
        if "backend" in layer:
            merged.pop("kernels", None)
        native = {key: layer.pop(key) for key in _NATIVE_OPTIONS if key in layer}
        merged |= layer
        for name, options in (*layer.get("backends", {}).items(), *[("native", native)] * bool(native)):
            backends.setdefault(name, {}).update(options)
    merged["cache_dir"] = os.path.abspath(merged["cache_dir"]) if "cache_dir" in merged else _user_folder("cache")
    # TBE is in the MindSpore that has AKG, unless it is said to be elsewhere.
    place = {key: value for key, value in backends.get("akg", {}).items() if key in ("python", "mindspore")}
    if place and not {"python", "mindspore", "command"} & backends.get("tbe", {}).keys():
        backends["tbe"] = place | backends.get("tbe", {})
    tunings = merged["cache_dir"] and not merged.get("no_cache") and read_tunings(merged["cache_dir"])
    if tunings and "command" not in backends.get("native", {}):
        backends.setdefault("native", {})["tunings"] = tunings
    merged["backends"] = backends
    warnings = [
        f"{key} is {merged[key]} bytes; give a unit, such as {merged[key]}M or {merged[key]}G"
        for key in ("cache_size", "memory")
        if merged.get(key, math.inf) < _LIKELY_BYTES and merged[key] % _UNITS["k"]
    ]
    warnings += [
        f"{key} is {merged[key]}; a variable in it is not set, or was not expanded"
        for key in _PATHS
        if re.search(r"\$\{?[A-Z_]{2}", merged.get(key) or "")
    ]
    tables = tuple(name for layer in files for name in layer.get("backends", ()))
    return Settings(**merged, tables=tables, warnings=tuple(warnings))


def read_dims(pairs: Iterable[tuple[str, Any]]) -> dict[str, int]:
    dims: dict[str, int] = {}
    for name, value in pairs:
        if not name or not re.fullmatch(r"\d{1,18}", str(value)):
            raise SettingsError(f"--dim takes NAME=V, where V is a whole number, 0 or more; not {name}={value}")
        if dims.setdefault(name, int(value)) != int(value):
            raise SettingsError(f"--dim gives {name} two values")
    return dims


def suggestion(word: str, known: Iterable[str]) -> str:
    import difflib

    names = sorted(known)
    close = difflib.get_close_matches(word, names, 1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"


def _read(values: Mapping[str, Any], place: Callable[[str], str]) -> dict[str, Any]:
    layer = {}
    for written, value in values.items():
        key = written.replace("-", "_")
        if key not in _READERS:
            raise SettingsError(f"{place(written)} is not a setting; {suggestion(key, _READERS)}")
        try:
            layer[key] = _READERS[key](value)
        except ValueError as wanted:
            raise SettingsError(f"{place(written)} must be {wanted}, not {value!r}") from None
    return layer


def _read_variables() -> dict[str, Any]:
    values: dict[str, Any] = {key: value for key in PLAIN if (value := os.environ.get(f"KBUILD_{key.upper()}"))}
    values["backends"] = {
        backend: {option: value}
        for variable, (backend, option) in _BACKEND_VARIABLES.items()
        if (value := os.environ.get(variable))
    }
    return _read(values, lambda key: f"KBUILD_{key.upper()}")


def _user_folder(kind: str) -> str | None:
    """None for a user who has no home."""
    import platformdirs

    try:
        folder: str = getattr(platformdirs, f"user_{kind}_dir")("kbuild")
    except RuntimeError:
        return None
    return folder if os.path.isabs(folder) else None


def _config_files(chosen: str | None) -> Iterator[str]:
    if (users := _user_folder("config")) and os.path.isfile(f"{users}/{FILE_NAME}"):
        yield f"{users}/{FILE_NAME}"
    if chosen or os.path.exists(FILE_NAME):
        yield chosen or FILE_NAME


def _expanded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_expanded, value))
    return os.path.expandvars(value) if isinstance(value, str) else value


def _read_file(path: str) -> dict[str, Any]:
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            values = tomllib.loads(file.read())
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path}: is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path}: is not TOML: {error}") from None
    layer = _read(values, lambda key: f"{path}: {key!r}")
    # No shell has read these.
    for table, keys in (
        (layer, _PATHS),
        *((options, _BACKEND_PATHS) for options in layer.get("backends", {}).values()),
    ):
        table.update({key: _expanded(table[key]) for key in keys if key in table})
    if "cache_dir" in layer:
        layer["cache_dir"] = os.path.join(os.path.dirname(path), layer["cache_dir"])
    return layer
