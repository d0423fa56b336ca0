"""`kbuild build`."""

import os
from argparse import ArgumentParser, Namespace

from kbuild.cli.display import Display
from kbuild.cli.options import add_dims, add_settings, dims_from, setting_words, settings_from
from kbuild.engine import origin
from kbuild.engine.engine import Engine
from kbuild.engine.report import BuildStoppedError
from kbuild.engine.request import Request


def configure(parser: ArgumentParser) -> None:
    parser.set_defaults(intermixed=True)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a description, or a folder to search for *.info")
    parser.add_argument("-o", "--output", default="kernel_meta", metavar="DIR", help="(default: kernel_meta)")
    add_build_options(parser)


def add_build_options(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="compile even what is in place or cached")
    parser.add_argument("--dry-run", action="store_true", help="say what would be built, and why")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--trace", metavar="FILE", help="write every phase of every job, for Perfetto")
    parser.add_argument("--dump", metavar="DIR", help="compile, and keep each stage in DIR/KERNEL/BACKEND")
    add_dims(parser)
    add_settings(parser)


def run(arguments: Namespace) -> int:
    return run_request(Request(arguments.paths, arguments.output), arguments)


def run_request(request: Request, arguments: Namespace) -> int:
    dump = arguments.dump and os.path.abspath(arguments.dump)
    request = request._replace(force=arguments.force, dry_run=arguments.dry_run, dump=dump, trace=arguments.trace)
    request = request._replace(dims=dims_from(arguments))
    settings = settings_from(arguments)
    display = Display(
        request, [*setting_words(arguments), *(f"--dim={dims}" for dims in arguments.dim)], arguments.json
    )
    with Engine(origin.recall(request.output, settings)) as engine:
        try:
            report = engine.build(request, display.kernel_ended)
        except BuildStoppedError as error:
            if arguments.json:
                display.report(error.report)
            raise
    display.report(report)
    return 0 if report.ok else 1
