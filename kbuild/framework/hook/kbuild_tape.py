"""Records the calls of an eager program. On a path that leads to a compiled trace, the calls wait and may never run.

Every tensor on a tape has a numbered slot. The keys of all tapes' calls form a tree, whose steps remember what each
call gave.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .kbuild_callees import Callee, Role
from .kbuild_keys import DTYPE, NUMBER, OBJECT, PLAIN, VALUES, slots_in
from .kbuild_tensors import Kind, Tensors

_MOST_SIZES = 16


class UnrecordableError(Exception):
    """An operand is something that a key cannot hold."""


class StoredStep(NamedTuple):
    """What an earlier run knew of a step that leads to a compiled trace."""

    outline: Any
    operands: list[int]
    results: int
    aliases: list[tuple[int, int]]
    children: dict[str, StoredStep]  # by the `repr` of their keys
    endings: list[tuple[frozenset[int], str]]  # of each trace that ends here: its outputs, and its graph's digest


class Step:
    """A call or a new input, after all the steps that lead to it."""

    __slots__ = (
        "aliases",
        "children",
        "is_grown",
        "is_hot",
        "key",
        "operands",
        "outline",
        "patterns",
        "patterns_tried",
        "results",
        "stored",
        "trace",
    )

    def __init__(self, key: Any) -> None:
        self.key, self.is_hot = key, False  # whether a compiled trace goes through it
        self.patterns: list[tuple[Any, int, dict[str, int]]] = []  # that can grow on from here, with the sizes so far
        self.is_grown, self.patterns_tried = False, 0  # how many of its parent's patterns
        self.operands: list[int] = []
        self.results = 0  # how many new slots it fills
        self.children: dict[Any, Step] = {}
        self.outline: Any = None  # of the result: a `Kind` for each new tensor, and otherwise as in a key
        self.aliases: list[tuple[int, int]] = []  # a result's slot, and an earlier one whose memory it shares
        self.trace: Any = None  # what the tracer knows of the tapes that ended here
        self.stored: StoredStep | None = None

    def recall(self, stored: StoredStep | None) -> None:
        if stored:
            self.stored, self.is_hot = stored, True
            self.outline, self.operands, self.results, self.aliases = stored[:4]


class Entry(NamedTuple):
    step: Step
    function: Callable[..., Any]
    receiver: Any  # the primitive, which is passed before the operands; None for a tensor's method
    number: Any  # what `NUMBER` stands for
    first_slot: int  # of its results

    def call(self, operands: Any, keywords: dict[str, Any]) -> Any:
        return called(self.function, self.receiver, operands, keywords)


class Watched(NamedTuple):
    """An array over a tensor's memory, and what it held after so many of the tape's calls."""

    array: Any
    before: Any
    calls: int

    @property
    def has_changed(self) -> bool:
        return bool(self.array.tobytes() != self.before.tobytes())


def called(function: Any, receiver: Any, operands: Any, keywords: dict[str, Any]) -> Any:
    return function(*operands, **keywords) if receiver is None else function(receiver, *operands, **keywords)


class Tape:
    def __init__(self, root: Step, tensors: Tensors, catch_up: Callable[[Tape], None]) -> None:
        self.tensors, self._catch_up, self.path, self.is_waiting = tensors, catch_up, [root], root.is_hot
        self.previews: dict[int, Any] = {}  # the values that were worked out ahead, by slot
        self.watched: dict[int, Watched] = {}  # by slot
        self.entries: list[Entry] = []
        self.kinds: list[Kind] = []  # by slot
        self.inputs: dict[int, Any] = {}
        self.objects: list[Any] = []  # what a gradient is given beside tensors
        self.updated: dict[int, Any] = {}  # the inputs that an op may write, with their first values once it has run
        self.new_steps, self.flaw = 0, ""  # why it cannot be compiled; it completes "The trace ..."
        self._references: list[Any] = []  # weak ones, by slot
        self._slots: dict[int, int] = {}  # by the tensor's `id`, which a dead one may have passed on
        self._ordinals: dict[Any, int] = {}

    def slot_of(self, tensor: Any) -> int | None:
        slot = self._slots.get(id(tensor))
        return slot if slot is not None and self._references[slot]() is tensor else None

    def tensor_at(self, slot: int) -> Any:
        """None if the program has dropped it."""
        return self._references[slot]()

    def results_of(self, entry: Entry) -> range:
        return range(entry.first_slot, entry.first_slot + entry.step.results)

    def watch(self, lent: dict[int, Any]) -> None:
        """The program has read a value, so it may now safely write into these arrays, or those behind its inputs."""
        given = {slot: self.tensors.array_of(x) for slot, x in self.inputs.items() if not self.kinds[slot].is_parameter}
        for slot, array in (given | lent).items():
            if slot not in self.watched or not self.watched[slot].has_changed:
                self.watched[slot] = Watched(array, array.copy(), len(self.entries))

    def has_changed_arrays(self) -> bool:
        return any(x.has_changed for x in self.watched.values())

    def is_result(self, tensor: Any) -> bool:
        slot = self.slot_of(tensor)
        return slot is not None and slot not in self.inputs

    def note_other_threads_use(self, tensors: Iterable[Any]) -> None:
        if any(self.slot_of(x) is not None or self.tensors.is_parameter(x) for x in tensors):
            self.flaw = "shares its tensors with another thread's ops"

    def written_by(self, entry: Entry) -> list[int]:
        """The slots that it may write."""
        callee, operands = entry.step.key[0], entry.step.operands
        if callee.role is not Role.UPDATE:
            return operands[: callee.role is Role.IN_PLACE]
        return operands[3:5] if callee.name == "BatchNorm" else [x for x in operands if self.kinds[x].is_parameter]

    def live_results(self) -> dict[int, Any]:
        """The tensors that the program still holds, by slot."""
        found = ((slot, reference()) for slot, reference in enumerate(self._references))
        return {slot: tensor for slot, tensor in found if tensor is not None and slot not in self.inputs}

    def record(self, callee: Callee, function: Any, receiver: Any, operands: Any, keywords: dict[str, Any]) -> Any:
        """Gives the call's result. Raises `UnrecordableError` before it has run anything of the call."""
        given, number = (*operands, *keywords.values()) if keywords else operands, None
        if callee.role is Role.GRADIENT:
            keys = list(map(self._loose_key, given))
        elif callee.size_positions:
            keys = [self._size_key(x) if n in callee.size_positions else self._key(x) for n, x in enumerate(given)]
        else:
            keys = list(map(self._key, given))
        if callee.symbol and len(keys) == len(operands) == 2:
            position = type(keys[0]) is int
            if self._is_number(given[position], keys[not position]):
                keys[position], number = (NUMBER, type(given[position])), given[position]
        if self.is_waiting and callee.name == "__getitem__" and (keys[1],) == _just_past(self.kinds[keys[0]]):
            raise IndexError(f"index {given[1]} is out of bounds for dimension 0 with size {given[1]}")
        step = self._step((callee, tuple(keys), tuple(keywords)))
        if is_new := step.outline is None:
            step.operands = list(slots_in((tuple, keys)))
        entry = Entry(step, function, receiver, number, len(self.kinds))
        if callee.role is Role.UPDATE:
            self.updated.update({slot: None for slot in self.written_by(entry) if slot not in self.updated})
        if self.is_waiting:
            result = self._deferred(step.outline)
        else:
            result = self.run(entry, operands, keywords)
            self._take(entry, given, result)
        if callee.role is Role.IN_PLACE and entry.first_slot == len(self.kinds):
            self._references[keys[0]] = _nothing  # the same tensor now stands for a new value
            self._add(given[0], self.kinds[keys[0]])
        if is_new:
            step.results = len(self.kinds) - entry.first_slot
        self.path.append(step)
        self.entries.append(entry)
        return result

    def _is_number(self, value: Any, other_key: Any) -> bool:
        """Whether it can be an input of the graph, so that a new value needs no new compile."""
        is_number = isinstance(value, (float, np.floating)) or (type(value) is int and abs(value) < 2**63)
        return is_number and type(other_key) is int and self.kinds[other_key].dtype == self.tensors.float32

    def _step(self, key: Any) -> Step:
        parent, children = self.path[-1], self.path[-1].children
        if (step := children.get(key)) is None:
            step = children[key] = Step(key)
            step.recall(parent.stored and parent.stored.children.get(repr(key)))
            self.new_steps += 1
        if step.patterns_tried < len(parent.patterns) and type(key) is Kind:
            untried, step.patterns_tried = parent.patterns[step.patterns_tried :], len(parent.patterns)
            self.new_steps += sum(pattern.grow(parent, *place, key) for pattern, *place in untried)
        if self.is_waiting and not step.is_hot:
            self._catch_up(self)
        return step

    def _key(self, x: Any) -> Any:
        kind = type(x)
        if kind in PLAIN:
            return kind, x
        if isinstance(x, self.tensors.base):
            slot = self._slots.get(id(x))
            return slot if slot is not None and self._references[slot]() is x else self._new_input(x)
        if kind is tuple or kind is list:
            return kind, tuple(map(self._key, x))
        if kind is float:
            return kind, repr(x)  # which tells the two zeros apart, and finds a NaN equal
        if kind is slice:
            return kind, (self._key(x.start), self._key(x.stop), self._key(x.step))
        if isinstance(x, self.tensors.dtype_class):
            return DTYPE, x
        if isinstance(x, (np.integer, np.floating)):
            return kind, x.tobytes()
        raise UnrecordableError(f"is given a {kind.__name__}")

    def _size_key(self, x: Any) -> Any:
        is_given = isinstance(x, self.tensors.base) and not self.is_result(x) and not self.tensors.is_parameter(x)
        if is_given and x.size <= _MOST_SIZES and self.slot_of(x) not in self.updated:
            array = self.tensors.array_of(x)
            return VALUES, (array.tobytes(), array.dtype.name, array.shape)
        return self._key(x)

    def _loose_key(self, x: Any) -> Any:
        """A gradient only looks for tensors in its arguments, and asks whether it has seen the rest before."""
        if isinstance(x, self.tensors.base):
            return self._key(x)
        if isinstance(x, (tuple, list)):
            return list if isinstance(x, list) else tuple, tuple(map(self._loose_key, x))
        if isinstance(x, dict):
            return dict, tuple(map(self._loose_key, x.items()))
        identity = (type(x), x) if isinstance(x, (int, float, str)) else id(x)
        if identity not in self._ordinals:
            self._ordinals[identity] = len(self.objects)
            self.objects.append(x)
        return OBJECT, self._ordinals[identity]

    def _new_input(self, tensor: Any) -> int:
        if not (kind := self.tensors.kind_of_input(tensor)):
            raise UnrecordableError("is given a tensor that has a hook, a class of its own or no value yet")
        self.path.append(self._step(kind))
        self.inputs[len(self.kinds)] = tensor
        return self._add(tensor, kind)

    def _add(self, tensor: Any, kind: Kind) -> int:
        slot = self._slots[id(tensor)] = len(self.kinds)
        self.kinds.append(kind)
        self._references.append(weakref.ref(tensor))
        return slot

    def _deferred(self, outline: Any) -> Any:
        if type(outline) is Kind:
            tensor, reference = self.tensors.deferred(outline)
            self._slots[id(tensor)] = len(self.kinds)
            self.kinds.append(outline)
            self._references.append(reference)
            return tensor
        if type(outline) is int:
            if (tensor := self._references[outline]()) is None:  # the program has dropped it, and now gets it back
                tensor, self._references[outline] = self.tensors.deferred(self.kinds[outline])
                self._slots[id(tensor)] = outline
            return tensor
        return outline[0](map(self._deferred, outline[1])) if outline[0] in (tuple, list) else outline[1]

    def run(self, entry: Entry, operands: Any, keywords: dict[str, Any]) -> Any:
        for slot in self.written_by(entry) if entry.step.key[0].role is Role.UPDATE else ():
            if self.updated[slot] is None:
                self.updated[slot] = self.tensors.array_of(self.inputs[slot]).copy()
        return entry.call(operands, keywords)

    def _take(self, entry: Entry, given: Any, result: Any) -> None:
        """Gives slots to a real result."""
        step = entry.step
        if step.outline is not None:
            if not self._follows(step.outline, result):
                self.flaw = f"has {step.key[0].name}, which gives something else than tensors, or than before"
            return
        self.tensors.wait()  # to ask for the shape of a failed op's result would hang
        callee = step.key[0]
        is_told_by_key = callee.reads_only_kinds or not (entry.step.operands or entry.number is not None)
        is_plain = is_told_by_key or callee.role in (Role.GRADIENT, Role.IN_PLACE)
        step.outline = self._outline(result, "" if is_plain else callee.name)
        operands = () if callee.role is Role.GRADIENT else self.tensors.among(given)
        owners = {self.tensors.memory_of(x): slot for x in operands if (slot := self.slot_of(x)) is not None}
        for slot in range(entry.first_slot, len(self.kinds)) if callee.name != "check_run" else ():
            if (owner := owners.setdefault(self.tensors.memory_of(self.tensor_at(slot)), slot)) != slot:
                step.aliases.append((slot, owner))

    def _outline(self, x: Any, op: str) -> Any:
        """`op` names one that must give only tensors."""
        if isinstance(x, self.tensors.base):
            if (slot := self.slot_of(x)) is not None:
                return slot
            self._add(x, kind := Kind(x.shape, x.dtype))
            return kind
        if type(x) in (tuple, list):
            return type(x), tuple(self._outline(item, op) for item in x)
        if not op and (x is None or isinstance(x, (int, float, str, self.tensors.dtype_class))):
            return type(x), x
        self.flaw = f"has {op or 'an op'}, which gives something else than tensors"
        return object, None

    def _follows(self, outline: Any, x: Any) -> bool:
        """Shapes are not compared: a trace in which values decide one has no static graph, so it is never compiled."""
        if type(outline) is int:
            return self.slot_of(x) == outline
        if type(outline) is Kind:
            is_new = isinstance(x, self.tensors.base) and self.slot_of(x) is None
            return is_new and self._add(x, outline) >= 0
        if outline[0] in (tuple, list):
            return type(x) is outline[0] and len(x) == len(outline[1]) and all(map(self._follows, outline[1], x))
        return type(x) is outline[0] and bool(x == outline[1])


def _just_past(kind: Kind) -> tuple[Any, ...]:
    """The key of the index that ends a `for` over such a tensor, if it has an axis."""
    return tuple((int, extent) for extent in kind.shape[:1])


def _nothing() -> None:
    return None
