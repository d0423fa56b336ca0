"""What is left to MindSpore's own ops: the kernels that the setting `unfused` names, and ops that kbuild refuses."""

import contextlib
import fnmatch
import json
from collections.abc import Sequence

from kbuild.description import DescriptionError, parse
from kbuild.description.layers import layers_of


def matching_globs(description: bytes, globs: Sequence[str]) -> list[str]:
    """Those that match its name, or a cell that any of its ops is in, by the cell's path or the end of that path."""
    names: set[str] = set()
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):  # the build will say what is wrong
        document = json.loads(description) if globs else {}
        names.add(str(document["op"]))
        names.update(name for layer in layers_of(document) for name in names_of_layer(layer))
    return [glob for glob in globs if any(fnmatch.fnmatchcase(name, glob) for name in names)]


def names_of_layer(layer: str) -> list[str]:
    """Each run of cells in its path."""
    cells = layer.split("/") if layer else []
    return ["/".join(cells[start:stop]) for stop in range(len(cells) + 1) for start in range(stop)]


def refused_ops(description: bytes) -> list[str]:
    """The types of op without which its cluster could be built. `Custom` is always a kernel of its own."""
    try:
        names = parse(description).refused_ops
    except DescriptionError as error:
        names = (error.op,)
    return [name for name in names if name.isidentifier() and name != "Custom"]
