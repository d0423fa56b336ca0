"""The entries that tell the graph engine of each `Fused_x<inputs>_y<outputs>`."""

import itertools
import json
from collections.abc import Iterable
from typing import Any

from kbuild.description import Description

Arity = tuple[int, int]  # inputs, outputs
STANDARD_ARITIES = tuple(itertools.product(range(1, 8), range(1, 6)))


def arity_of(description: Description) -> Arity:
    return len(description.document["input_desc"] or ()), len(description.document["output_desc"])


def with_registrations(existing: bytes | None, arities: Iterable[Arity]) -> bytes:
    """The file's new text, which is the old one if it lacks nothing. Raises `ValueError` if the old one is broken."""
    present = {} if existing is None else _entries(existing)
    wanted = {f"Fused_x{inputs}_y{outputs}": _entry(inputs, outputs) for inputs, outputs in arities}
    if existing is not None and wanted.keys() <= present.keys():
        return existing
    return json.dumps(wanted | present, indent=4).encode()


def _entry(inputs: int, outputs: int) -> dict[str, dict[str, str]]:
    tensors = {
        f"{side}{position}": {"name": f"{letter}{position}", "paramType": "required", "shape": "all"}
        for side, letter, count in (("input", "x", inputs), ("output", "y", outputs))
        for position in range(count)
    }
    return {
        "attr": {"list": "info_path"},
        "attr_info_path": {"paramType": "required", "type": "str", "value": "all"},
        "opFile": {"value": "custom"},
        "opInterface": {"value": "custom_train"},
        "dynamicFormat": {"flag": "true"},
        **tensors,
    }


def _entries(text: bytes) -> dict[str, Any]:
    try:
        entries = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno}: is not JSON: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start}: is not {error.encoding} text; save it as UTF-8") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    if not isinstance(entries, dict):
        raise ValueError("is not a JSON object of ops")
    return entries


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"has two different entries for {key!r}, and writing it again would lose one")
    return found
