"""`kbuild rebuild`."""

from argparse import ArgumentParser, Namespace

from kbuild.cli.build import add_build_options, run_request
from kbuild.engine.request import Request
from kbuild.engine.sources import kernel_folder


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder of kernels, kbuild's or MindSpore's")
    parser.add_argument("--op", action="append", default=[], metavar="GLOB", help="only the kernels so named")
    add_build_options(parser)


def run(arguments: Namespace) -> int:
    return run_request(Request([], kernel_folder(arguments.folder), in_place=True, only=arguments.op), arguments)
