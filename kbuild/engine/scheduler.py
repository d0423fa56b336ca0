"""Answers what selections ask: from the caches if it can, else by running jobs, longest first."""

import hashlib
import heapq
import itertools
import json
import time
from collections import deque
from collections.abc import Callable, Iterable

from kbuild import log
from kbuild.description import DescriptionError
from kbuild.engine.cache_keys import Recipes
from kbuild.engine.caches import Caches
from kbuild.engine.jobs import Executor, Outcome, Task
from kbuild.engine.parts import Parts
from kbuild.engine.plan import FORCED, StaleKernel
from kbuild.engine.request import Request
from kbuild.engine.selection import Decision, JobRequest, JobResult, Selection
from kbuild.engine.trace import MAIN, Trace
from kbuild.store.cache import MISS
from kbuild.store.entry import Entry
from kbuild.store.history import History

_SECONDS_PER_BYTE = 1e-6  # ranks jobs with no history by the size of their descriptions
_FETCH_KEYS = 1000
_LOOKUPS_AT_ONCE = 256  # then the workers and the output folder get a turn
_CLAIM_POLL_SECONDS = 0.01


class PendingKernel:
    """A selection, and what it is waiting for."""

    __slots__ = (
        "ask",
        "claims",
        "kernel",
        "part_of",
        "parts",
        "position",
        "selection",
        "task",
        "under_way",
        "waits_since",
    )
    ask: JobRequest

    def __init__(self, position: int, kernel: StaleKernel, selection: Selection) -> None:
        self.position, self.kernel, self.selection = position, kernel, selection
        self.task: Task | None = None
        self.claims: list[str] = []
        self.under_way = False
        self.waits_since = 0.0  # for another build that has claimed the job
        self.parts: Parts | None = None  # of the job that it has asked for
        self.part_of: tuple[PendingKernel, int] | None = None  # if it stands for one such part: whose, and which


