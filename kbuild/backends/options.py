"""Checks a backend's table of options."""

from collections.abc import Mapping
from typing import Any

from kbuild.backends.base import OptionError


class Options:
    def __init__(self, backend: str, given: Mapping[str, Any], known: tuple[str, ...]) -> None:
        self._backend, self._given = backend, given
        for key in given:
            if key not in known:
                raise self.error(key, f"is not an option; the options are {', '.join(known)}")

    def error(self, key: str, cause: str) -> OptionError:
        return OptionError(f"backends.{self._backend}.{key} {cause}")

    def text(self, key: str) -> str:
        """Empty if it is not given."""
        value = self._given.get(key, "")
        if not _is_text(value):
            raise self.error(key, f"must be a string in quotes, not {value!r}")
        return str(value)

    def texts(self, key: str) -> tuple[str, ...]:
        """Empty if it is not given."""
        values = self._given.get(key, ())
        if not isinstance(values, list | tuple) or not all(map(_is_text, values)):
            raise self.error(key, f'must be a list of strings, such as ["a", "b"], not {values!r}')
        return tuple(values)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value
