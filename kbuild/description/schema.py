"""Says where a document breaks `schema.json`."""

import functools
import json
import reprlib
from pathlib import Path
from typing import Any

import jsonschema

from kbuild.description.errors import DescriptionError


@functools.cache
def _validator() -> Any:
    draft = jsonschema.Draft202012Validator
    # The draft takes 3.0 for an integer; MindSpore does not.
    types = draft.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
    strict = jsonschema.validators.extend(draft, type_checker=types)  # type: ignore[no-untyped-call]
    return strict(json.loads(Path(__file__).with_name("schema.json").read_bytes()))


def first_violation(document: Any) -> DescriptionError | None:
    for error in _validator().iter_errors(document):
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.absolute_path)
        cause = error.message.replace(repr(error.instance), reprlib.repr(error.instance), 1)
        return DescriptionError(place.removeprefix("."), cause)
    return None
