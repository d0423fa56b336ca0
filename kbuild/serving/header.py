"""Writes the C header through which a program with no Python loads and runs a built model."""

import ctypes
import re
import string
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

from kbuild.framework.hook.kbuild_runtime import State
from kbuild.runtime import model_format

_C_TYPES = {"float16": "uint16_t", "float32": "float", "float64": "double", "bool": "uint8_t"}


def header_of(name: str, facts: Mapping[str, Any], weights: bytes) -> str:
    """`facts` is the model's `.json`."""
    model, (index, start) = facts["model"], model_format.index_of(weights)
    inputs, outputs, sizes = model["inputs"], model["outputs"], list(model["sizes"])
    spans = [(*index[x["name"]]["data_offsets"], x["isState"]) for x in model["weights"]]
    parameters = [f"int64_t {size}" for size in sizes]
    parameters += [f"const {_c_type(x)} *input{n}" for n, x in enumerate(inputs)]
    parameters += [f"{_c_type(x)} *output{n}" for n, x in enumerate(outputs)]
    first_output = 1 + len(inputs) + len(spans)
    places = {f"input{n}": (1 + n, x) for n, x in enumerate(inputs)}
    places |= {f"output{n}": (first_output + n, x) for n, x in enumerate(outputs)}
    prefix = re.sub(r"^(?=\d)|[^A-Za-z0-9_]", "_", name)
    return string.Template(resources.files(__package__).joinpath("model.h.in").read_text()).substitute(
        prefix=prefix,
        guard=f"KBUILD_{prefix.upper()}_H",
        tensors="\n".join(f" *   {key}: {_described(x)}" for key, (_, x) in places.items()),
        parameters=", ".join(parameters),
        checks="\n".join(_checks(prefix, model["sizes"])),
        arguments="\n".join(line for key, place in places.items() for line in _argument(key, *place)),
        weights=", ".join(f"{{{start + first}, {stop - first}, {int(is_state)}}}" for first, stop, is_state in spans),
        weight_count=len(spans),
        first_weight=1 + len(inputs),
        tensor_count=len(places) + len(spans),
        weights_bytes=len(weights),
        digest=_text(model["weightsDigest"]),
        digest_at=weights.index(model["weightsDigest"].encode(), 0, start),
        flags="".join(f"{_text(f' {flag} ')}, " for flag in model_format.flags_needed(facts["target"])),
        library=_text(f"{name}.so"),
        weights_file=_text(model["weightsFile"]),
        runtime_file=_text(model["runtimeFile"]),
        checked=_text(f"{name}_checked"),
        kernel=_text(f"{name}_kernel"),
        mark=_text(model["mark"]),
        table=_text(model_format.TABLE),
        **{f"{field}_word": getattr(State, field).offset // ctypes.sizeof(ctypes.c_void_p) for field in _STATE_WORDS},
    )


_STATE_WORDS = ("launch", "allocate", "release", "create_thread", "clock_gettime", "threads")


def _c_type(stated: Mapping[str, Any]) -> str:
    return _C_TYPES.get(stated["dtype"], f"{stated['dtype']}_t")


def _text(text: str) -> str:
    """A C string. Users' names may hold anything."""
    return '"' + "".join(chr(x) if re.fullmatch(r"[\w .]", chr(x), re.A) else f"\\{x:03o}" for x in text.encode()) + '"'


def _described(stated: Mapping[str, Any]) -> str:
    name = f"{_text(stated['name'])}, " if "name" in stated else ""
    return f"{name}{stated['dtype']} [{', '.join(map(str, stated['shape']))}]"


def _checks(prefix: str, sizes: Mapping[str, Any]) -> Iterator[str]:
    for size, (least, greatest) in sizes.items():
        allowed = f"from {least} to {greatest}" if greatest else f"at least {least}"
        yield f"    if ({size} < {least}{f' || {size} > {greatest}' * bool(greatest)})"
        yield f'        return {prefix}_fail_("a size is out of range", "{size} must be {allowed}");'


def _argument(name: str, position: int, stated: Mapping[str, Any]) -> Iterator[str]:
    yield f"    int64_t {name}_shape[] = {{{', '.join(map(str, (0, *stated['shape'])))}}};"
    yield f"    arguments[{position}] = (void *){name}, sizes[{position - 1}] = {name}_shape;"
