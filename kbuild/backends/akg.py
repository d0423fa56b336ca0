"""AKG, the polyhedral compiler in MindSpore's wheels, for the CPU, CUDA and Ascend."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from kbuild.backends import external, fingerprint
from kbuild.backends.base import CompileError, Job, Product
from kbuild.backends.options import Options
from kbuild.backends.vendor import installation

if TYPE_CHECKING:
    from kbuild.backends.vendor.client import Driver


class _Device(NamedTuple):
    plugins: tuple[str, ...]  # the folders of `lib/plugin` that may hold its libakg.so, the best first
    program: str  # what AKG runs to finish a kernel
    advice: str


_DEVICES = {
    "cpu": _Device(("cpu",), "g++", "install it; AKG links with it"),
    "cuda": _Device(("gpu11.6", "gpu11.1"), "nvcc", "install the CUDA toolkit, and put its bin folder on PATH"),
    "aicore": _Device(("ascend",), "ccec", installation.CANN_ADVICE),
}
# The code that steers a build, and the tuned tilings. MindSpore's release stands for the other 600 files.
_WATCHED = ("build_module.py", "composite", "config", "ms", "utils")
_TILING = "MS_GRAPH_KERNEL_TILING"  # names a file
_VARIABLES = ("MS_AKG_", "MS_DEV_POLY", "AKG_", "NVCC_", "SYMBOLIC_TILING", "RUNTIME_MODE")
_NVCC_PRELUDE = Path(installation.__file__).with_name("nvcc_prelude.h")
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SHELL_WORD = re.compile(r"[\w/.+@:,=-]+")
_CAPABILITY = re.compile(r"\d{1,2}\.\d", re.ASCII)


class AkgBackend:
    targets = frozenset(_DEVICES)
    unused_parts = MappingProxyType({"cpu": ("nvcc", "compute_capability", "environment NVCC_", "CANN")})

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        given = Options(name, options, (*installation.OPTIONS, "compute_capability"))
        self.name = name
        self._mindspore = installation.Installation(name, given)
        self._capability = given.text("compute_capability")
        if self._capability and not _CAPABILITY.fullmatch(self._capability):
            raise given.error("compute_capability", f'must be such as "8.0", not {self._capability!r}')
        self._drivers: dict[str, Driver] = {}

    def identity(self) -> Mapping[str, str]:
        libraries = filter(None, map(self._library, _DEVICES))
        sources = (self._mindspore.package / "_akg/akg" / name for name in _WATCHED)
        parts = self._mindspore.identity(*sources, *libraries)
        if self._mindspore.lack:
            return parts
        tiling = filter(None, [os.environ.get(_TILING)])
        return {
            **parts,
            **{program: installation.program_signature(program) for program in ("g++", "nvcc")},
            **fingerprint.declared(tiling, sorted(name for name in os.environ if name.startswith(_VARIABLES))),
            "compute_capability": self._capability,
            "host": os.uname().machine,
        }

    def prepare(self) -> None:
        """Each worker starts its own driver, so that a job's processes are that worker's descendants."""

    def refusal(self, job: Job) -> str | None:
        device = _DEVICES[job.process]
        if self._mindspore.lack:
            return self._mindspore.lack
        if not self._library(job.process):
            return f"{self._mindspore.package} has no AKG for {job.process}; MindSpore 2.7.1 has one for each device"
        if not installation.find_program(device.program):
            return f"{device.program} is not on PATH; {device.advice}"
        if job.description.dynamic:
            return "a dimension is unknown, and AKG builds only static shapes"
        if job.process == "cuda" and not _CAPABILITY.fullmatch(self._capability_for(job)):
            return (
                'it needs the GPU\'s compute capability, such as "8.0": set target_info.compute_capability in the '
                f"description, or backends.{self.name}.compute_capability"
            )
        if job.process != "cpu":
            for name in _names(job.description.document):
                if not _IDENTIFIER.fullmatch(name):
                    return f"{name[:80]!r} is not a C identifier, and AKG writes names into source code and commands"
        return None

    def compile(self, job: Job) -> Product:
        from kbuild.backends.vendor.client import job_folder

        document = external.document_for(job)
        attrs = {key: value for key, value in job.attrs.items() if key != "compile_cache"}
        if isinstance(attrs.get("repository_path"), str):
            attrs["repository_path"] = os.path.abspath(attrs["repository_path"])
        with job_folder() as folder:
            if job.process == "aicore":
                return self._compile_for_ascend(job, folder, attrs)
            if job.process == "cuda":
                target = job.description.target_info | {"compute_capability": self._capability_for(job)}
                document = {key: value for key, value in document.items() if key != "compute_capability"}
                document["target_info"] = target
                (folder / _NVCC_PRELUDE.name).symlink_to(_NVCC_PRELUDE)
            return self._driver(job.process).build(job, folder, document, attrs)

    def _compile_for_ascend(self, job: Job, folder: Path, attrs: Mapping[str, Any]) -> Product:
        if not _SHELL_WORD.fullmatch(str(folder)):
            raise CompileError(f"AKG would pass {str(folder)!r} to a shell unquoted; set TMPDIR to a plainer path")
        dumps = folder / "composite"
        dumps.mkdir()
        attrs = {**attrs, "dump_composite_graph": str(dumps), "optimize_for_tbe": True}
        try:
            product = self._driver(job.process).build(job, folder, job.description.document, attrs)
        except CompileError as error:
            error.byproducts = _dumped_graph(job, dumps)
            raise
        return product._replace(byproducts=_dumped_graph(job, dumps))

    def _capability_for(self, job: Job) -> str:
        """The top-level key is that of old descriptions, and tends to name a GPU that today's nvcc has dropped."""
        key, description = "compute_capability", job.description
        return str(description.target_info.get(key) or self._capability or description.document.get(key))

    def _library(self, process: str) -> Path | None:
        paths = (self._mindspore.package / "lib/plugin" / plugin / "libakg.so" for plugin in _DEVICES[process].plugins)
        return next(filter(Path.is_file, paths), None)

    def _driver(self, process: str) -> "Driver":
        from kbuild.backends.vendor.client import Driver

        if process not in self._drivers:
            library = self._library(process)
            assert library, "refused"
            search = os.pathsep.join(filter(None, (str(library.parent), os.environ.get("LD_LIBRARY_PATH"))))
            environment = {"LD_LIBRARY_PATH": search, "TVM_LIBRARY_PATH": str(library.parent)}
            if process == "cuda":
                flags = os.environ.get("NVCC_PREPEND_FLAGS", "")
                environment["NVCC_PREPEND_FLAGS"] = f"{flags} -include {_NVCC_PRELUDE.name}"
            if tiling := os.environ.get(_TILING):
                # A job works in a scratch folder, and AKG 2.10 reads only files under its working folder or this one.
                environment[_TILING] = os.path.abspath(tiling)
                environment["AKG_WHITE_LIST_PATH"] = os.path.abspath(os.environ.get("AKG_WHITE_LIST_PATH", "."))
            self._drivers[process] = Driver(
                self._mindspore.python, "akg", self._mindspore.package / "_akg", environment
            )
        return self._drivers[process]


def _names(document: Mapping[str, Any]) -> Iterator[str]:
    yield document["op"]
    for owner in (document, *document["op_desc"]):
        for group in (*(owner["input_desc"] or ()), owner["output_desc"]):
            yield from (tensor["tensor_name"] for tensor in group)


def _dumped_graph(job: Job, folder: Path) -> dict[str, bytes]:
    """AKG dumps the optimised graph before it schedules, so a build that fails may leave one too."""
    dumped = external.files_named(folder, job.description.name).get(".info", b"")
    try:
        json.loads(dumped)
    except ValueError:
        return {}
    if job.dump:
        job.dump(installation.DUMPED_GRAPH, dumped)
    return {installation.DUMPED_GRAPH: dumped}
