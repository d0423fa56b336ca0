"""`kbuild check`."""

import json
from argparse import ArgumentParser, Namespace

from kbuild.cli.options import add_dims, add_settings, dims_from, settings_from
from kbuild.commands.check import check


def configure(parser: ArgumentParser) -> None:
    parser.set_defaults(intermixed=True)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a description, or a folder to search for *.info")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    add_dims(parser)
    add_settings(parser, "backend", "target", "log_level")


def run(arguments: Namespace) -> int:
    findings = check(arguments.paths, settings_from(arguments), dims_from(arguments))
    faults = sum(finding.error is not None for finding in findings)
    if arguments.json:
        print(json.dumps({"kernels": [finding._asdict() for finding in findings]}))
    else:
        for finding in findings:
            print(finding.error or f"{finding.source}: {finding.name}: ok, for {', '.join(finding.backends)}")
            for backend, reason in finding.refusals.items():
                print(f"  {backend}: {reason}")
        print(f"{len(findings) - faults} ok, {faults} failed")
    return 1 if faults else 0
