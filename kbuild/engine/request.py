"""What every entrance asks of the engine."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Text(NamedTuple):
    """A description that is not a file."""

    data: bytes
    label: str = "<description>"  # stands for a file's name in messages


class Request(NamedTuple):
    sources: Sequence[str | Text]  # files, folders to search for *.info, and descriptions
    output: str = "kernel_meta"
    attrs: Mapping[str, Any] | None = None  # the framework's build attributes
    dims: Mapping[str, int] | None = (
        None  # values for unknown dimensions; the descriptions that have any are specialised
    )
    # `output` is brought up to date: the descriptions that its manifest names are sources too, and each kernel keeps
    # the target, attributes and dimensions that it was built with, unless others are given.
    in_place: bool = False
    only: Sequence[str] = ()  # globs on the kernels' names
    force: bool = False
    dry_run: bool = False
    dump: str | None = None
    trace: str | None = None
    seconds: float | None = None  # for the whole request; kernels that are unfinished by then fail
