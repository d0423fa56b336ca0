"""`kbuild doctor`."""

import json
import tempfile
from argparse import ArgumentParser, Namespace
from typing import NamedTuple

from kbuild.backends.registry import Registry
from kbuild.cli.options import add_settings, settings_from
from kbuild.engine.engine import Engine
from kbuild.engine.request import Request, Text
from kbuild.errors import SettingsError
from kbuild.framework.sample import sample_description
from kbuild.settings import Settings

_DEVICES = ("cpu", "cuda", "aicore")


class _Trial(NamedTuple):
    backend: str
    target: str
    works: bool
    detail: str


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    add_settings(parser, "backend", "timeout", "log_level")


def run(arguments: Namespace) -> int:
    settings = settings_from(arguments)
    registry = Registry.checked(settings)
    trials = []
    for name in settings.backend if arguments.backend else registry.names():
        try:
            tried = (_try(name, device, settings) for device in _DEVICES if device in registry[name].targets)
            trials += [_shown(trial, arguments.json) for trial in tried]
        except SettingsError as error:  # a plug-in that does not load
            trials.append(_shown(_Trial(name, "any", False, str(error)), arguments.json))
    if arguments.json:
        print(json.dumps({"backends": [trial._asdict() for trial in trials]}))
    needed = {*(settings.backend or ["native"]), *(name for _, names in settings.kernels for name in names)}
    lacking = needed.intersection(trial.backend for trial in trials) - {t.backend for t in trials if t.works}
    return 1 if lacking else 0


def _try(backend: str, device: str, settings: Settings) -> _Trial:
    alone = settings._replace(backend=(backend,), kernels=(), select="first", target=None, verify=device != "aicore")
    alone = alone._replace(no_cache=True, remote_cache=None, cluster=None)
    with tempfile.TemporaryDirectory() as folder, Engine(alone) as engine:
        report = engine.build(Request([Text(sample_description(device))], folder))
    (kernel,) = report.kernels
    if kernel.status == "failed":
        return _Trial(backend, device, False, kernel.candidates[0].reason if kernel.candidates else str(kernel.error))
    verified = " and verified" if kernel.verdict == "verified" else ""
    where = f", {kernel.verdict_reason}" if verified and kernel.verdict_reason else ""
    return _Trial(backend, device, True, f"built{verified} a kernel in {report.seconds:.2f} s{where}")


def _shown(trial: _Trial, as_json: bool) -> _Trial:
    if not as_json:
        print(f"{trial.backend:8} {trial.target:7} {'works' if trial.works else 'no':6} {trial.detail}", flush=True)
    return trial
