"""Runs the calls that wait on a tape: all of them for good, or just those that one tensor's value needs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from typing import Any

from .kbuild_callees import RECORDED, Role
from .kbuild_keys import NUMBER, OBJECT, constant_of
from .kbuild_tape import Entry, Tape
from .kbuild_tensors import Kind


class Mode(enum.Enum):
    FOR_GOOD = "as the program would have run them"
    ALL_KEPT = "the same, and no result is freed"
    PREVIEW = "changing nothing"


def catch_up(tape: Tape) -> None:
    """The deferred results become real ones, with their gradients' history."""
    changed = {slot: (x, x.array.copy()) for slot, x in tape.watched.items() if x.has_changed}
    values, tape.is_waiting, tape.previews = dict(tape.inputs), False, {}

    def resolved(slot: int, tensor: Any) -> Any:
        deferred = tape.tensor_at(slot)
        return tensor if deferred is None else tape.tensors.resolve(deferred, tensor)

    # What the program has written through an array is undone, and done again at its place among the calls.
    for slot, (watched, _) in changed.items():
        if slot in tape.inputs:
            watched.array[...] = watched.before
    start = 0
    for slot, (watched, after) in sorted(changed.items(), key=lambda pair: pair[1][0].calls):
        _replay(tape, tape.entries[start : watched.calls], values, resolved, Mode.ALL_KEPT)
        tape.tensors.wait()
        start, tape.tensors.array_of(values[slot])[...] = watched.calls, after
    _replay(tape, tape.entries[start:], values, resolved, Mode.FOR_GOOD)


def preview(tape: Tape, tensor: Any) -> Any:
    """A tensor with the value that this one will have. The tape's calls go on waiting."""
    slot = tape.slot_of(tensor)
    if slot is None or not tape.is_waiting:
        return tensor
    values = tape.inputs | tape.previews | {x: tape.tensors.copy_of(tape.inputs[x]) for x in tape.updated}
    _replay(tape, _needed_for(tape, slot), values, lambda slot, tensor: tensor, Mode.PREVIEW)
    tape.previews |= {x: value for x, value in values.items() if x not in tape.inputs}
    return values[slot]


def _needed_for(tape: Tape, slot: int) -> list[Entry]:
    """A gradient needs all the calls since it began, even those whose values are known."""
    needed, chosen, gradients = {slot}, [], 0
    for entry in reversed(tape.entries):
        callee, results = entry.step.key[0], tape.results_of(entry)
        gives_value = not needed.isdisjoint(x for x in results if x not in tape.previews)
        updates_value = callee.role is Role.UPDATE and not needed.isdisjoint(tape.written_by(entry))
        gradients += callee.name == "grad" and (gives_value or gradients > 0)
        if gradients or (callee.role in RECORDED and (gives_value or updates_value)):
            chosen.append(entry)
            needed.update(entry.step.operands)
        gradients -= gradients and callee.name == "set_grad_flag"
    return chosen[::-1]


def _replay(
    tape: Tape, entries: list[Entry], values: dict[int, Any], take: Callable[[int, Any], Any], mode: Mode
) -> None:
    """`take` gets each result and its slot, and gives the tensor that later calls are to use."""
    last_uses = {slot: entry for entry in entries for slot in entry.step.operands}
    for entry in entries:
        callee, keys, names = entry.step.key
        given = [_value(tape, key, values, entry) for key in keys]
        if callee.role is Role.IN_PLACE and mode is Mode.PREVIEW:
            given[0] = given[0].copy()
        count = len(given) - len(names)
        result = (Entry.call if mode is Mode.PREVIEW else tape.run)(
            entry, given[:count], dict(zip(names, given[count:]))
        )
        tensors = list(_new_results(entry.step.outline, result)) or given[: callee.role is Role.IN_PLACE]
        for slot, tensor in enumerate(tensors, entry.first_slot):
            values[slot] = take(slot, tensor)
        for slot in (*entry.step.operands, *tape.results_of(entry)) if mode is Mode.FOR_GOOD else ():
            if last_uses.get(slot, entry) is entry:
                values.pop(slot, None)


def _value(tape: Tape, key: Any, values: dict[int, Any], entry: Entry) -> Any:
    if type(key) is int:
        return values[key]
    kind, contents = key
    if kind in (tuple, list, dict, slice):
        items = [_value(tape, item, values, entry) for item in contents]
        return slice(*items) if kind is slice else kind(items)
    if kind is NUMBER or kind is OBJECT:
        return entry.number if kind is NUMBER else tape.objects[contents]
    return constant_of(key, tape.tensors)


def _new_results(outline: Any, result: Any) -> Iterator[Any]:
    if type(outline) is Kind:
        yield result
    elif type(outline) is tuple and outline[0] in (tuple, list):
        for part, item in zip(outline[1], result):
            yield from _new_results(part, item)