class Scheduler:
    def __init__(
        self,
        request: Request,
        timeout: float,
        recipes: Recipes,
        caches: Caches,
        executor: Callable[[bool], Executor],
        trace: Trace,
        on_decision: Callable[[PendingKernel, Decision], None],
    ) -> None:
        """`executor(local)` gives the one for tasks that must run on this host, or the one for all others."""
        self._request, self._timeout, self._recipes, self._caches = request, timeout, recipes, caches
        self._executor, self._trace, self._on_decision = executor, trace, on_decision
        self._history = History(caches.local)
        self._numbers = itertools.count()
        self._unseen: deque[PendingKernel] = deque()  # not yet looked up
        self._missed: list[PendingKernel] = []  # not in the local cache
        self._queues: dict[Executor, list[tuple[int, float, int, PendingKernel]]] = {}
        self._claimed: list[PendingKernel] = []  # by another build
        self._running: dict[Executor, dict[int, PendingKernel]] = {}

    @property
    def is_busy(self) -> bool:
        queued = self._unseen or self._missed or self._claimed or any(self._queues.values())
        return bool(queued) or any(self._running.values())

    def start(self, pending_kernels: Iterable[PendingKernel]) -> None:
        for pending in pending_kernels:
            self._answer(pending, None)

    def step(self, seconds: float) -> None:
        """Moves on, waiting up to `seconds` if there is nothing else to do."""
        self._look_up()
        # Jobs start once all are known, or the longest could not go first.
        if not self._unseen or any(self._running.values()):
            self._hand_out()
        active = [executor for executor, running in self._running.items() if running]
        if self._claimed or len(active) > 1:
            seconds = min(seconds, _CLAIM_POLL_SECONDS)
        if self._unseen:
            seconds = 0
        elif self._claimed and not active:
            time.sleep(seconds)
        for executor in active:
            ended = [(self._running[executor].pop(number), outcome) for number, outcome in executor.wait(seconds)]
            if ended:
                self._hand_out()  # before the files are written, so that no worker waits for that
            for pending, outcome in ended:
                self._finish(pending, outcome)

    def abandon(self, reason: str) -> None:
        """Ends every selection with what it has."""
        while self.is_busy:
            pending_kernels = [*self._unseen, *self._missed, *self._claimed]
            for queue in self._queues.values():
                pending_kernels += [pending for *_, pending in queue]
            for executor, running in self._running.items():
                pending_kernels += running.values()
                executor.cancel()
            self._unseen, self._missed, self._claimed = deque(), [], []
            self._queues, self._running = {}, {}
            for pending in pending_kernels:
                self._answer(pending, JobResult(Outcome("stopped", reason)))

    def close(self) -> None:
        for executor in self._running:
            executor.cancel()
        self._history.save()

    def _answer(self, pending: PendingKernel, answer: JobResult | None) -> None:
        pending.task, pending.waits_since, pending.parts = None, 0.0, None
        if pending.part_of and answer:
            self._end_part(pending, *pending.part_of, answer)
            return
        try:
            pending.ask = next(pending.selection) if answer is None else pending.selection.send(answer)
        except StopIteration as end:
            self._on_decision(pending, end.value)
            for key in pending.claims:
                self._caches.release(key)
        else:
            self._unseen.append(pending)

    def _hit(self, pending: PendingKernel, entry: Entry) -> None:
        if pending.ask.files is None and not pending.part_of:
            self._caches.count("hits")
        status = "refused" if entry.refusal else "built"
        outcome = Outcome(status, entry.refusal, entry.files, entry.byproducts, "", entry.seconds, entry.memory)
        self._answer(pending, JobResult(outcome, True, entry.verified))

    def _look_up(self) -> None:
        for _ in range(min(len(self._unseen), _LOOKUPS_AT_ONCE)):
            pending = self._unseen.popleft()
            if not pending.ask.key or pending.kernel.reason == FORCED:
                self._enqueue(pending)
                continue
            start = time.time()
            entry = self._caches.get(pending.ask.key)
            self._trace.add(MAIN, "look up", start, time.time() - start, kernel=pending.kernel.source.name)
            if entry:
                self._hit(pending, entry)
            elif self._caches.shared:
                self._missed.append(pending)
            else:
                self._enqueue(pending)
        if self._missed and (not self._unseen or len(self._missed) >= _FETCH_KEYS):
            missed, self._missed = self._missed, []
            with self._trace.phase("fetch"):
                found = self._caches.fetch([pending.ask.key for pending in missed])
            for pending in missed:
                if entry := found.get(pending.ask.key):
                    self._hit(pending, entry)
                else:
                    self._enqueue(pending)

    def _enqueue(self, pending: PendingKernel) -> None:
        source = pending.kernel.source
        known = sum(self._history.expect(backend, source.name)[0] for backend in pending.kernel.route.backends)
        local = pending.ask.files is not None or bool(self._request.dump)
        # A kernel that is under way goes first, since its products are held in memory until it is decided.
        # Timings, which need the pool to themselves, collect behind those and then run one after the other.
        urgency = 1 if pending.ask.timing else 0 if pending.under_way else 2
        rank = (
            urgency,
            -(len(pending.ask.data) * _SECONDS_PER_BYTE or known or source.size * _SECONDS_PER_BYTE),
            next(self._numbers),
        )
        heapq.heappush(self._queues.setdefault(self._executor(local), []), (*rank, pending))

    def _hand_out(self) -> None:
        claimed, self._claimed = self._claimed, []
        for pending in claimed:
            self._enqueue(pending)
        for executor, queue in self._queues.items():
            while queue:
                pending = queue[0][-1]
                try:
                    pending.task = task = pending.task or self._task(pending)
                except DescriptionError as error:
                    heapq.heappop(queue)
                    self._answer(pending, JobResult(Outcome("invalid", str(error))))
                    continue
                if not executor.has_room(task):
                    break
                heapq.heappop(queue)
                if self._is_ours(pending):
                    self._running.setdefault(executor, {})[task.id] = pending
                    executor.submit(task)

    def _is_ours(self, pending: PendingKernel) -> bool:
        """Claims the job. If another build is compiling it, or has just done so, that build's result is used."""
        key = pending.ask.key
        if key and pending.kernel.reason != FORCED and not pending.ask.role:
            if self._caches.claim(key):
                pending.claims.append(key)
            elif not pending.claims:  # two builds must not wait for each other
                pending.waits_since = pending.waits_since or time.monotonic()
                if time.monotonic() - pending.waits_since < self._timeout:
                    self._claimed.append(pending)
                    return False
            if entry := self._caches.get(key):
                self._hit(pending, entry)
                return False
        return True

    def _task(self, pending: PendingKernel) -> Task:
        ask, route, name = pending.ask, pending.kernel.route, pending.kernel.source.name
        attrs = self._recipes.attrs_for(ask.backend, route)
        return Task(
            next(self._numbers),
            name,
            ask.data if ask.role else pending.kernel.read(),
            ask.backend,
            self._recipes.identity(ask.backend),
            route.retarget,
            json.loads(attrs) if attrs != "{}" else {},
            dict(ask.byproducts),
            self._timeout,
            *self._history.expect(ask.kind, name),
            self._request.dump and f"{self._request.dump}/{name}/{ask.backend}",
            None if ask.files is None else dict(ask.files),
            ask.timing,
            ask.role,
        )

    def _finish(self, pending: PendingKernel, outcome: Outcome) -> None:
        ask, name = pending.ask, pending.kernel.source.name
        log.debug(f"{name}: {ask.backend}: {outcome.status} in {outcome.seconds:.3f} s")
        for span in outcome.spans:
            self._trace.add(outcome.worker, *span, kernel=name, backend=ask.backend, memory=outcome.memory)
        pending.under_way = True
        if outcome.parts:
            self._start_parts(pending, outcome)
            return
        if pending.parts:
            outcome = pending.parts.summed(outcome)
        if outcome.seconds and not pending.part_of:
            self._history.note(ask._replace(role="").kind, name, outcome.seconds, outcome.memory)
        if ask.files is None and not pending.part_of:
            self._caches.count(MISS + pending.kernel.reason.partition(":")[0])
        self._answer(pending, JobResult(outcome))

    def _start_parts(self, whole: PendingKernel, outcome: Outcome) -> None:
        whole.task, whole.parts, backend = None, Parts(outcome), whole.ask.backend
        for number, data in enumerate(outcome.parts):
            key = self._recipes.job_key(backend, whole.kernel.route, f"part {hashlib.sha256(data).hexdigest()}", {})
            part = PendingKernel(whole.position, whole.kernel, whole.selection)
            part.ask, part.part_of, part.under_way = (
                JobRequest(backend, key, {}, role="part", data=data),
                (whole, number),
                True,
            )
            self._unseen.append(part)

    def _end_part(self, part: PendingKernel, whole: PendingKernel, number: int, answer: JobResult) -> None:
        assert whole.parts
        if answer.outcome.status == "built" and not answer.cached:
            self._caches.put(part.ask.key, Entry(answer.outcome.files, {}))
        if not whole.parts.end(number, answer.outcome):
            return
        if failure := whole.parts.failure:
            self._answer(whole, JobResult(failure))
        else:
            whole.ask = whole.ask._replace(role="join", data=whole.parts.remainder, byproducts=whole.parts.results)
            self._enqueue(whole)
