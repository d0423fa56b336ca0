"""`kbuild freeze`."""

import shlex
from argparse import ArgumentParser, Namespace

from kbuild.commands.freeze import freeze
from kbuild.engine.sources import kernel_folder


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the akg_kernel_meta that `kbuild run` filled")


def run(arguments: Namespace) -> int:
    hook = freeze(kernel_folder(arguments.folder))
    print(f"frozen; run the program with PYTHONPATH={shlex.quote(str(hook))}")
    return 0
