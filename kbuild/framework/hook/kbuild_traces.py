"""A compiled trace: the plan that stands for a tape's calls, once it has given the same results as they did."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import kbuild_sizes as sizing
from .kbuild_callees import Role
from .kbuild_closeness import gap_and_size
from .kbuild_patterns import Pattern
from .kbuild_plans import NoPlanError, Plan, Plans
from .kbuild_source import FUNCTION, Source, source_of, twins_of
from .kbuild_tape import Tape
from .kbuild_tensors import Tensors

VERSION = 1
FOLDER = ".kbuild/traces"  # in the kernel folder
# Of a tensor's norm. A value that rounding tips over a ReLU's edge changes a gradient by far more than rounding does.
_CLOSENESS, _GRADIENT_CLOSENESS, _SHORT_CLOSENESS = 1e-3, 2e-2, 5e-2  # the last where there are 16-bit floats
_NOISE = 1e-3  # times the closeness and the largest result's size: a gradient that should be 0 is only rounding
_OWN_VARIABLES = ("MS_DEV_GRAPH_KERNEL_FLAGS", "MS_DEV_DUMP_IR_PASSES")


def context_of(package: Any) -> str:
    """What decides a trace's graph beside its calls."""
    variables = sorted(x for x in os.environ.items() if x[0].startswith("MS_DEV_") and x[0] not in _OWN_VARIABLES)
    return repr((VERSION, package.__version__, variables))


