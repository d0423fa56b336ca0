"""The folder in which `kbuild run --check` keeps a program's kernels, their saved calls, and its steps' verdicts."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kbuild.description import DescriptionError, parse
from kbuild.store import files


class Recording(NamedTuple):
    folder: str  # MindSpore's own kernel folder is moved here too, and gets a recorder in the place of each kernel
    calls: int  # to save for each kernel

    @property
    def kernels(self) -> str:
        return f"{self.folder}/kernels"

    def call_paths(self, name: str) -> list[str]:
        return [f"{self.folder}/calls/{name}/{number}" for number in range(1, self.calls + 1)]

    def nan_path(self, name: str) -> str:
        return f"{self.folder}/calls/{name}/nan"

    def put_recorders(self, descriptions: Iterable[bytes], asked_in: str) -> None:
        """A kernel whose calls cannot be checked is put there as it is."""
        from kbuild.runtime.recorder import recorder_library

        for data in descriptions:
            try:
                description = parse(data)
                name, graph, stem = description.name, description.graph, f"{self.kernels}/{description.name}"
                facts = json.loads(files.read(f"{stem}.json"))
            except (DescriptionError, FileNotFoundError):
                continue  # it has failed, and that was reported
            suffix = ".so" if description.process == "cpu" else ".ptx"
            library = files.read(stem + suffix)
            files.replace(f"{stem}.info", data)
            if graph and self.calls and not description.dynamic and description.process == "cpu":
                os.makedirs(Path(self.call_paths(name)[0]).parent, exist_ok=True)
                graph = graph if "target" in facts else graph.without_assign_results()
                library = recorder_library(name, stem + suffix, graph, self.call_paths(name), self.nan_path(name))
            facts = {key: value for key, value in facts.items() if key != "schedules"}  # or it would pass for a stray
            facts["sha256"] = hashlib.sha256(library).hexdigest()
            files.replace(f"{asked_in}/{name}{suffix}", library)
            files.replace(f"{asked_in}/{name}.json", json.dumps(facts).encode())
