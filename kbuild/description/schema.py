"""Says where a document breaks `schema.json`."""

import contextlib
import functools
import json
import reprlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jsonschema

from kbuild.description.errors import DescriptionError, MalformedError
from kbuild.description.json_reader import read_op, read_tensor

_READERS: dict[str, Callable[[Any, int], object]] = {"#/$defs/op": read_op, "#/$defs/tensor": read_tensor}


def _unless_sound(validator: Any, reference: str, instance: Any, schema: Any) -> Iterator[Any]:
    """The schema takes a hundred times as long as the reader, so it looks only at what that refuses."""
    if reference in _READERS:
        with contextlib.suppress(MalformedError, DescriptionError):
            _READERS[reference](instance, 0)
            return
    yield from jsonschema.Draft202012Validator.VALIDATORS["$ref"](validator, reference, instance, schema)


@functools.cache
def _validator() -> Any:
    draft = jsonschema.Draft202012Validator
    # The draft takes 3.0 for an integer; MindSpore does not.
    types = draft.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
    strict = jsonschema.validators.extend(draft, {"$ref": _unless_sound}, type_checker=types)  # type: ignore[no-untyped-call]
    return strict(json.loads(Path(__file__).with_name("schema.json").read_bytes()))


def first_violation(document: Any) -> DescriptionError | None:
    for error in _validator().iter_errors(document):
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.absolute_path)
        cause = error.message.replace(repr(error.instance), reprlib.repr(error.instance), 1)
        if error.validator == "maxItems":
            cause = f"has {len(error.instance)} dimensions; the limit is a rank of {error.validator_value}"
        return DescriptionError(place.removeprefix("."), cause)
    return None