class CompiledTrace:
    def __init__(
        self,
        tape: Tape,
        outputs: Collection[int],
        plans: Plans,
        tensors: Tensors,
        folder: str,
        unwanted: Sequence[str],
        pattern: Pattern | None,
    ) -> None:
        """With a pattern it is for any sizes, and at first for the tape's. Raises `NoPlanError`."""
        self._plans, self._tensors, mindspore = plans, tensors, plans.mindspore
        self.digest = ""  # of all that decides its graph
        source = source_of(tape, outputs, mindspore.package, pattern.keys if pattern else None)
        self._inputs, self.outputs = source.inputs, frozenset(outputs)
        self._order, self._twins = source.outputs, twins_of(tape)
        roles = [entry.step.key[0].role for entry in tape.entries]
        self._numbered = [number for number, entry in enumerate(tape.entries) if entry.number is not None]
        self._settings = [number for number, role in enumerate(roles) if role is Role.SETTING]
        self._numbers = np.zeros(len(self._numbered), np.float32)
        self._scalars = [tensors.over(self._numbers[n : n + 1].reshape(())) for n in range(len(self._numbered))]
        if pattern and tape.updated:
            raise NoPlanError("updates a parameter")
        shapes = [
            *(pattern.shapes if pattern else (tape.kinds[x].shape for x in source.inputs)),
            *[()] * len(self._numbered),
        ]
        mindir, plan = self._mindir(tape, source, shapes, folder), None
        if pattern:
            self._sized = plans.load_sized(mindir, folder, unwanted, shapes, pattern.sizes)
            trees = self._sized.document["functions"][0]["result"][-len(source.shaped) :]
            self._shapes = dict(zip(source.shaped, trees))
            if not self.allows(pattern.sizes):
                raise NoPlanError("takes other sizes as a graph")
            plan = self._sized.at(pattern.sizes, None)
        if not (plan := plan or plans.load(mindir, folder, unwanted)):
            raise NoPlanError("has no op that a kernel takes")
        self._inputs += [int(name[1:]) for name in plan.document["parameters"]]
        self._first_parameter = len(self._inputs) - len(plan.document["parameters"])
        if any(n < self._first_parameter + len(self._numbered) for n in plan.document["written"]):
            raise NoPlanError("writes other tensors as a graph than it does in eager mode")
        self._dropouts = [number for number, role in enumerate(roles) if role is Role.DROPOUT]
        self._plan: Plan = plan

    def allows(self, sizes: Mapping[str, int]) -> bool:
        return sizing.are_allowed(sizes, self._sized.document["sizes"])

    def shape_of(self, slot: int, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """Raises `KeyError` for want of a size."""
        return tuple(extent["value"] for extent in sizing.with_sizes(self._shapes[slot], sizes))

    def at(self, sizes: Mapping[str, int]) -> CompiledTrace:
        other = copy.copy(self)
        other._plan = self._sized.at(sizes, None)
        return other

    def _mindir(self, tape: Tape, source: Source, shapes: list[Any], folder: str) -> bytes:
        """A later run finds it in the kernel folder, by all that decides it."""
        mindspore = self._plans.mindspore
        kinds = list(
            zip(shapes, [*(tape.kinds[x].dtype for x in source.inputs), *[self._tensors.float32] * len(self._numbered)])
        )
        key = (
            context_of(mindspore.package),
            source.text,
            source.legend,
            kinds,
            [tape.kinds[x][:2] for x in tape.updated],
        )
        self.digest = hashlib.sha256(repr(key).encode()).hexdigest()
        path = Path(folder, FOLDER, f"{self.digest}.mindir")
        with contextlib.suppress(OSError):
            digest, mindir = (stored := path.read_bytes())[:32], stored[32:]
            if hashlib.sha256(mindir).digest() == digest:
                return mindir
        examples = [mindspore.example(*kind) for kind in kinds]
        for slot in tape.updated:  # only as a global is a parameter read anew after each write
            example = mindspore.example(*tape.kinds[slot][:2])
            source.names[f"v{slot}"] = mindspore.package.Parameter(example, f"v{slot}", requires_grad=False)
        try:
            mindir = mindspore.exported(source.text, source.names, FUNCTION, examples)
        except Exception as error:
            cause = next((line for line in str(error).splitlines() if line.strip() and line[0] != "-"), "")
            raise NoPlanError(f"does not compile as a graph: {cause[:160]}") from error
        with contextlib.suppress(OSError):  # the folder may be read-only
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(hashlib.sha256(mindir).digest() + mindir)
        return mindir

    def _results(self, tape: Tape, inputs: dict[int, Any]) -> dict[int, Any]:
        entries = tape.entries
        with np.errstate(over="ignore"):
            self._numbers[:] = [entries[number].number for number in self._numbered]
        for seeds, state in self._plan.generators:
            state[0] = entries[self._dropouts[seeds[0] - 1]].receiver[1]
        given = [inputs[slot] for slot in self._inputs]
        given[self._first_parameter : self._first_parameter] = self._scalars
        return dict(zip(self._order, self._plans.run(self._plan, tuple(given))))

    def run(self, tape: Tape, live: dict[int, Any]) -> None:
        """In place of the tape's waiting calls. Raises `UnfitError`, or `RuntimeError` where a kernel fails."""
        results, tensors, handed = self._results(tape, tape.inputs), self._tensors, set()
        for slot, deferred in live.items():
            if self._twins.get(slot) in live:
                result = live[self._twins[slot]]
            else:
                result = tensors.copy_of(results[slot]) if id(results[slot]) in handed else results[slot]
            tensors.resolve(deferred, result)
            handed.add(id(result))
        for number in self._settings:
            tape.entries[number].function(None)

    def difference(self, tape: Tape, live: dict[int, Any]) -> str:
        """From what the tape's calls have just given, if there is one. It changes nothing of the program's."""
        tensors, array = self._tensors, self._tensors.array_of
        updated = {slot: tensors.over(before.copy()) for slot, before in tape.updated.items()}
        results = self._results(tape, tape.inputs | updated)
        pairs = {slot: (results[slot], x, 0.0) for slot, x in live.items()}
        pairs |= {slot: (x, tape.inputs[slot], tape.updated[slot]) for slot, x in updated.items()}

        def name_of(slot: int) -> str:
            return (
                f"the parameter {tape.inputs[slot].name!r}" if slot in updated else f"result {list(live).index(slot)}"
            )

        for slot, (ours, theirs, _) in pairs.items():
            if not isinstance(ours, tensors.base) or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                return f"{name_of(slot)} has another shape or type"
        has_short_floats = any("Float16" in str(kind.dtype) for kind in tape.kinds)
        gradients = min((x.first_slot for x in tape.entries if x.step.key[0].name == "grad"), default=len(tape.kinds))
        with np.errstate(all="ignore"):
            sizes = {slot: gap_and_size(array(x), array(y), before) for slot, (x, y, before) in pairs.items()}
        noise = _NOISE * max((size for _, size in sizes.values() if size is not None), default=0)
        for slot, (gap, size) in sizes.items():
            closeness = (
                _SHORT_CLOSENESS if has_short_floats else _CLOSENESS if slot < gradients else _GRADIENT_CLOSENESS
            )
            if not gap <= (0 if size is None else closeness * (size + noise)):
                return f"{name_of(slot)} is off by {gap:.3g}"
        return ""
