"""The flags that commands share."""

from argparse import ArgumentParser, Namespace
from typing import Any

from kbuild import log
from kbuild.settings import PLAIN, SELECTORS, Settings, as_flag, load_settings, read_dims

_SWITCH = {"action": "store_const", "const": True}
_FLAGS: dict[str, dict[str, Any]] = {
    "jobs": {"metavar": "N", "help": "jobs at a time (default: every core that may be used)"},
    "backend": {"metavar": "NAME", "action": "append", "help": "a backend to use; repeat it, in the selector's order"},
    "target": {"metavar": "cpu|cuda", "help": "build for this host or for a GPU, whatever a description names"},
    "cpu": {"metavar": "LEVEL", "help": "the CPU that native builds for, such as x86-64-v3 (default: this host's)"},
    "fast_math": {**_SWITCH, "help": "let native fuse and shorten arithmetic, which changes the last bits"},
    "select": {"metavar": "|".join(SELECTORS), "help": "how the winner is chosen"},
    "fusion": {"metavar": "kbuild|mindspore", "help": "who chooses the ops that a running framework fuses"},
    "unfused": {"metavar": "GLOB", "action": "append", "help": "leave kernels of this name or layer to the framework"},
    "verify": {**_SWITCH, "help": "run each kernel against a NumPy evaluation of its graph"},
    "timeout": {"metavar": "SECONDS", "help": f"for each job (default: {Settings().timeout:g})"},
    "memory": {"metavar": "SIZE", "help": "for all running jobs, such as 4G (default: what is free)"},
    "cache_dir": {"metavar": "DIR", "help": "the local cache's folder"},
    "no_cache": {**_SWITCH, "help": "neither read nor write the local cache"},
    "cache_size": {"metavar": "SIZE", "help": "the local cache's limit (default: 5G)"},
    "remote_cache": {"metavar": "URL", "help": "a cache that a team shares: a folder, or s3://BUCKET/PREFIX"},
    "remote_read_only": {**_SWITCH, "help": "never write to the shared cache"},
    "remote_anonymous": {**_SWITCH, "help": "use S3 without credentials"},
    "remote_timeout": {"metavar": "SECONDS", "help": "to wait for a slow shared cache (default: 4)"},
    "cluster": {"metavar": "ADDRESS", "help": "a Dask scheduler to run the jobs on"},
    "cluster_timeout": {"metavar": "SECONDS", "help": "to wait for the scheduler, or for a worker (default: 5)"},
    "log_level": {"metavar": "LEVEL", "help": f"{', '.join(log.LEVELS)} (default: {Settings().log_level})"},
}


def add_settings(parser: ArgumentParser, *names: str) -> None:
    """Adds a flag for each of these settings, or for all of them, and `--config`."""
    group = parser.add_argument_group("settings")
    for name in names or PLAIN:
        group.add_argument(*(["-j"] if name == "jobs" else []), as_flag(name), **_FLAGS[name])
    group.add_argument("--config", metavar="FILE", help="read this in place of ./kbuild.toml")


def add_dims(parser: ArgumentParser) -> None:
    purpose = "specialise descriptions with unknown dimensions for these values"
    parser.add_argument("--dim", action="append", default=[], metavar="NAME=V,...", help=purpose)


def dims_from(arguments: Namespace) -> dict[str, int]:
    """Raises `SettingsError`."""
    parts = (item.partition("=") for listed in arguments.dim for item in listed.split(",") if item.strip())
    return read_dims((name.strip(), value.strip()) for name, _, value in parts)


def settings_from(arguments: Namespace, warns: bool = True) -> Settings:
    """Also turns the logs on. Raises `SettingsError`."""
    settings = load_settings({name: getattr(arguments, name, None) for name in PLAIN}, arguments.config)
    log.show(settings.log_level)
    for warning in settings.warnings if warns else ():
        log.warning(warning)
    return settings


def setting_words(arguments: Namespace) -> list[str]:
    """The flags that were given for settings, to give to another command."""
    words = []
    for name in (*PLAIN, "config"):
        value = getattr(arguments, name, None)
        if value is True:
            words.append(as_flag(name))
        elif value is not None:
            words += [f"{as_flag(name)}={one}" for one in (value if isinstance(value, list) else [value])]
    return words
