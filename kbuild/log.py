"""Logs, through loguru. Silent until a command turns them on, and loguru is loaded only for a line that is shown."""

import functools
import sys
from typing import Any

LEVELS = ("debug", "info", "warning", "error")
_shown: tuple[str, ...] = ()


def show(level: str) -> None:
    """Sends this level and those above it to standard error."""
    global _shown
    _shown = LEVELS[LEVELS.index(level) :]


def debug(message: str) -> None:
    _log("debug", message)


def info(message: str) -> None:
    _log("info", message)


def warning(message: str) -> None:
    _log("warning", message)


def error(message: str) -> None:
    _log("error", message)


def _log(level: str, message: str) -> None:
    if level in _shown:
        _logger().log(level.upper(), message)


@functools.cache
def _logger() -> Any:
    from loguru import logger

    over_progress_line = "\r\x1b[K" if sys.stderr.isatty() else ""
    logger.remove()
    logger.add(
        sys.stderr,
        level="DEBUG",
        format=lambda record: f"{over_progress_line}kbuild: <level>{record['level'].name.lower()}</>: {{message}}\n",
    )
    return logger
