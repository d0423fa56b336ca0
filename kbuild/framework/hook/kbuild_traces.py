"""A compiled trace: the plan that stands for a tape's calls, once it has given the same results as they did."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .kbuild_callees import Role
from .kbuild_plans import NoPlanError, Plans
from .kbuild_source import FUNCTION, Source, source_of, twins_of
from .kbuild_tape import Tape
from .kbuild_tensors import Tensors

VERSION = 1
FOLDER = ".kbuild/traces"  # in the kernel folder
# Of a tensor's norm. A value that rounding tips over a ReLU's edge changes a gradient by far more than rounding does.
_CLOSENESS, _GRADIENT_CLOSENESS, _SHORT_CLOSENESS = 1e-3, 2e-2, 5e-2  # the last where there are 16-bit floats
_NOISE = 1e-3  # times the closeness and the largest result's size: a gradient that should be 0 is only rounding
_OWN_VARIABLES = ("MS_DEV_GRAPH_KERNEL_FLAGS", "MS_DEV_DUMP_IR_PASSES")


class CompiledTrace:
    def __init__(
        self, tape: Tape, outputs: Collection[int], plans: Plans, tensors: Tensors, folder: str, unwanted: Sequence[str]
    ) -> None:
        """Raises `NoPlanError`."""
        self._plans, self._tensors, mindspore = plans, tensors, plans.mindspore
        source = source_of(tape, outputs, mindspore.package, records_history=tape.path[0].key)
        print(source.text) if os.getenv("DBG") == "2" else 0  # DBG
        self._inputs, self.outputs = source.inputs, frozenset(outputs)
        self._order, self._twins = source.outputs, twins_of(tape)
        roles = [entry.step.key[0].role for entry in tape.entries]
        self._numbered = [number for number, entry in enumerate(tape.entries) if entry.number is not None]
        self._settings = [number for number, role in enumerate(roles) if role is Role.SETTING]
        self._numbers = np.zeros(len(self._numbered), np.float32)
        self._scalars = [tensors.over(self._numbers[n : n + 1].reshape(())) for n in range(len(self._numbered))]
        if not (plan := plans.load(self._mindir(tape, source, folder), folder, unwanted)):
            raise NoPlanError("has no op that a kernel takes")
        self._inputs += [int(name[1:]) for name in plan.document["parameters"]]
        self._first_parameter = len(self._inputs) - len(plan.document["parameters"])
        if any(n < self._first_parameter + len(self._numbered) for n in plan.document["written"]):
            raise NoPlanError("writes other tensors as a graph than it does in eager mode")
        dropouts = [number for number, role in enumerate(roles) if role is Role.DROPOUT]
        self._plan, self._generators = plan, [(dropouts[seeds[0] - 1], array) for seeds, array in plan.generators]

    def _mindir(self, tape: Tape, source: Source, folder: str) -> bytes:
        """A later run finds it in the kernel folder, by all that decides it."""
        mindspore, kinds = self._plans.mindspore, [tape.kinds[x][:2] for x in (*source.inputs, *tape.updated)]
        variables = sorted(x for x in os.environ.items() if x[0].startswith("MS_DEV_") and x[0] not in _OWN_VARIABLES)
        key = repr((VERSION, mindspore.package.__version__, variables, source.text, source.legend, kinds))
        path = Path(folder, FOLDER, f"{hashlib.sha256(key.encode()).hexdigest()}.mindir")
        with contextlib.suppress(OSError):
            digest, mindir = (stored := path.read_bytes())[:32], stored[32:]
            if hashlib.sha256(mindir).digest() == digest:
                return mindir
        examples = [mindspore.example(*tape.kinds[slot][:2]) for slot in source.inputs]
        examples += [mindspore.example((), self._tensors.float32) for _ in self._numbered]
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
        for number, state in self._generators:
            state[0] = entries[number].receiver[1]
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
            sizes = {slot: _gap_and_size(array(x), array(y), before) for slot, (x, y, before) in pairs.items()}
        noise = _NOISE * max((size for _, size in sizes.values() if size is not None), default=0)
        for slot, (gap, size) in sizes.items():
            closeness = (
                _SHORT_CLOSENESS if has_short_floats else _CLOSENESS if slot < gradients else _GRADIENT_CLOSENESS
            )
            if not gap <= (0 if size is None else closeness * (size + noise)):
                return f"{name_of(slot)} is off by {gap:.3g}"
        return ""


def _gap_and_size(ours: Any, theirs: Any, before: Any) -> tuple[float, float | None]:
    """As roots of mean squares. The size is that of the change, and None for whole numbers, which must be equal."""

    def size_of(array: Any) -> float:
        return float(np.sqrt(np.square(np.abs(array), dtype=np.float64).sum() / max(1, array.size)))

    if theirs.dtype.kind not in "fc":
        return float(np.not_equal(ours, theirs).sum()), None
    are_alike, is_finite = (ours == theirs) | ((ours != ours) & (theirs != theirs)), np.isfinite(theirs)
    rounding = 1e-3 * size_of(np.where(is_finite, theirs, 0))
    return size_of(np.where(are_alike, 0, ours - theirs)), size_of(np.where(is_finite, theirs - before, 0)) + rounding
