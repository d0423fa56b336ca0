"""The part of a description that can change its kernel, as a digest."""

import hashlib
import json
from typing import Any

_PROVENANCE = frozenset({"id", "composite_graph", "node_name", "op_full_name", "ptr_address"})
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def digest(document: dict[str, Any]) -> str:
    """Equal for descriptions that differ only in spacing, the order of keys and attributes, or provenance."""
    canonical = _without_provenance(document)
    canonical["op_desc"] = [_canonical_op(op) for op in document["op_desc"]]
    return hashlib.sha256(_encode(canonical).encode()).hexdigest()


def _without_provenance(written: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in written.items() if key not in _PROVENANCE}


def _canonical_op(written: dict[str, Any]) -> dict[str, Any]:
    op = _without_provenance(written)
    op["attr"] = sorted(op.get("attr") or (), key=lambda attr: attr["name"])
    if op["name"] == "Reshape" and op["input_desc"]:
        # The shape operand may be uninitialised memory, different in every run. The declared output decides.
        op["input_desc"] = op["input_desc"][:1]
    return op
