"""Keeps the steps of each compiled trace in the kernel folder, so that a later run need not first run its ops."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .kbuild_tape import StoredStep, Tape
from .kbuild_tensors import Kind

_MOST_LOADED = 32  # the latest ones
_PLAIN = {kind.__name__: kind for kind in (int, float, bool, str, type(None))}


class StoredSteps:
    def __init__(self, package: Any, folder: Path, context: str) -> None:
        """`context` has all else that decides what a call gives, such as MindSpore's release."""
        self._folder, self._context = folder, context
        numbers = (*package.dtype.number_type, package.bool_)
        self._dtypes = {str(x): x for x in (*numbers, *map(package.dtype.TensorType, numbers))}

    def save(self, tape: Tape, outputs: Collection[int], digest: str) -> None:
        """`digest` is that of the trace's graph."""
        with contextlib.suppress(OSError, KeyError):  # the folder may be read-only, or a call give an odd type
            steps = [[repr(x.key), self._as_json(x.outline), x.operands, x.results, x.aliases] for x in tape.path]
            document = {"context": self._context, "outputs": sorted(outputs), "steps": steps}
            (partial := self._folder / f"{digest}.{os.getpid()}").write_text(json.dumps(document))
            partial.replace(self._folder / f"{digest}.json")

    def load(self) -> dict[str, StoredStep]:
        """The roots, by their keys' text."""
        roots: dict[str, StoredStep] = {}
        with contextlib.suppress(OSError):
            for path in sorted(self._folder.glob("*.json"), key=os.path.getmtime)[-_MOST_LOADED:]:
                with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                    self._add(json.loads(path.read_bytes()), path.stem, roots)
        return roots

    def _add(self, document: dict[str, Any], digest: str, children: dict[str, StoredStep]) -> None:
        if document["context"] != self._context:
            return
        for text, outline, operands, results, aliases in document["steps"]:
            if text not in children:
                children[text] = StoredStep(
                    self._outline(outline), operands, results, list(map(tuple, aliases)), {}, []
                )
            children, endings = children[text].children, children[text].endings
        endings.append((frozenset(document["outputs"]), digest))

    def _as_json(self, outline: Any) -> Any:
        if outline is None or type(outline) is int:
            return outline
        if type(outline) is Kind:
            return ["tensor", [outline.shape, self._name_of(outline.dtype)]]
        kind, contents = outline
        if kind in (tuple, list):
            return [kind.__name__, list(map(self._as_json, contents))]
        return [kind.__name__, contents] if kind in _PLAIN.values() else ["dtype", self._name_of(contents)]

    def _name_of(self, dtype: Any) -> str:
        """Raises `KeyError` unless the name leads back to it."""
        if type(self._dtypes[str(dtype)]) is not type(dtype):
            raise KeyError(dtype)
        return str(dtype)

    def _outline(self, written: Any) -> Any:
        if type(written) is not list:
            return written
        name, contents = written
        if name == "tensor":
            return Kind(tuple(contents[0]), self._dtypes[contents[1]])
        if name in ("tuple", "list"):
            return tuple if name == "tuple" else list, tuple(map(self._outline, contents))
        return (type(self._dtypes[contents]), self._dtypes[contents]) if name == "dtype" else (_PLAIN[name], contents)
