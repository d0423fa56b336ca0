"""`kbuild replay`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from kbuild.cli.options import add_settings, settings_from
from kbuild.cli.tables import printable
from kbuild.commands import calls
from kbuild.engine import origin
from kbuild.engine.engine import Engine


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a call that `kbuild run --check` saved")
    add_settings(parser)


def run(arguments: Namespace) -> int:
    settings, call = origin.recall(arguments.folder, settings_from(arguments)), calls.load(Path(arguments.folder))
    with Engine(settings._replace(verify=False)) as engine:
        fault = calls.fault_of(call, calls.built(call.description, engine))
    print(call.description.name, fault.text if fault else "agrees with the reference")
    if fault and call.description.layer:
        print(f"  layer: {printable(call.description.layer)}")
    return 1 if fault else 0
