"""The workers that can meet one spec, and the jobs that wait for them."""

import asyncio
import math
import pickle
import random
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import distributed

from kbuild.engine.cluster import dask_tasks
from kbuild.engine.cluster.messages import BackendSpec, BatchResult
from kbuild.engine.jobs import Outcome, Task

# A batch's work makes Dask's cost for it a small part. It shrinks with the queue, so that the slots end together.
_LEAST_BATCH_SECONDS, _MOST_BATCH_SECONDS = 0.25, 4.5
_BATCHES_LEFT_PER_SLOT = 6
_STUCK_SECONDS = 2  # beyond a few times a batch's expected length
_AHEAD_SECONDS = 0.75
_BATCH_JOBS = 32
_BATCH_BYTES = 1 << 20
_CHOICES = 32  # workers that a batch may go to; the scheduler's cost grows with their number
_LOSSES = 3
_PROBE_SECONDS = 60


class _Batch(NamedTuple):
    tasks: list[Task]
    choices: list[str]  # the workers that may run it
    runner: asyncio.Task[None]


class BatchScheduler:
    def __init__(
        self,
        dask: Any,
        group: asyncio.TaskGroup,
        spec: BackendSpec,
        timeout: float,
        tell: Callable[[tuple[str, Any]], None],
    ) -> None:
        self._dask, self._group, self._timeout, self._tell = dask, group, timeout, tell
        self._backend, self._spec = spec.backend, pickle.dumps(spec)
        self._slots: dict[str, int] = {}  # of the workers that can meet the spec, by address
        self._mismatches: dict[str, str] = {}  # of those that cannot
        self._probes: dict[str, asyncio.Task[None]] = {}
        self._last_had_workers = time.monotonic()
        self._had_workers = False
        self._queue: deque[Task] = deque()
        self._batches: dict[str, _Batch] = {}  # by name
        self._alone: set[int] = set()  # tasks that a batch did not finish
        self._losses: Counter[int] = Counter()
        self._pace: float | None = None  # a running mean of the seconds a job

    def add(self, task: Task) -> None:
        self._queue.append(task)

    def update_workers(self, workers: Mapping[str, int]) -> None:
        """Takes the scheduler's present list of workers."""
        for address in (self._slots.keys() | self._mismatches.keys() | self._probes.keys()) - workers.keys():
            self._slots.pop(address, None)
            self._mismatches.pop(address, None)
            if probe := self._probes.pop(address, None):
                probe.cancel()
        for address in workers.keys() - self._slots.keys() - self._mismatches.keys() - self._probes.keys():
            self._probes[address] = self._group.create_task(self._probe(address, workers[address]))
        # Dask moves a lost worker's batch to another of its choices, and would hold it for ever if none is left.
        for name, batch in list(self._batches.items()):
            if not any(address in workers for address in batch.choices):
                self._batches.pop(name).runner.cancel()
                self._retry(batch.tasks, "its worker was lost")
        self.hand_out()

    def cancel(self) -> None:
        for work in (*(batch.runner for batch in self._batches.values()), *self._probes.values()):
            work.cancel()

    def hand_out(self) -> None:
        if not self._slots:
            self._fail_if_hopeless()
            return
        self._last_had_workers, self._had_workers = time.monotonic(), True
        slots = sum(self._slots.values())
        # Batches wait at the workers to hide the way there and back. The longer jobs are, the fewer need to.
        ahead = 0 if self._pace is None else slots * _AHEAD_SECONDS // max(self._pace, _AHEAD_SECONDS)
        while self._queue and len(self._batches) < slots + ahead:
            tasks = self._next_batch(len(self._queue) / slots)
            choices = random.sample(list(self._slots), min(len(self._slots), _CHOICES))
            name = uuid.uuid4().hex
            self._batches[name] = _Batch(tasks, choices, self._group.create_task(self._run(name, tasks, choices)))

    def _next_batch(self, share: float) -> list[Task]:
        """`share` is the number of waiting jobs for each slot."""
        seconds = share * (self._pace or 0) / _BATCHES_LEFT_PER_SLOT
        seconds = min(max(seconds, _LEAST_BATCH_SECONDS), _MOST_BATCH_SECONDS)
        tasks: list[Task] = []
        fullness = 0.0
        while self._queue and len(tasks) < min(share, _BATCH_JOBS):
            fullness += max(self._seconds(self._queue[0]) / seconds, self._queue[0].size / _BATCH_BYTES)
            if tasks and fullness > 1:
                break
            tasks.append(self._queue.popleft())
        return tasks

    def _seconds(self, task: Task) -> float:
        """How long it may be expected to take; without end if it is to travel alone."""
        return math.inf if task.id in self._alone else task.expected_seconds or self._pace or math.inf

    async def _probe(self, address: str, slots: int) -> None:
        try:
            asked = self._dask.run(dask_tasks.probe, self._spec, workers=[address])
            mismatch = (await asyncio.wait_for(asked, _PROBE_SECONDS))[address]
        except Exception as error:
            mismatch = f"it could not be asked, and may lack kbuild: {str(error) or type(error).__name__}"
        del self._probes[address]
        if mismatch:
            self._exclude(address, mismatch)
        else:
            self._slots[address] = slots
        self.hand_out()

    async def _run(self, name: str, tasks: list[Task], choices: list[str]) -> None:
        sent = time.time()
        stuck = _STUCK_SECONDS + 3 * sum(map(self._seconds, tasks)) if len(tasks) > 1 else math.inf
        arguments = (name, self._spec, pickle.dumps(tasks), stuck)
        future = self._dask.submit(dask_tasks.run_batch, *arguments, key=dask_tasks.key_of(name), workers=choices)
        try:
            result: BatchResult = pickle.loads(await future)
        except distributed.KilledWorker:
            result = BatchResult("", {}, "", "its worker was lost")
            if len(tasks) == 1:  # Dask has tried it often enough
                self._losses[tasks[0].id] = _LOSSES
        except distributed.client.FutureCancelledError as error:
            raise ConnectionError(f"a batch was cancelled ({error.reason})") from None
        finally:
            future.release()
        del self._batches[name]
        if result.mismatch:
            self._exclude(result.worker, result.mismatch)
        self._retry([task for task in tasks if task.id not in result.outcomes], result.failure)
        for outcome in result.outcomes.values():
            self._pace = outcome.seconds if self._pace is None else self._pace + (outcome.seconds - self._pace) / 16
        self.hand_out()
        self._report(on_our_clock(result.outcomes, sent, time.time()))

    def _exclude(self, address: str, mismatch: str) -> None:
        self._slots.pop(address, None)
        self._mismatches[address] = mismatch
        self._tell(("note", f"the worker {address} gets no job for {self._backend}: {mismatch}"))

    def _report(self, outcomes: dict[int, Outcome]) -> None:
        self._tell(("ended", outcomes))

    def _retry(self, tasks: list[Task], failure: str) -> None:
        for task in reversed(tasks):
            self._alone.add(task.id)
            self._losses[task.id] += bool(failure)
            if self._losses[task.id] < _LOSSES:
                self._queue.appendleft(task)
            else:
                self._report({task.id: Outcome("crashed", f"{failure} each time that it was tried on the cluster")})

    def _fail_if_hopeless(self) -> None:
        """Workers that are all unlike this host are an answer at once. Absent ones may be about to start."""
        is_settled = self._mismatches and not self._had_workers
        if (
            self._queue
            and not self._probes
            and (is_settled or time.monotonic() - self._last_had_workers > self._timeout)
        ):
            failure = Outcome("stopped", self._why_no_worker())
            self._report({task.id: failure for task in self._queue})
            self._queue.clear()

    def _why_no_worker(self) -> str:
        if not self._mismatches:
            lack = f"the cluster has had no worker for {self._timeout:g} s, or only paused ones"
            return f"{lack}; --cluster-timeout allows more"
        alike: dict[str, list[str]] = {}
        for address, mismatch in sorted(self._mismatches.items()):
            alike.setdefault(mismatch, []).append(address)
        lines = [
            f"{first}{f' and {len(others)} more' if others else ''}: {mismatch}"
            for mismatch, (first, *others) in list(alike.items())[:5]
        ]
        return "\n  ".join([f"no worker of the cluster has the same backend {self._backend!r} as this host", *lines])


def on_our_clock(outcomes: dict[int, Outcome], sent: float, received: float) -> dict[int, Outcome]:
    """Moves the spans of a worker whose clock is off by as little as puts them between the two times."""
    spans = [span for outcome in outcomes.values() for span in outcome.spans]
    early = sent - min((start for _, start, _ in spans), default=sent)
    late = max((start + length for _, start, length in spans), default=received) - received
    shift = early if early > 0 else -max(late, 0)
    return {
        number: outcome._replace(spans=[(phase, start + shift, length) for phase, start, length in outcome.spans])
        for number, outcome in outcomes.items()
    }
