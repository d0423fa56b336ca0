"""The choices that a user or `kbuild tune` has made in the compiler's place."""

import hashlib
from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import NamedTuple


def key_of(signature: object) -> str:
    """The same for equal stages, in every process."""
    return hashlib.sha256(repr(signature).encode()).hexdigest()[:24]


class Pins(NamedTuple):
    """A pin names a schedule, such as `rows`, or one of a schedule's tilings, such as `attention.keys`."""

    everywhere: str = ""  # for each stage that it fits
    by_stage: Mapping[str, str] = MappingProxyType({})  # by `key_of`; they count only if there is no other

    def for_stage(self, signature: Hashable) -> str:
        return self.everywhere or (self.by_stage.get(key_of(signature), "") if self.by_stage else "")


NO_PINS = Pins()
