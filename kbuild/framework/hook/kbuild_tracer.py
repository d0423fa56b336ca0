"""Runs an eager program's repeated steps by plans. The program's own Python still runs, once, on every step.

While a cell or a gradient is being called, its ops go on a tape. The tape ends where that call does, or where
something needs a value. A tape that has been seen twice is compiled, and from then on its ops do not run one by one.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import kbuild_link as link
from .kbuild_arguments import UnfitError
from .kbuild_callees import RECORDED, Callee, Role
from .kbuild_compiling import Compiler, place_of
from .kbuild_intercepts import Intercepts
from .kbuild_patience import Budget, Site, Trace
from .kbuild_patterns import Pattern, shapes_of
from .kbuild_plans import MissingPlanError, NoPlanError, Plans
from .kbuild_replay import catch_up, preview
from .kbuild_sizes import is_time_for_symbols
from .kbuild_stored_steps import StoredSteps
from .kbuild_tape import Step, Tape, UnrecordableError, called
from .kbuild_tensors import Tensors
from .kbuild_traces import FOLDER, CompiledTrace, context_of

_FEWEST_OPS, _MOST_CALLS, _MOST_STEPS, _MOST_DOUBTS = 3, 10_000, 30_000, 3
_SECONDS_PER_COMPILE, _SECONDS_PER_OP, _SECONDS_PER_DIFFERENTIATED_OP = 0.3, 0.005, 0.02
_MOST_CAUSES_SHOWN = 8
_HOOK = os.path.dirname(os.path.abspath(__file__))


class Tracer:
    def __init__(self, compiler: Compiler, plans: Plans) -> None:
        """Raises `AttributeError` if this MindSpore lacks a name that is needed."""
        self._compiler, self._plans, self._mindspore, core = compiler, plans, plans.mindspore, compiler.core.native
        self._tensors = Tensors(self._mindspore.package, core, self._mindspore.wait)
        self.tape: Tape | None = None
        self.checks = 0  # how many runs of each compiled trace are compared with eager ones, for `report`
        self.report: Callable[[str, str, int, str], None] | None = None  # a verdict's kind, graph, step and text
        self.around_runs: Callable[[str, str, Callable[[], Any]], Any] = lambda name, place, run: run()
        self._intercepts = Intercepts(self._mindspore.package, core, self, self._tensors.fields(self._demand))
        self._is_off, self._is_allowed, self._owner = False, False, 0
        self._inside: dict[None, object] = {}  # holds a token while a call is traced, or a graph compiled or run
        self._tape_lock, self._busy = threading.RLock(), set[int]()  # the threads that are inside one of its calls
        self._roots = {records_history: Step(records_history) for records_history in (False, True)}
        self._samples: dict[int, list[list[Step]] | None] = {}  # by family: a path for each size, until they are tried
        self._sites: dict[Any, Site] = {}
        self._site, self._budget, self._steps, self._started = Site("", ""), Budget(), 0, 0.0
        self._open: list[int] = []  # the functions on the tape whose gradients are still to come
        self._is_hit = False
        self._stored: StoredSteps | None = None
        self.counts, self._causes = Counter[str](), Counter[str]()
        self._mindspore.around_eager_calls(self._trace, self._turn_off)
        self._intercepts.install()  # at once, since the program may keep what it finds on the class of tensors
        compiler.watchers.append(lambda graph: self._standing_aside())
        compiler.core.around_graph_runs(lambda phase, inputs, run: self._alone(run, run))
        os.register_at_fork(before=self._end_own_tape, after_in_child=lambda: setattr(self, "_is_off", True))
        atexit.register(self._note_totals, os.getpid())

    def _trace(self, source: Any, function: Any, arguments: Any, keywords: Any) -> Any:
        """Stands around the call of a cell or of a gradient. `source` is the cell, or what is differentiated."""
        if self._is_off or self._inside:
            return function(*arguments, **keywords)
        return self._alone(
            functools.partial(self._traced, source, function, arguments, keywords), function, arguments, keywords
        )

    def _alone(self, work: Callable[[], Any], otherwise: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """Does the work if nothing else is traced or compiled. Unlike a lock, no Ctrl-C can leave it held."""
        try:
            if self._inside.setdefault(None, work) is work:
                return work()
        finally:
            if self._inside.get(None) is work:
                self._inside.clear()
        return otherwise(*arguments, **keywords or {})

    def _traced(self, source: Any, function: Any, arguments: Any, keywords: Any) -> Any:
        key, started = getattr(source, "__code__", type(source)), time.perf_counter()
        site = self._site = self._sites.get(key) or self._sites.setdefault(
            key, Site(_name_of(source), place_of(source))
        )
        try:
            self._is_hit, is_traced = False, site.is_due() and self._begin()
            result = function(*arguments, **keywords)
            self._end()
        finally:
            self._end(may_compile=False)
        if is_traced:
            site.note(self._is_hit)
        else:
            self._budget.note_eager(time.perf_counter() - started)
        return result

    def _begin(self) -> bool:
        """Starts a tape, unless MindSpore is in a state that a tape would not show."""
        mindspore = self._mindspore
        if self._is_off or isinstance(threading.current_thread(), threading._DummyThread):  # one of MindSpore's own
            return False
        if not mindspore.is_plainly_eager() or self._intercepts.mixed_precisions:
            return False
        self._is_allowed = self._is_allowed or self._compiler.unwanted_ops() is not None
        if not self._is_allowed:
            self._turn_off()
            return False
        if not self._stored:
            package = mindspore.package
            self._stored = StoredSteps(package, Path(self._compiler.folder(), FOLDER), context_of(package))
            stored = self._stored.load()
            for root in self._roots.values():
                root.recall(stored.get(repr(root.key)))
        mindspore.wait()
        self._owner, self._open, self._started = threading.get_ident(), [], time.perf_counter()
        self.tape = Tape(self._roots[mindspore.records_history()], self._tensors, catch_up)
        return True

    def _turn_off(self) -> None:
        self._end_own_tape()
        self._is_off = True
        self._intercepts.remove()

    @contextlib.contextmanager
    def _standing_aside(self) -> Iterator[None]:
        self._inside.setdefault(None, token := object())
        try:
            with contextlib.nullcontext() if self.tape else self._intercepts.removed():
                yield
        finally:
            if self._inside.get(None) is token:
                self._inside.clear()

    def _end_own_tape(self) -> None:
        if self.tape and self._owner == threading.get_ident():
            self._end(may_compile=False)

    def _demand(self, deferred: Any) -> Any:
        """A tensor that has its value: itself, unless another thread's tape has it."""
        if self.tape and self._owner != threading.get_ident():
            return self._for_other_thread([deferred])[0]
        self._end(cause="a tensor's field is used")
        if self._tensors.is_deferred(deferred):
            raise RuntimeError("this tensor has no value, since an op before it has failed")
        return deferred

    def _for_other_thread(self, given: Any) -> Any:
        """With a stand-in for each deferred tensor. The tape's own calls must run on the thread that made them."""
        tensors = self._tensors
        if threading.get_ident() in self._busy or not any(map(tensors.is_deferred, tensors.among(given))):
            return given
        with self._handling():
            return tensors.mapped(functools.partial(preview, self.tape), given) if self.tape else given

    @contextlib.contextmanager
    def _handling(self) -> Iterator[None]:
        with self._tape_lock:
            self._busy.add(thread := threading.get_ident())
            try:
                yield
            finally:
                self._busy.discard(thread)

    def call(self, callee: Callee, function: Any, receiver: Any, operands: Any, keywords: dict[str, Any]) -> Any:
        """Takes each call that would reach MindSpore's C++."""
        tape, thread = self.tape, threading.get_ident()
        if not tape or thread in self._busy:
            return called(function, receiver, operands, keywords)
        if thread != self._owner:
            if callee.role is not Role.READ and callee.role is not Role.ALONE and self._open:
                tape.note_other_threads_use(self._tensors.among((operands, keywords)))
            return called(function, receiver, *self._for_other_thread((operands, keywords)))
        if self._open and callee.name == "_JitExecutor.__call__" and operands[0].fn.__module__ == "mindspore.amp":
            return operands[0].fn(*operands[1:], **keywords)  # a loss is scaled by a `jit` function of plain arithmetic
        with self._tape_lock:  # as in `_handling`, which would double the cost of a call
            self._busy.add(thread)
            try:
                if not (cause := self._obstacle(tape, callee, operands)):
                    result = tape.record(callee, function, receiver, operands, keywords)
                    if callee.role is Role.GRADIENT:
                        self._follow_gradient(callee.name, operands)
                    return result
                if self._open and self._can_preview(tape, callee, operands):
                    result = function(preview(tape, operands[0]), *operands[1:], **keywords)
                    tape.watch({tape.slot_of(operands[0]) or 0: result} if callee.name == "asnumpy" else {})
                    return result
                if not self._must_end(tape, callee.role, (operands, keywords)):
                    return called(function, receiver, operands, keywords)
            except UnrecordableError as error:
                cause = f"{callee.name} {error}"
            finally:
                self._busy.discard(thread)
        goes_on = not self._open
        self._end(cause)
        result = called(function, receiver, operands, keywords)
        if goes_on:
            self._begin()
        return result

    def _obstacle(self, tape: Tape, callee: Callee, operands: Any) -> str:
        """Why this call cannot go on the tape."""
        role = callee.role
        if role is Role.PURE or role is Role.DROPOUT or role is Role.SETTING:
            return "" if len(tape.entries) < _MOST_CALLS else f"it has more than {_MOST_CALLS:,} ops"
        if role is Role.GRADIENT:
            earlier = self._intercepts.undifferentiated.intersection(map(id, operands[:2])).difference(self._open)
            return "a gradient's function ran before it" if earlier and callee.name in ("check_run", "grad") else ""
        if role is Role.IN_PLACE:
            return "" if tape.is_result(operands[0]) else f"{callee.name} writes into a tensor from outside"
        if role is Role.UPDATE:
            targets = operands[3:5] if callee.name == "BatchNorm" else operands[:1]
            is_known = targets and all(map(self._tensors.is_parameter, targets))
            return "" if is_known else f"{callee.name} writes into a tensor"
        return f"{callee.name} needs a value" if role is not Role.UNKNOWN else f"{callee.name} is called"

    def _can_preview(self, tape: Tape, callee: Callee, operands: Any) -> bool:
        """Inside a gradient, a value is worked out on the side: to end the tape would leave the whole step eager."""
        if not (callee.role is Role.READ or callee.name == "asnumpy") or tape.slot_of(operands[0]) is None:
            return False
        return not any(entry.step.key[0].name == "set_mixed_precision_type" for entry in tape.entries)

    def _must_end(self, tape: Tape, role: Role, given: Any) -> bool:
        """Whether a call that is not recorded has anything to do with those that are."""
        if role not in (Role.READ, Role.ALONE):
            return True
        tensors = self._tensors
        for x in tensors.among(given):
            if tape.is_result(x):
                return True
            is_weight = self._open and tensors.is_parameter(x) and x.requires_grad
            if role is Role.ALONE and (is_weight or tape.slot_of(x) is not None):
                return True
            written = (tensors.memory_of(tape.inputs[slot]) for slot in tape.updated)
            if tape.updated and x.init is None and tensors.memory_of(x) in written:
                return True
        return False

    def _follow_gradient(self, name: str, operands: Any) -> None:
        if name == "new_graph":
            self._open.append(id(operands[0]))
        elif name == "grad" and id(operands[1]) in self._open:
            self._open.remove(id(operands[1]))

    def _end(self, cause: str = "", may_compile: bool = True) -> None:
        """Gives every tensor on the tape its value. `cause` is why it ends before the traced call does."""
        if not (tape := self.tape):
            return
        trace = tape.path[-1].trace = tape.path[-1].trace or Trace()
        if tape.has_changed_arrays():
            tape.flaw = "has a tensor that the program changes through an array"
        with self._handling():
            try:
                if tape.is_waiting and tape.entries and not tape.flaw and self._ran_compiled(tape, trace):
                    return
                if tape.is_waiting:
                    catch_up(tape)
            finally:
                self.tape = None
                self._tensors.forget_dropped()
        ops = sum(entry.step.key[0].role in RECORDED for entry in tape.entries)
        if may_compile and ops >= _FEWEST_OPS:
            self._mindspore.wait()
            seconds = time.perf_counter() - self._started
            trace.sightings, trace.eager_seconds = trace.sightings + 1, seconds
            trace.seconds += seconds * self._site.weight
            self._budget.note_eager(seconds)
            if tape.flaw:
                trace.refusal = f"a trace of {self._site.name} {tape.flaw}"
            elif self._open and cause:
                trace.refusal = trace.refusal or f"{self._site.name} was cut at {self._users_line()}, where {cause}"
            if not trace.refusal:
                self._consider(tape, trace, ops)
            self.counts["eager"] += self._site.weight
            if trace.refusal:
                self._causes[trace.refusal] += 1
        self._keep_bounded(tape)

    def _ran_compiled(self, tape: Tape, trace: Trace) -> bool:
        live = tape.live_results()
        if not trace.compiled and not self.checks:
            self._recall(tape, trace, live)
        if not trace.compiled or trace.checks < self.checks or not trace.compiled.outputs.issuperset(live):
            return False
        self._mindspore.wait()
        try:
            self.around_runs(self._site.name, self._site.place, functools.partial(trace.compiled.run, tape, live))
        except (UnfitError, RuntimeError):  # the eager ops then raise what they would without kbuild
            return False
        self._budget.note_saved(trace.eager_seconds - (time.perf_counter() - self._started))
        self.counts["compiled"] += 1
        self._is_hit, trace.sightings = True, trace.sightings + 1
        if self.report:
            self._look_for_nan(tape, trace, live)
        return True

    def _recall(self, tape: Tape, trace: Trace, live: dict[int, Any]) -> None:
        """An earlier run may have compiled this very trace, and compared it with the eager ops."""
        endings = stored.endings if (stored := tape.path[-1].stored) and not self._open else []
        while endings and not trace.compiled:
            outputs, digest = endings.pop()
            with contextlib.suppress(NoPlanError):
                if outputs.issuperset(live) and (compiled := self._compiled(tape, set(outputs))).digest == digest:
                    trace.compiled, trace.checks = compiled, 1
                    trace.eager_seconds = time.perf_counter() - self._started

    def _consider(self, tape: Tape, trace: Trace, ops: int) -> None:
        """The tape's calls have just run. Compiles them if that is due, and compares the two."""
        if self._intercepts.mixed_precisions or not self._mindspore.is_plainly_eager():
            return
        live, compiled = tape.live_results(), trace.compiled
        if not compiled and live and self._served_for_any_sizes(tape, live, ops):
            return
        try:
            if not (compiled and compiled.outputs.issuperset(live)):
                if not (live or tape.updated) or not self._is_worth_it(tape, trace, ops):
                    return
                trace.seconds, trace.checks = 0.0, 0
                compiled = self._compiled(tape, {*live, *(compiled.outputs if compiled else ())})
            elif trace.checks >= max(1, self.checks) and tape.path[-1].is_hot:
                return
            difference = compiled.difference(tape, live)
        except NoPlanError as error:
            trace.refusal = f"a trace of {self._site.name} {error}"
            if isinstance(error, MissingPlanError):
                print(f"kbuild: warning: eager code runs unfused, because {trace.refusal}", file=sys.stderr)
            return
        except (UnfitError, RuntimeError):
            return
        if self.report and (tape.path[-1].is_hot or not difference):
            text = difference and f"does not end where the eager one does: {difference}"
            self.report("differs" if difference else "agrees", self._site.name, trace.sightings, text)
            self._look_for_nan(tape, trace, live)
        trace.compiled, trace.doubts = compiled, trace.doubts + bool(difference)
        if not difference:
            trace.checks, self._is_hit = trace.checks + 1, True
            for step in tape.path:
                step.is_hot = True
            if self._stored and trace.checks == 1:
                self._stored.save(tape, compiled.outputs, compiled.digest)
        elif tape.path[-1].is_hot or trace.doubts >= _MOST_DOUBTS:
            trace.compiled, trace.refusal = None, f"a trace of {self._site.name} differs as a graph: {difference}"

    def _served_for_any_sizes(self, tape: Tape, live: dict[int, Any], ops: int) -> bool:
        """Whether a size has changed, and a plan for any sizes now takes this tape's."""
        family = _family_of(tape)
        if (paths := self._samples.setdefault(family, [])) is None:
            return False
        shapes = shapes_of(tape.path)
        paths += [tape.path] * (shapes not in map(shapes_of, paths))
        if len(paths) < 2 or not is_time_for_symbols(list(map(shapes_of, paths))):
            return False
        self._samples[family] = None
        if not self._budget.allows_pattern(self._site, _estimate(tape, ops)):
            return False
        try:
            compiled = self._compiled(tape, set(live), pattern := Pattern(paths))
            if difference := compiled.difference(tape, live):
                raise NoPlanError(f"differs as a graph with a size unknown: {difference}")
            pattern.plant(compiled)
        except (NoPlanError, UnfitError, RuntimeError) as error:
            link.note(link.EACH_SIZE + str(error))
            return False
        self._is_hit = True
        return True

    def _is_worth_it(self, tape: Tape, trace: Trace, ops: int) -> bool:
        return self._budget.allows(trace, self._site, _family_of(tape), _estimate(tape, ops))

    def _compiled(self, tape: Tape, outputs: set[int], pattern: Pattern | None = None) -> CompiledTrace:
        if (unwanted := self._compiler.unwanted_ops()) is None:
            raise NoPlanError("is not fused under the program's flags")
        started = time.monotonic()
        try:
            with self._standing_aside(), self._intercepts.keeping_attributes():
                return CompiledTrace(
                    tape, outputs, self._plans, self._tensors, self._compiler.folder(), unwanted, pattern
                )
        finally:
            self._compiler.seconds += time.monotonic() - started

    def _look_for_nan(self, tape: Tape, trace: Trace, live: dict[int, Any]) -> None:
        def has_nan(tensors: Any) -> bool:
            return any((array != array).any() for array in map(self._tensors.array_of, tensors))

        if self.report and not self.counts["NaN"] and has_nan(live.values()) and not has_nan(tape.inputs.values()):
            self.counts["NaN"] += 1
            self.report("NaN", self._site.name, trace.sightings, "leaves the first NaN, in a result")

    def _keep_bounded(self, tape: Tape) -> None:
        """Forgets all that leads to no compiled trace, when there is too much of it."""
        self._steps += tape.new_steps
        if self._steps > _MOST_STEPS:
            self._steps, kept = 0, list(self._roots.values())
            for step in kept:
                step.children = {
                    key: child for key, child in step.children.items() if child.is_hot and not child.is_grown
                }
                kept += step.children.values()
            self._samples = {family: None for family, paths in self._samples.items() if paths is None}
            self._causes = Counter(dict(self._causes.most_common(_MOST_CAUSES_SHOWN)))

    def _users_line(self) -> str:
        frame: Any = sys._getframe()
        own = _HOOK, os.path.dirname(self._mindspore.package.__file__)
        while frame.f_back and frame.f_code.co_filename.startswith(own):
            frame = frame.f_back
        return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"

    def print_causes(self) -> None:
        """Of the traces that ran eagerly."""
        for cause, count in self._causes.most_common(_MOST_CAUSES_SHOWN):
            print(f"kbuild: {count:,} traces ran eagerly, since {cause}", file=sys.stderr)

    def _note_totals(self, process: int) -> None:
        if os.getpid() == process and (self.counts or self._causes):
            causes = [cause for cause, _ in self._causes.most_common(1)]
            link.note(link.TRACES + json.dumps([self.counts["compiled"], self.counts["eager"], causes]))


def _family_of(tape: Tape) -> int:
    """The same for every size of its inputs."""
    names = tuple(entry.step.key[0].name for entry in tape.entries)
    return hash((names, tuple(kind for kind in tape.kinds if kind.is_parameter)))


def _estimate(tape: Tape, ops: int) -> float:
    """Of a compile's seconds."""
    has_gradient = any(entry.step.key[0].name == "grad" for entry in tape.entries)
    return _SECONDS_PER_COMPILE + ops * (_SECONDS_PER_DIFFERENTIATED_OP if has_gradient else _SECONDS_PER_OP)


def _name_of(source: Any) -> str:
    return str(getattr(source, "__qualname__", type(source).__name__))
