"""TBE, the compiler in Huawei's CANN toolkit, through MindSpore's `build_tbe_kernel`."""

import functools
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kbuild.backends.base import CompileError, Job, Product
from kbuild.backends.options import Options
from kbuild.backends.vendor import installation

if TYPE_CHECKING:
    from kbuild.backends.vendor.client import Driver


class TbeBackend:
    targets = frozenset({"aicore"})

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name = name
        self._mindspore = installation.Installation(name, Options(name, options, installation.OPTIONS))
        self._sources = self._mindspore.package / "_extends/parallel_compile/akg_compiler"

    def identity(self) -> Mapping[str, str]:
        return self._mindspore.identity(self._sources)

    def prepare(self) -> None:
        """Each worker starts its own driver, so that a job's processes are that worker's descendants."""

    def refusal(self, job: Job) -> str | None:
        if self._mindspore.lack:
            return self._mindspore.lack
        original = job.description.document
        for plan in ("buffer_stitch", "parallel_fusion"):
            if plan in original:  # AKG's dump is then only a fragment of the kernel
                return f"TBE does not build a description that has {plan}"
        if not original["input_desc"]:
            return "TBE does not build a description that has no inputs"
        if job.description.dynamic:
            return "a dimension is unknown, and TBE builds only static shapes"
        try:
            registered = self._driver.registered_ops()
        except CompileError as error:
            # Refusals are cached, and the identity covers only the toolkit. `compile` reports any other fault.
            return str(error) if installation.CANN_ADVICE in str(error) else None
        unknown = sorted({op["name"] for op in _graph(job)["op_desc"]} - registered)
        return f"TBE does not register {', '.join(unknown)}" if unknown else None

    def compile(self, job: Job) -> Product:
        from kbuild.backends.vendor.client import job_folder

        with job_folder() as folder:
            return self._driver.build(job, folder, _graph(job), {})

    @functools.cached_property
    def _driver(self) -> "Driver":
        from kbuild.backends.vendor.client import Driver

        return Driver(self._mindspore.python, "tbe", self._sources, {})


def _graph(job: Job) -> dict[str, Any]:
    """AKG's dump, which lacks the arch, or the original if there is none."""
    dumped = job.byproducts.get(installation.DUMPED_GRAPH)
    if dumped is None:
        return job.description.document
    return {**json.loads(dumped), "target_info": job.description.target_info}
