"""Where in a model a description's ops come from."""

import posixpath
from typing import Any


def layer_of(op: Any) -> str:
    """The path of the op's cell, such as `Default/network-Net/head-Dense`. A gradient has that of its forward op.

    MindSpore gives none for an op that its expanders made.
    """
    place = op.get("ptr_address") if isinstance(op, dict) else None
    parts = place.split("/")[:-1] if isinstance(place, str) else []
    if "Default" not in parts:
        return ""
    return "/".join(
        part for part in parts[parts.index("Default") :] if not part.startswith(("Grad_", "Expand", "expand_"))
    )


def layers_of(document: dict[str, Any]) -> list[str]:
    """Each once, in the order of the ops."""
    return list(filter(None, dict.fromkeys(map(layer_of, document["op_desc"]))))


def common_layer(document: dict[str, Any]) -> str:
    """The innermost cell that holds all those of the ops."""
    layers = layers_of(document)
    return posixpath.commonpath([layer for layer in layers if "/" in layer] or layers) if layers else ""
