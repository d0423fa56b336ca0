"""What a backend is."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from kbuild.description import Description

NOTHING: Mapping[str, Any] = MappingProxyType({})


class Job(NamedTuple):
    """One description, for one backend."""

    description: Description
    retarget: bool = False  # build for this host's CPU, whatever device or CPU the description names
    attrs: Mapping[str, Any] = NOTHING  # the framework's build attributes
    byproducts: Mapping[str, bytes] = NOTHING  # what the backends before this one left, by name
    dump: Callable[[str, bytes], None] | None = None  # keeps one stage of the compile under a file name
    takes_parts: bool = False  # the backend may hand back `Product.parts`

    @property
    def process(self) -> str:
        """The kind of device to build for."""
        return "cpu" if self.retarget else self.description.process


class Product(NamedTuple):
    """A built kernel. Its files are named by their suffix: `.json`, and binaries such as `.o` and `.so`."""

    files: Mapping[str, bytes]
    log: str = ""
    byproducts: Mapping[str, bytes] = NOTHING
    # In place of files: work to build in the pool and to cache, each part by itself, and what else `join` needs.
    parts: Sequence[bytes] = ()
    remainder: bytes = b""


class CompileError(Exception):
    """A backend could not build a job. The message says why."""

    def __init__(self, cause: str, log: str = "", byproducts: Mapping[str, bytes] = NOTHING) -> None:
        super().__init__(cause)
        self.log = log
        self.byproducts = byproducts


class OptionError(Exception):
    """A backend's options are wrong. The message names the option."""


class Backend(Protocol):
    """A compiler. It is made as `factory(name, options)`, from its table in the configuration.

    Making one and asking for its identity happen on every run, cache hits included, so both must be quick.
    One whose products do not depend on `Job.attrs` may set `reads_attrs = False`, which keeps them out of its keys.
    One may have `variants()`, which maps names to further options that `--select fastest` is to try.
    One with several devices may have `unused_parts`: for a device, how the names start of those parts of its identity
    that its kernels do not depend on.
    One that hands back parts has `compile_part(part)`, which gives bytes that depend only on the part and the identity,
    and `join(remainder, results)`, which gives the `Product`.
    """

    name: str
    targets: frozenset[str]  # the values of `Job.process` that it builds for

    def identity(self) -> Mapping[str, str]:
        """All that can change its products or its refusals other than the job, in named parts, for the cache's key."""

    def prepare(self) -> None:
        """Does slow start-up before the first job, in a process that may then fork. Raises `OptionError`."""

    def refusal(self, job: Job) -> str | None:
        """Why it does not apply to this job, or None if it does."""

    def compile(self, job: Job) -> Product:
        """Builds the kernel, in a worker. Raises `CompileError`."""
