"""Any compiler that can be run as a command."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kbuild.backends import external, fingerprint
from kbuild.backends.base import CompileError, Job, Product
from kbuild.backends.options import Options

PROCESSES = ("cpu", "cuda", "aicore")
_PLACEHOLDER = re.compile(r"\{(info|out)\}")


class CommandBackend:
    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        given = Options(name, options, ("targets", "command", "inputs", "env"))
        self.name = name
        self.targets = frozenset(given.texts("targets"))
        if not self.targets or not self.targets.issubset(PROCESSES):
            raise given.error("targets", f"must list one or more of {', '.join(PROCESSES)}")
        self._command = given.texts("command")
        if not self._command:
            raise given.error("command", 'must be given, such as ["mycc", "{info}", "-o", "{out}"]')
        self._inputs, self._variables = given.texts("inputs"), given.texts("env")

    def identity(self) -> Mapping[str, str]:
        files = [argument for argument in self._command[1:] if os.path.isfile(argument)]
        return {
            "command": json.dumps(self._command),
            "executable": fingerprint.path_digest(self._executable() or ""),
            **fingerprint.declared([*files, *self._inputs], self._variables),
        }

    def prepare(self) -> None:
        """Nothing outlives a job."""

    def refusal(self, job: Job) -> str | None:
        if self._executable():
            return None
        return f"{self._command[0]!r} is not an executable file, and no program on PATH has that name"

    def compile(self, job: Job) -> Product:
        import tempfile

        kernel, program = job.description.name, self._command[0]
        with tempfile.TemporaryDirectory(prefix="kbuild-", ignore_cleanup_errors=True) as scratch:
            info, out = Path(scratch, f"{kernel}.info"), Path(scratch, "out")
            info.write_text(json.dumps(external.document_for(job)))
            out.mkdir()
            status, log = self._run({"info": str(info), "out": str(out)})
            files = external.files_named(out, kernel)
        if status:
            raise CompileError(
                ": ".join(filter(None, (f"{program} {external.ending(status)}", external.complaint(log)))), log
            )
        if ".json" not in files:
            raise CompileError(f"{program} exited with status 0, but wrote no {kernel}.json into {{out}}", log)
        files.pop(".info", None)  # would replace the description that lies beside the published kernel
        return Product(files, log)

    def _executable(self) -> str | None:
        import shutil

        return shutil.which(os.path.expanduser(self._command[0]))

    def _run(self, places: Mapping[str, str]) -> tuple[int, str]:
        import subprocess
        import tempfile

        program = os.path.expanduser(self._command[0])
        arguments = [_PLACEHOLDER.sub(lambda found: places[found[1]], argument) for argument in self._command[1:]]
        # A file, not a pipe: it never fills, and nothing waits for a background process that still holds it.
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            try:
                status = subprocess.call([program, *arguments], stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            except OSError as error:
                raise CompileError(f"{program} cannot be started: {error.strerror}") from None
            output.seek(0)
            return status, output.read()
