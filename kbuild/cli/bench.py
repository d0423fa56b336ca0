"""`kbuild bench`."""

import json
import statistics
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from kbuild.cli.options import add_dims, add_settings, dims_from, settings_from
from kbuild.commands.bench import Measurement, measure
from kbuild.engine.report import show_size
from kbuild.errors import SettingsError

MOST_THREADS = 1024


def configure(parser: ArgumentParser) -> None:
    parser.set_defaults(intermixed=True)
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a description, a model, or a folder to search for *.info"
    )
    parser.add_argument("--threads", type=int, default=1, metavar="N", help="for each kernel (default: 1)")
    parser.add_argument("--json", action="store_true", help="print the times as JSON")
    add_dims(parser)
    add_settings(
        parser, "jobs", "backend", "cpu", "fast_math", "timeout", "memory", "cache_dir", "no_cache", "log_level"
    )


def run(arguments: Namespace) -> int:
    if not 1 <= arguments.threads <= MOST_THREADS:
        raise SettingsError(f"--threads must be from 1 to {MOST_THREADS}, not {arguments.threads}")
    settings = settings_from(arguments)
    has_akg = bool(settings.backends.get("akg", {}).get("python"))
    backends = list(dict.fromkeys(settings.backend)) or ["native", *["akg"] * has_akg]
    found = list(measure(arguments.paths, backends, settings, arguments.threads, dims_from(arguments)))
    if arguments.json:
        print(json.dumps({"threads": arguments.threads, "kernels": [row._asdict() for row in found]}))
    else:
        _print_table(found, backends)
    return 0 if all(backends[0] in row.seconds for row in found) else 1


def show_time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = next((pair for pair in ((1, "s"), (1e3, "ms"), (1e6, "us")) if seconds * pair[0] >= 1), (1e9, "ns"))
    return f"{seconds * scale:.1f} {unit}"


def _print_table(found: Sequence[Measurement], backends: Sequence[str]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    first, *peers = backends
    headings = ["bytes", "floor", *backends, f"{first}/floor", *(f"{peer}/{first}" for peer in peers)]
    numbers = (Column(heading, justify="right", no_wrap=True) for heading in headings)
    table = Table(Column("kernel", overflow="fold"), *numbers, box=None)
    ratios: list[list[float]] = [[] for _ in backends]
    for row in found:
        own = row.seconds.get(first)
        pairs = [(own, row.floor), *((row.seconds.get(peer), own) for peer in peers)]
        cells = [show_time(seconds) for seconds in (row.floor, *map(row.seconds.get, backends))]
        for column, (above, below) in zip(ratios, pairs):
            column += [above / below] if above and below else []
            cells.append(f"{column[-1]:.2f}" if above and below else "-")
        table.add_row(row.name, "-" if row.bytes is None else show_size(row.bytes), *cells)
    means = (f"{statistics.geometric_mean(column):.2f}" if column else "-" for column in ratios)
    table.add_row("geometric mean", *[""] * (2 + len(backends)), *means)
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 400).print(table)
    for row in found:
        for backend, error in row.errors.items():
            print(f"{row.name}: {backend}: {error.splitlines()[0]}")
