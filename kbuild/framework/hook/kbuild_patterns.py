"""Tapes that differ only in their sizes, as one pattern. From it grow the steps for sizes that were never seen.

A formula that fits a few tapes may be wrong for the next. Then the program's calls leave the steps that grew from it,
and run eagerly. The results' shapes are no guesses: the plan works them out.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import kbuild_sizes as sizing
from .kbuild_keys import SIZE, SIZE_TENSOR, VALUES
from .kbuild_patience import Trace
from .kbuild_plans import NoPlanError
from .kbuild_sizes import Formula
from .kbuild_tape import Step
from .kbuild_tensors import Kind

Path = Sequence[Step]


def shapes_of(path: Path) -> list[sizing.Shape]:
    """Of the inputs."""
    return [step.key.shape for step in path if type(step.key) is Kind]


class Pattern:
    def __init__(self, paths: Sequence[Path]) -> None:
        """Raises `NoPlanError`."""
        self._path, self._samples = paths[-1], sizing.general_shapes(list(map(shapes_of, paths)))
        self.shapes, self.sizes = self._samples[0], self._samples[1][-1]
        if len(set(map(len, paths))) > 1:
            raise NoPlanError("has other calls at other sizes")
        inputs = iter(self.shapes)
        self.keys: dict[Step, Any] = {}
        for steps in itertools.islice(zip(*paths), 1, None):
            key = steps[-1].key
            is_input = all(type(step.key) is Kind and step.key[1:] == key[1:] for step in steps)
            self.keys[steps[-1]] = next(inputs) if is_input else self._general([step.key for step in steps])
        self.compiled: Any = None

    def _general(self, keys: list[Any]) -> Any:
        """One key that stands for them all."""
        first = keys[0]
        if all(key == first for key in keys):
            return first
        if all(type(key) is tuple and len(key) == len(first) for key in keys):
            if first[0] is int and all(key[0] is int for key in keys):
                return SIZE, self._formula([key[1] for key in keys])
            if first[0] is VALUES and all(key[0] is VALUES and key[1][1:] == first[1][1:] for key in keys):
                (_, dtype, shape), values = first[1], [np.frombuffer(*key[1][:2]).tolist() for key in keys]
                if not shape and "int" in dtype:
                    return SIZE_TENSOR, (self._formula([value for (value,) in values]), dtype)
            elif first[0] is not float:
                return tuple(self._general(list(parts)) for parts in zip(*keys))
        raise NoPlanError("has other calls at other sizes")

    def _formula(self, values: list[int]) -> Formula:
        if not (formula := sizing.formula_for(values, self._samples[1])):
            raise NoPlanError("has a number that follows its sizes in no simple way")
        return formula

    def plant(self, compiled: Any) -> None:
        """From now on the steps grow as they are needed."""
        self.compiled, position = compiled, 1
        while not any(isinstance(extent, Formula) for extent in self._input_at(position)):
            position += 1
        if any(self.keys[step] != step.key for step in self._path[1:position] if type(step.key) is not Kind):
            raise NoPlanError("uses a size before it meets a tensor of that size")
        for step in self._path[:position]:
            step.is_hot = True
        self._path[position - 1].patterns.append((self, position, {}))

    def _input_at(self, position: int) -> list[Any]:
        step = self._path[position]
        return self.keys[step] if type(step.key) is Kind else []

    def grow(self, parent: Step, position: int, known: Mapping[str, int], kind: Kind) -> int:
        """The steps from an input of that kind on, as far as the sizes so far tell them. Gives their number."""
        general, sizes = self._input_at(position), dict(known)
        if kind[1:] != self._path[position].key[1:] or len(kind.shape) != len(general):
            return 0
        for extent, size in zip(general, kind.shape):
            if isinstance(extent, Formula) and len(extent.names) == extent.factor == 1:
                sizes.setdefault(extent.names[0], size)
        if not self.compiled.allows(sizes):
            return 0
        slot = sum(1 if type(step.key) is Kind else step.results for step in self._path[1:position])
        for number, model in enumerate(self._path[position:]):
            try:
                key, outline = self._at(model, sizes, slot)
            except KeyError:  # a later input brings that size
                parent.patterns += [(self, position + number, sizes)] * (number > 0)
                return number
            if not number and key != kind:
                return 0
            step = parent.children.setdefault(key, Step(key))
            if not step.is_hot:
                step.is_hot = step.is_grown = True
                step.outline, step.aliases = outline, model.aliases
                step.operands, step.results = model.operands, model.results
            parent, slot = step, slot + (1 if type(key) is Kind else model.results)
        trace = parent.trace = parent.trace or Trace()
        if not trace.compiled and not trace.refusal:
            trace.compiled, trace.checks = self.compiled.at(sizes), 1
        return len(self._path) - position

    def _at(self, model: Step, sizes: Mapping[str, int], slot: int) -> tuple[Any, Any]:
        """Its key and its outline. Raises `KeyError` for want of a size."""
        if type(model.key) is Kind:
            shape = tuple(x.at(sizes) if isinstance(x, Formula) else x for x in self.keys[model])
            return model.key._replace(shape=shape), None
        slots = itertools.count(slot)

        def outline_of(outline: Any) -> Any:
            if type(outline) is Kind:
                return outline._replace(shape=self.compiled.shape_of(next(slots), sizes))
            is_sequence = type(outline) is tuple and outline[0] in (tuple, list)
            return (outline[0], tuple(map(outline_of, outline[1]))) if is_sequence else outline

        return _key_at(self.keys[model], sizes), outline_of(model.outline)


def _key_at(key: Any, sizes: Mapping[str, int]) -> Any:
    if type(key) is not tuple or not key:
        return key
    if key[0] is SIZE:
        return int, key[1].at(sizes)
    if key[0] is SIZE_TENSOR:
        return VALUES, (np.array(key[1][0].at(sizes), key[1][1]).tobytes(), key[1][1], ())
    return tuple(_key_at(part, sizes) for part in key)
