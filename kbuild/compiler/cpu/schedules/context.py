"""What a schedule is told beside its stage."""

from typing import NamedTuple

from kbuild.compiler.llvm.target import Target


class Context(NamedTuple):
    target: Target
    pin: str = ""  # see `Pins`
    is_serial: bool = False  # the stage is a part of another, and runs on one thread

    def tiling_of(self, schedule: str) -> str:
        """The one of that schedule's that is pinned; empty if none."""
        name, _, tiling = self.pin.partition(".")
        return tiling if name == schedule else ""

    def for_parts(self) -> "Context":
        """A pinned tiling also holds for a stage's parts."""
        return Context(self.target, self.pin if "." in self.pin else "", True)
