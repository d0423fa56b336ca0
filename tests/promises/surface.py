"""Prints, as JSON, the names that a program written against this kbuild can depend on. Run it in an empty folder."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import kbuild
import kbuild.api
from kbuild.cli import COMMANDS

EXAMPLE = str(Path(__file__).parents[2] / "examples/descriptions/Fused_BiasGrad.info")
SCHEDULES = "chain columns elementwise matmul plain rows scan scatter short_rows streams transpose"


def run(*words):
    return subprocess.run([sys.executable, "-m", "kbuild", *words], capture_output=True, text=True)


def fields(value, path):
    """Each key, with the type of its value."""
    if isinstance(value, list):
        return [field for item in value for field in fields(item, f"{path}[]")]
    if isinstance(value, dict):
        return [field for key, item in value.items() for field in fields(item, f"{path}.{key}")]
    return [f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"]


def surface():
    for name in kbuild.__all__:
        public = getattr(kbuild, name)
        yield f"kbuild.{name}"
        yield from (f"{name}[{n}] is {field}" for n, field in enumerate(getattr(public, "_fields", ())))
        yield from (f"{name}.{member}" for member in vars(public) if not member.startswith("_"))
        if inspect.isfunction(public):
            yield from (f"{name}({n}: {word})" for n, word in enumerate(inspect.signature(public).parameters))
    yield from (f"option {name}" for name in kbuild.api.Options.__annotations__)
    for command in COMMANDS:
        yield from (f"{command} {flag}" for flag in re.findall(r"(?<=[ \[])--?[a-z][\w-]*", run(command, "-h").stdout))
    Path("bad.info").write_text("{")
    commands = [("build", EXAMPLE, "--verify"), ("build", "bad.info"), ("rebuild", "kernel_meta"), ("check", EXAMPLE)]
    commands += [("check", "bad.info"), ("explain", EXAMPLE), ("bench", EXAMPLE), ("cache", "stats")]
    commands += [("doctor", "--backend=native"), ("build", "--jobs=0", EXAMPLE), ("cache", "import", "bad.info")]
    for words in commands:
        done, label = run(*words, "--json"), " ".join(Path(word).name for word in words)
        yield f"{label} exits {done.returncode}"
        yield from fields(json.loads(done.stdout or "{}"), label)
    yield f"run exits {run('run', '--', 'sh', '-c', 'exit 7').returncode}, {run('run', '--', 'no such').returncode}"
    yield from fields(json.loads(Path("kernel_meta/Fused_BiasGrad.json").read_bytes()), "a kernel's .json")
    for schedule in SCHEDULES.split():
        yield f"native:{schedule} exits {run('build', EXAMPLE, f'--backend=native:{schedule}').returncode}"


if __name__ == "__main__":
    print(json.dumps(sorted(set(surface())), indent=0))
