"""`kbuild explain`."""

import json
import os
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from kbuild.cli import drawing
from kbuild.cli.options import add_dims, add_settings, dims_from, settings_from
from kbuild.cli.tables import print_kernels, print_table, printable
from kbuild.commands import listing
from kbuild.commands.explain import Explanation, explain
from kbuild.description.layers import layers_of
from kbuild.engine.report import show_size
from kbuild.engine.sources import kernel_folder
from kbuild.errors import SettingsError
from kbuild.store.outputs import check_replaceable

if TYPE_CHECKING:
    from kbuild.compiler.summary import StageSummary


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a description, or a folder of kernels")
    where = "where its kernel is (default: beside it, if kbuild has built there; else kernel_meta)"
    parser.add_argument("-o", "--output", metavar="DIR", help=where)
    parser.add_argument("--dot", metavar="FILE", help="write the graph for Graphviz")
    parser.add_argument("--json", action="store_true", help="print the explanation as JSON")
    add_dims(parser)
    add_settings(parser)


def run(arguments: Namespace) -> int:
    if os.path.isdir(arguments.path):
        if arguments.dot:
            raise SettingsError("--dot draws one description, and this is a folder")
        print_kernels(listing.of_folder(kernel_folder(arguments.path)), True, arguments.json)
        return 0
    check_replaceable(arguments.dot, "a graph for Graphviz")
    found = explain(arguments.path, arguments.output, settings_from(arguments), dims_from(arguments))
    if arguments.dot:
        with open(arguments.dot, "w", encoding="utf-8") as file:
            file.write(drawing.as_dot(found.description))
    winner = next((candidate.backend for candidate in found.candidates if candidate.status == "won"), None)
    if arguments.json:
        candidates = [candidate._asdict() for candidate in found.candidates]
        state = {"folder": found.folder, "stale": found.stale, "last_built": found.last_built}
        about = {"name": found.description.name, "backend": winner, "layers": layers_of(found.description.document)}
        plan = {"graph": list(drawing.as_lines(found.description)), "stages": [x._asdict() for x in found.stages]}
        print(json.dumps({**about, **state, "candidates": candidates, **plan, "launches": found.launches}))
    else:
        _show(found)
    return 0 if winner else 1


def _show_stage(number: int, stage: "StageSummary") -> None:
    print(f"\nstage {number}, by {stage.schedule}", *(f"  {line}" for line in stage.loops), sep="\n")
    for reason in dict.fromkeys(stage.refusals.values()):
        print(f"  not by {', '.join(name for name, own in stage.refusals.items() if own == reason)}: {reason}")
    for earlier, reason in stage.apart:
        print(f"  {earlier} and {number} are not fused: {reason}")
    for earlier, reason in stage.untiled:
        print(f"  {earlier} and {number} share no tiles: {reason}")


def _show(found: Explanation) -> None:
    description = found.description
    print(f"{description.name}, written for {description.process}")
    for line in drawing.as_lines(description):
        print(f"  {line}")
    for layer in layers_of(description.document):
        print(f"from the layer {printable(layer)}")
    if found.stages:
        print()
        stages = (
            (n, x.schedule, x.threads, show_size(x.bytes), f"{x.flops:,}", x.work)
            for n, x in enumerate(found.stages, 1)
        )
        print_table(("stage", "schedule", "threads", "bytes", "FLOPs", "work"), *stages)
    for number, stage in enumerate(found.stages, 1):
        _show_stage(number, stage)
    for line in found.launches:
        print(line)
    rows = [("backend", "blockDim", "time", "memory", "a call", "result")]
    for one in found.candidates:
        blocks = "-" if one.block_dim is None else str(one.block_dim)
        call = "-" if one.call_seconds is None else f"{one.call_seconds * 1e6:.2f} us"
        rows.append(
            (one.backend, blocks, f"{one.seconds:.3f} s", show_size(one.memory), call, f"{one.status}: {one.reason}")
        )
    width = max(len(row[0]) for row in rows)
    print()
    for row in rows:
        print(f"{row[0]:<{width}}  {row[1]:>8}  {row[2]:>9}  {row[3]:>8}  {row[4]:>12}  {row[5]}")
    print(f"\nin {found.folder}: {f'it would be built, because {found.stale}' if found.stale else 'up to date'}")
    if found.last_built:
        print(f"it was last built because {found.last_built}")
