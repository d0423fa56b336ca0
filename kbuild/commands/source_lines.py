"""Finds the lines of a model that a kernel's ops come from, in the graphs that MindSpore dumped under `--check`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kbuild.description import Description
from kbuild.framework.hook.kbuild_dumps import nodes_of, subgraphs_of
from kbuild.framework.hook.kbuild_steps import GRAPHS

_FRAME = re.compile(r"# In file (.+?):(\d+)(?:~\d+)?, [\d~]+/(.*?)/(?:<~~.*)?$", re.MULTILINE)
_STRUCTURE = ("MakeTuple", "TupleGetItem")
_LIBRARY = re.compile(r"/mindspore/(nn|ops|mint|common|graph|train|numpy|scipy|boost|experimental|_extends|amp\.py)\b")


class SourceLine(NamedTuple):
    file: str
    number: int
    text: str


def source_lines(folder: Path, kernel: Description, ops: Sequence[Any]) -> list[SourceLine]:
    """For some of its ops, each line once. A gradient has the line of its forward op."""
    if "composite_graph" not in kernel.document:
        return _of_plan(folder, ops)
    all_ops, heading = kernel.document["op_desc"], f"{kernel.document['composite_graph']}("
    for subgraph in (text for text in _subgraphs(folder, "graph_build*.ir") if text.startswith(heading)):
        nodes = [node for node in nodes_of(subgraph) if node.op not in _STRUCTURE]
        if [node.op for node in nodes] == [op["name"] for op in all_ops]:  # both are in one order
            lines = (_innermost(node.notes) for op, node in zip(all_ops, nodes) if op in ops)
            return list(dict.fromkeys(filter(None, lines)))
    return []


def _of_plan(folder: Path, ops: Sequence[Any]) -> list[SourceLine]:
    """A plan is made from the graph as the front end leaves it."""
    identities = {op.get("id") for op in ops}
    nodes = ((text.partition("(")[0], node) for text in _subgraphs(folder, "*validate*.ir") for node in nodes_of(text))
    lines = (_innermost(node.notes) for graph, node in nodes if f"{graph}:{node.name}" in identities)
    return list(dict.fromkeys(filter(None, lines)))


def _subgraphs(folder: Path, pattern: str) -> Iterator[str]:
    for path in folder.glob(f"{GRAPHS}/**/{pattern}"):
        yield from subgraphs_of(path.read_text(errors="replace"))


def _innermost(notes: str) -> SourceLine | None:
    """Of the calls that led to a node, the last outside MindSpore."""
    frames = [frame for frame in _FRAME.findall(notes) if not _LIBRARY.search(frame[0])]
    return SourceLine(frames[-1][0], int(frames[-1][1]), frames[-1][2].strip()) if frames else None
