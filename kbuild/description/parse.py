"""From the bytes of an `.info` file to a checked `Description`."""

import json
from typing import Any, NamedTuple

from kbuild.description import canonical
from kbuild.description.errors import DescriptionError, MalformedError
from kbuild.description.graph import Graph
from kbuild.description.json_reader import field
from kbuild.description.layers import common_layer
from kbuild.description.translate import Translation

MAX_BYTES = 128 << 20
MAX_NESTING = 64
MAX_OPS = 100_000
MAX_NAME_BYTES = 250  # with ".json", the 255 bytes of a file's name
DYNAMIC_ATTRIBUTES = ("input_is_dynamic_shape", "output_is_dynamic_shape")
TOO_LARGE_FOR_MEMORY = "does not fit in the memory that this process may use"


class Description(NamedTuple):
    name: str
    process: str  # cpu, cuda or aicore
    document: dict[str, Any]  # the JSON as read; never changed
    digest: str  # of all that can change the kernel
    dynamic: bool  # some dimension or rank is unknown
    graph: Graph | None  # None if some op has no form in primitives
    unsupported: str  # then the op's place and the cause
    refused_ops: tuple[str, ...] = ()  # and the names of all such ops

    @property
    def target_info(self) -> dict[str, Any]:
        return self.document.get("target_info") or {}

    @property
    def is_called_with_sizes(self) -> bool:
        """MindSpore also makes its dynamic call where it has worked out every unknown size itself."""
        attributes = (attribute for op in self.document["op_desc"] for attribute in op.get("attr") or ())
        return self.dynamic or any(x["name"] in DYNAMIC_ATTRIBUTES and x.get("value") for x in attributes)

    @property
    def layer(self) -> str:
        """The layer of the model that the kernel comes from, or an empty string."""
        return common_layer(self.document)


def parse(data: bytes) -> Description:
    """Raises `DescriptionError` for anything that is not a sound description."""
    try:
        return _parse(data)
    except MemoryError:
        pass  # the error would keep what was built so far
    raise DescriptionError("", TOO_LARGE_FOR_MEMORY)


def _parse(data: bytes) -> Description:
    document = _load(data)
    name = None
    try:
        name = _usable_name(field(document, "op", str))
        return _describe(name, document)
    except MalformedError:
        from kbuild.description.schema import first_violation

        error = first_violation(document) or DescriptionError("", "does not follow the schema of a description")
    except DescriptionError as raised:
        error = raised
    error.kernel = name
    raise error


def _describe(name: str, document: dict[str, Any]) -> Description:
    process, version = document.get("process"), document.get("version", 0)
    if process not in ("cpu", "cuda", "aicore") or type(version) is not int or not 0 <= version <= 2:
        raise MalformedError
    target = document.get("target_info")
    if target is not None and (type(target) is not dict or type(target.get("arch", "")) is not str):
        raise MalformedError
    listed = field(document, "op_desc", list)
    if len(listed) > MAX_OPS:
        raise DescriptionError("op_desc", f"has {len(listed):,} ops; the limit is {MAX_OPS:,}")
    translation = Translation.of(document)
    graph = translation.run()
    digest = canonical.digest(document)
    refused = tuple(dict.fromkeys(translation.refused_ops))
    return Description(name, process, document, digest, translation.dynamic, graph, translation.unsupported, refused)


def _load(data: bytes) -> Any:
    if len(data) > MAX_BYTES:
        raise DescriptionError("", f"is larger than the limit of {MAX_BYTES >> 20} MiB")
    too_deep = f"is nested deeper than the limit of {MAX_NESTING} levels"
    try:
        document = json.loads(data)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise DescriptionError("", "is empty") from None
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise DescriptionError(f"line {error.lineno}, column {error.colno}", f"is not JSON: {cause}") from None
    except UnicodeDecodeError as error:
        raise DescriptionError(f"byte {error.start}", f"is not {error.encoding} text; save it as UTF-8") from None
    except ValueError:
        raise DescriptionError("", "holds a number with thousands of digits") from None
    except RecursionError:
        raise DescriptionError("", too_deep) from None
    level = [document] if type(document) in (dict, list) else []
    for _ in range(MAX_NESTING):
        if not level:
            break
        level = [
            child
            for node in level
            for child in (node.values() if type(node) is dict else node)
            if type(child) is dict or type(child) is list
        ]
    if level:
        raise DescriptionError("", too_deep)
    return document


def _usable_name(name: str) -> str:
    """The name becomes a file's name and a symbol."""
    shown = repr(name if len(name) <= 60 else name[:57] + "...")
    if name in ("", ".", "..") or "/" in name or "\\" in name:
        raise DescriptionError("op", f"{shown} is not a file name; a kernel's name cannot be empty or a path")
    if not name.isprintable():
        raise DescriptionError("op", f"{shown} holds a character that cannot be printed")
    length = len(name.encode())
    if length > MAX_NAME_BYTES:
        raise DescriptionError("op", f"{shown} is too long for a file name: {length} bytes, over {MAX_NAME_BYTES}")
    return name
