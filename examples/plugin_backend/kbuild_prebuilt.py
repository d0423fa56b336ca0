"""A backend that compiles nothing: it offers kernels that were tuned by hand and kept in a folder.

The folder holds `<op>.info`, `<op>.json` and the binaries of each.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kbuild import CompileError, Job, OptionError, Product

GRAPH_KEYS = ("input_desc", "op_desc", "output_desc", "target_info")


class PrebuiltBackend:
    targets = frozenset({"cpu", "cuda", "aicore"})

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name = name
        if options.keys() != {"folder"} or not Path(options["folder"]).is_dir():
            raise OptionError("its one option, `folder`, must name a folder of kernels")
        self.folder = Path(options["folder"])

    def identity(self) -> Mapping[str, str]:
        """When any part changes, kbuild asks again for the kernels that it has cached."""
        files = filter(Path.is_file, self.folder.iterdir())
        return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}

    def prepare(self) -> None:
        """A real compiler would be imported here."""

    def refusal(self, job: Job) -> str | None:
        kept = self.folder / f"{job.description.name}.info"
        if not kept.is_file():
            return f"{self.folder} has no kernel of this name"
        theirs, ours = json.loads(kept.read_bytes()), job.description.document
        if theirs["process"] != job.process or any(theirs.get(key) != ours.get(key) for key in GRAPH_KEYS):
            return f"{kept} describes another kernel"
        return None

    def compile(self, job: Job) -> Product:
        paths = [path for path in self.folder.iterdir() if path.stem == job.description.name and path.suffix != ".info"]
        try:
            return Product({path.suffix: path.read_bytes() for path in paths})
        except OSError as error:
            raise CompileError(f"{error.filename} cannot be read: {error.strerror}") from None
