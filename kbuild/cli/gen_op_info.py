"""`kbuild gen-op-info`."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from kbuild.ascend.architectures import ARCHITECTURES, architecture_of
from kbuild.ascend.package import update_package
from kbuild.ascend.registrations import arity_of
from kbuild.description import DescriptionError, parse
from kbuild.engine import sources

_WORDS = {"current": "is up to date", "outdated": "would change", "written": "written"}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("config_dir", type=Path, metavar="CONFIG_DIR", help="gets ARCH/aic-ARCH-ops-info.json")
    parser.add_argument("dsl_dir", type=Path, metavar="DSL_DIR", help="gets custom.py")
    parser.add_argument(
        "--arch",
        action="extend",
        type=_architectures,
        help=f"{', '.join(ARCHITECTURES)} or a chip's name; may be repeated (default: all)",
    )
    parser.add_argument(
        "--from",
        dest="sources",
        action="append",
        default=[],
        metavar="PATH",
        help="also register what this description, or folder of them, needs; may be repeated",
    )
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if anything would change")


def _architectures(names: str) -> list[str]:
    found = []
    for name in names.split(","):
        if not (arch := architecture_of(name)):
            raise ArgumentTypeError(f"{name!r} is not {', '.join(ARCHITECTURES)}, or one of their chips")
        found.append(arch)
    return found


def run(arguments: Namespace) -> int:
    arities, ok = set(), True
    for source in sources.find(arguments.sources):
        try:
            description = parse(sources.contents(source))
            arities.add(arity_of(description))
            if description.process != "aicore":
                cause = f"is written for {description.process}; the AI core's descriptions of this model may differ"
                print(f"kbuild: warning: {sources.label(source)}: {cause}", file=sys.stderr)
        except DescriptionError as error:
            print(f"{sources.label(source)}: {error}", file=sys.stderr)
            ok = False
    architectures = dict.fromkeys(arguments.arch or ARCHITECTURES)
    for outcome in update_package(arguments.config_dir, arguments.dsl_dir, architectures, arities, arguments.check):
        said = "; ".join(filter(None, (_WORDS.get(outcome.status), outcome.note)))
        print(f"{outcome.path}: {said}", file=sys.stderr if outcome.status == "failed" else sys.stdout)
        ok &= outcome.status in ("current", "written")
    return 0 if ok else 1
