"""The native compiler as a backend. Only `prepare` and `compile` load it and LLVM."""

import fnmatch
import functools
import hashlib
import json
import os
import pickle
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import llvmlite

import kbuild.compiler
import kbuild.description
from kbuild.backends.base import CompileError, Job, OptionError, Product
from kbuild.compiler.cpu import target
from kbuild.compiler.cuda.target import UnfitError, target_for
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes.pins import Pins

if TYPE_CHECKING:
    from kbuild.compiler.cuda.kernel import Source
    from kbuild.compiler.summary import StageSummary

_OPTIONS = ("compute_capability", "cpu", "fast_math", "schedules")
_NO_CAPABILITY = 'is not a compute capability of 6.0 or later, such as "8.0"'
_ARCH_NAMES = {"arm64": "aarch64", "amd64": "x86_64", "x86-64": "x86_64"}


class NativeBackend:
    targets = frozenset({"cpu", "cuda"})
    unused_parts = MappingProxyType({"cpu": ("compute_capability",), "cuda": ("cpu", "schedules", "tunings")})
    reads_attrs = False

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name = name
        for option in sorted(options.keys() - {*_OPTIONS, "tunings"}):
            raise OptionError(f"the backend {name!r} has no option {option!r}; its options are {', '.join(_OPTIONS)}")
        self._fast_math = options.get("fast_math", False)
        if not isinstance(self._fast_math, bool):
            raise OptionError("fast_math must be true or false")
        self._capability = str(options.get("compute_capability", ""))
        if self._capability and not target_for(self._capability):
            raise OptionError(f"compute_capability = {self._capability[:40]!r} {_NO_CAPABILITY}")
        self._last_source: tuple[Job, Source] | None = None
        self._cpu = options.get("cpu", "host")
        self._other_host: tuple[str, Target] | None = None
        if self._cpu not in ("host", *target.NAMED):
            known = ", ".join(target.NAMED)
            raise OptionError(f"cpu = {self._cpu!r} is not a CPU that kbuild builds for; choose host or one of {known}")
        self._tunings: Mapping[str, Mapping[str, str]] = options.get("tunings", {})  # see `store.tunings`
        if not isinstance(self._tunings, Mapping) or not all(isinstance(x, Mapping) for x in self._tunings.values()):
            raise OptionError("tunings are made by `kbuild tune`, and come from the cache")
        self._pins = options.get("schedules", {})
        if not isinstance(self._pins, Mapping):
            raise OptionError("schedules must be a table from patterns of kernel names to schedules")
        if self._pins:
            from kbuild.compiler.cpu.schedules import NAMES, TILINGS

            for pinned in self._pins.values():
                if pinned not in (*NAMES, *TILINGS):
                    known = f"the schedules are {', '.join(NAMES)}, and their tilings {', '.join(TILINGS)}"
                    raise OptionError(f"{pinned!r} is not a schedule; {known}")

    def identity(self) -> Mapping[str, str]:
        return {
            "compiler": _source_digest(),
            "llvmlite": llvmlite.__version__,
            "cpu": self._other_host[0] if self._other_host else self._cpu_part(),
            "compute_capability": self._capability,
            "schedules": repr(list(self._pins.items())),
            **({"numerics": "fast"} if self._fast_math else {}),
            **({"tunings": repr(sorted(self._tuned.items()))} if self._tuned else {}),
        }

    def variants(self) -> Mapping[str, Mapping[str, Any]]:
        from kbuild.compiler.cpu.schedules import NAMES, TILINGS

        return {schedule: {"schedules": {"*": schedule}} for schedule in (*NAMES, *TILINGS)}

    def host(self) -> tuple[str, Target]:
        """What `build_for` needs, on another machine, to give this one's kernels under this one's identity."""
        return self._cpu_part(), self.own_target

    def build_for(self, host: tuple[str, Target]) -> None:
        self._other_host = host

    def host_lacks(self) -> str:
        """Why this host cannot run what it builds; empty if it can."""
        if self._cpu == "host":
            return ""
        wanted, host = self.own_target, target.host()
        if wanted.arch != host.arch:
            return f"cpu = {self._cpu!r} is {wanted.arch}, and this host is {host.arch}"
        missing = ", ".join(sorted(set(wanted.features) - set(host.features)))
        return missing and f"cpu = {self._cpu!r} needs {missing}"

    def prepare(self) -> None:
        from kbuild.compiler import pipeline  # noqa: F401
        from kbuild.compiler.cpu import entry_points

        entry_points.entry_points(self.own_target)

    def refusal(self, job: Job) -> str | None:
        if job.description.graph is None:
            return job.description.unsupported
        if job.process == "cuda":
            return self._gpu_refusal(job)
        if (arch := self._arch(job)) not in target.BASELINES:
            return f"target_info.arch: {arch[:40]!r} is not one of {', '.join(target.BASELINES)}"
        if arch == self.own_target.arch == "x86_64" and "sse4.1" not in self.own_target.features:
            return "this CPU lacks SSE4.1, and the least that kbuild builds for is x86-64-v2"
        return None

    def compile(self, job: Job) -> Product:
        from kbuild.compiler.pipeline import emit

        if cause := self.refusal(job):
            raise CompileError(cause)
        if job.process == "cuda":
            from kbuild.compiler.cuda.pipeline import files_of

            return Product(files_of(job.description, self._gpu_source(job), self._gpu_for(job), job.dump))
        emitted = emit(job.description, self._target_for(job), self._pins_for(job.description.name), job.dump)
        if len(emitted.modules) == 1 or not job.takes_parts:
            return Product(emitted.compiled())
        parts = [f"{json.dumps(emitted.target)}\n{module}".encode() for module in emitted.modules]
        remainder = emitted._replace(modules=[])
        return Product({}, parts=parts, remainder=pickle.dumps(remainder))

    def compile_part(self, part: bytes) -> bytes:
        from kbuild.compiler.llvm.codegen import object_code

        fields, _, ir = part.decode().partition("\n")
        return object_code(ir, Target(*(tuple(x) if isinstance(x, list) else x for x in json.loads(fields))))  # type: ignore[arg-type]

    def join(self, remainder: bytes, results: Sequence[bytes]) -> Product:
        return Product(pickle.loads(remainder).linked(results))

    def stages(self, job: Job) -> "list[StageSummary]":
        """Of the CPU kernel that `compile` would give; with unknown sizes, of its usual calls."""
        from kbuild.compiler.summary import summarise
        from kbuild.description.usual_sizes import cases_of

        graph = job.description.graph
        if graph is None or job.process != "cpu":
            return []
        graph = cases_of(job.description)[0].graph if job.description.dynamic else graph
        return summarise(graph, self._target_for(job), self._pins_for(job.description.name))

    def launches(self, job: Job) -> list[str]:
        """Of the GPU kernel that `compile` would give, as text."""
        from kbuild.compiler.cuda.pipeline import lines_of

        return lines_of(self._gpu_source(job)) if job.process == "cuda" else []

    def _capability_for(self, job: Job) -> str:
        stated = job.description.target_info.get("compute_capability")
        return str(stated or job.description.document.get("compute_capability") or self._capability)

    def _gpu_for(self, job: Job) -> Target:
        gpu = target_for(self._capability_for(job))
        assert gpu
        return gpu._replace(fast_math=self._fast_math)

    def _gpu_refusal(self, job: Job) -> str | None:
        if not (capability := self._capability_for(job)):
            return (
                'it needs the GPU\'s compute capability, such as "8.0": set target_info.compute_capability in the '
                "description, or backends.native.compute_capability"
            )
        if not target_for(capability):
            return f"target_info.compute_capability: {capability[:40]!r} {_NO_CAPABILITY}"
        try:
            self._gpu_source(job)
        except UnfitError as error:
            return str(error)
        return None

    def _gpu_source(self, job: Job) -> "Source":
        """Only writing it shows whether a graph fits, so it is kept for the compile that follows."""
        from kbuild.compiler.cuda.pipeline import source_of

        if not self._last_source or self._last_source[0] is not job:
            self._last_source = job, source_of(job.description, self._gpu_for(job))
        return self._last_source[1]

    def _target_for(self, job: Job) -> Target:
        arch = self._arch(job)
        chosen = self.own_target if arch == self.own_target.arch else target.BASELINES[arch]
        return chosen._replace(fast_math=self._fast_math)

    def _pins_for(self, name: str) -> Pins:
        pinned = (pin for pattern, pin in self._pins.items() if fnmatch.fnmatchcase(name, pattern))
        return Pins(next(pinned, ""), self._tuned)

    @property
    def _tuned(self) -> Mapping[str, str]:
        return (
            self._tunings.get(self._other_host[0] if self._other_host else self._cpu_part(), {})
            if self._tunings
            else {}
        )

    @property
    def cpu_target(self) -> Target:
        return self.own_target._replace(fast_math=self._fast_math)

    def _cpu_part(self) -> str:
        return _digest(target.host_fingerprint().encode()) if self._cpu == "host" else self._cpu

    @functools.cached_property
    def own_target(self) -> Target:
        if self._other_host:
            return self._other_host[1]
        return target.host() if self._cpu == "host" else target.NAMED[self._cpu]

    def _arch(self, job: Job) -> str:
        own = target.HOST_ARCH if self._cpu == "host" and not self._other_host else self.own_target.arch
        # MindSpore writes its own host's architecture, so an Arm CPU is named in order to build for another.
        is_chosen = job.retarget or (self._cpu != "host" and own == "aarch64")
        named = "" if is_chosen else job.description.target_info.get("arch", "").lower()
        return _ARCH_NAMES.get(named, named) or own


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@functools.cache
def _source_digest() -> str:
    """Of the compiler's code, and of the rules that give it its graphs."""
    with open(__file__, "rb") as source:
        sources = [source.read()]
    for root in (*kbuild.compiler.__path__, *kbuild.description.__path__):
        for folder, _, names in sorted(os.walk(root)):
            for name in sorted(name for name in names if name.endswith(".py")):
                with open(os.path.join(folder, name), "rb") as source:
                    sources.append(source.read())
    return _digest(b"\0".join(sources))
