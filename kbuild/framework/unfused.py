"""The setting `unfused`: kernels that the user wants left to MindSpore's own ops."""

import contextlib
import fnmatch
import json
from collections.abc import Sequence

from kbuild.description.layers import layers_of


def matching_globs(description: bytes, globs: Sequence[str]) -> list[str]:
    """Those that match its name, or a cell that any of its ops is in, by the cell's path or the end of that path."""
    names: set[str] = set()
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):  # the build will say what is wrong
        document = json.loads(description) if globs else {}
        names.add(str(document["op"]))
        for cells in (layer.split("/") for layer in layers_of(document)):
            names.update("/".join(cells[start:stop]) for stop in range(len(cells) + 1) for start in range(stop))
    return [glob for glob in globs if any(fnmatch.fnmatchcase(name, glob) for name in names)]
