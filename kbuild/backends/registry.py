"""Finds backends by name: those in the configuration, the built-in ones, and those of other packages."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, Self

from kbuild.backends import fingerprint
from kbuild.backends.base import Backend, OptionError
from kbuild.errors import SettingsError
from kbuild.settings import Settings, suggestion

ENTRY_POINT_GROUP = "kbuild.backends"
BUILT_IN = {
    "native": "kbuild.backends.native:NativeBackend",
    "akg": "kbuild.backends.akg:AkgBackend",
    "tbe": "kbuild.backends.tbe:TbeBackend",
}
_COMMAND = "kbuild.backends.command:CommandBackend"

Factory = Callable[[str, Mapping[str, Any]], Backend]


class Registry:
    """Makes each backend once, when it is first asked for."""

    def __init__(self, options: Mapping[str, Mapping[str, Any]]) -> None:
        self.options = options
        self._made: dict[str, Backend] = {}

    @classmethod
    def checked(cls, settings: Settings) -> Self:
        """Makes every backend that the settings name, so that a mistake shows before any work is done."""
        fingerprint.remember_in(settings.local_cache)
        registry = cls(settings.backends)
        routed = (name for _, names in settings.kernels for name in names)
        for name in (*settings.tables, *settings.backends.keys() & {"native"}, *settings.backend, *routed):
            registry[name]
        return registry

    def __getitem__(self, name: str) -> Backend:
        """Raises `SettingsError` for an unknown name or wrong options."""
        if name not in self._made:
            family, variant = self.split(name)
            options = self.options.get(family, {})
            if variant:
                if variant not in (variants := self.variants(family)):
                    hint = suggestion(variant, variants) if variants else "it has none"
                    raise SettingsError(f"backend {family!r} has no variant {variant!r}; {hint}")
                options = {**options, **variants[variant]}
            try:
                self._made[name] = self._factory(family)(name, options)
            except OptionError as error:
                raise SettingsError(f"backend {name!r}: {error}") from None
        return self._made[name]

    def split(self, name: str) -> tuple[str, str]:
        """`native:rows` is the variant `rows` of `native`."""
        family, _, variant = name.partition(":")
        return (name, "") if name in self.options else (family, variant)

    def variants(self, name: str) -> Mapping[str, Mapping[str, Any]]:
        variants: Callable[[], Mapping[str, Mapping[str, Any]]] = getattr(self[name], "variants", dict)
        return {} if self.split(name)[1] else variants()

    def names(self) -> list[str]:
        commands = (name for name, options in self.options.items() if "command" in options)
        return list(dict.fromkeys((*BUILT_IN, *commands, *_plug_ins())))

    def _factory(self, name: str) -> Factory:
        is_command = "command" in self.options.get(name, {})
        path = _COMMAND if is_command else BUILT_IN.get(name) or _plug_ins().get(name)
        if path is None:
            hint = "its table needs a `command`" if name in self.options else suggestion(name, self.names())
            raise SettingsError(f"there is no backend {name!r}; {hint}")
        module, _, attribute = path.partition(":")
        try:
            factory: Factory = getattr(importlib.import_module(module), attribute)
        except Exception as error:
            raise SettingsError(f"backend {name!r}: {path} could not be loaded: {error}") from None
        return factory


def _plug_ins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: f"{entry.module}:{entry.attr}" for entry in entry_points(group=ENTRY_POINT_GROUP)}
