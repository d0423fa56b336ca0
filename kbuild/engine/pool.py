"""The local executor: forked workers, each job watched for its time and its memory."""

import contextlib
import math
import os
import select
import time
from collections import deque

from kbuild import log
from kbuild.backends.registry import Registry
from kbuild.engine import processes, worker
from kbuild.engine.report import show_size
from kbuild.engine.scratch import Scratch
from kbuild.engine.slot import HOARD_BYTES, Slot
from kbuild.engine.task import Outcome, Task

_TICK = 0.05  # between looks at the running jobs
# Jobs that take less than this wait in a busy worker's pipe, so that it never waits for its parent.
_QUICK_SECONDS = 0.03
_QUEUE_LENGTH = 12
_QUEUE_BYTES = 128 << 10  # what a pipe surely holds
_NAP_SECONDS = 0.02
_STUCK_SECONDS = 0.25  # a job that takes longer gives up those behind it
_LEAST_BUDGET = 256 << 20


class Pool:
    """An `Executor`. It forks, so its process must have no other threads."""

    def __init__(self, registry: Registry, jobs: int = 0, memory: int | None = None) -> None:
        self.jobs = jobs or len(os.sched_getaffinity(0))
        self._workshop = worker.Workshop(registry)
        self._memory = self._budget = memory
        self._slots: dict[int, Slot] = {}  # by descriptor
        self._poll = select.poll()
        self._scratch: Scratch | None = None
        self._pace: dict[str, float] = {}  # a running mean of each backend's seconds a job
        self._returned: deque[Task] = deque()  # submitted, and in need of a worker again
        self._ended: list[tuple[int, Outcome]] = []
        self._suspects: set[int] = set()  # tasks whose worker died, perhaps before they reached it
        self._next_look = 0.0

    def has_room(self, task: Task) -> bool:
        return not self._returned and self._can_take(task)

    def submit(self, task: Task) -> None:
        try:
            self._slot_for(task).give(task)
        except OSError as error:
            if self._slots:
                self.jobs = len(self._slots)
                log.warning(f"going on with {self.jobs} workers, because no more could be started: {error.strerror}")
                self._returned.append(task)
            else:
                self._ended.append((task.id, Outcome("stopped", f"no worker could be started: {error}")))

    def wait(self, seconds: float) -> list[tuple[int, Outcome]]:
        milliseconds = 0 if self._ended else min(seconds, _TICK) * 1000
        backlog = min(map(_load, self._slots.values()), default=0)
        if milliseconds and backlog > _QUEUE_LENGTH // 2:
            # Waking for each result would take a core from a worker, and run on cold caches.
            time.sleep(min(seconds, min(self._pace.values(), default=0) * backlog / 2, _NAP_SECONDS))
        while events := self._poll.poll(milliseconds):
            for descriptor, _ in events:
                self._receive(self._slots[descriptor])
            milliseconds = 0
        if time.monotonic() >= self._next_look:
            self._supervise()
        while self._returned and self._can_take(self._returned[0]):
            self.submit(self._returned.popleft())
        ended, self._ended = self._ended, []
        return ended

    def descriptors(self) -> list[int]:
        """For a caller that waits on other things too: one of these is readable when a task has ended."""
        return list(self._slots)

    def drop(self, ids: set[int]) -> None:
        """Stops these tasks, though the outcome of one that has ended may still come. The others go on."""
        self._returned = deque(task for task in self._returned if task.id not in ids)
        for slot in self._busy():
            if any(task.id in ids for task in slot.tasks):
                slot.kill()
                slot.tasks = deque(task for task in slot.tasks if task.id not in ids)
                self._stop(slot)

    def cancel(self) -> None:
        self._retire(*self._busy())
        self._returned.clear()
        self._ended.clear()
        self._workshop.faults.clear()
        self._suspects.clear()
        self._budget = self._memory

    def close(self) -> None:
        self._retire(*self._slots.values())
        self.cancel()
        if self._scratch:
            self._scratch.remove()
            self._scratch = None

    # Handing out

    def _busy(self) -> list[Slot]:
        return [slot for slot in self._slots.values() if slot.tasks]

    def _can_take(self, task: Task) -> bool:
        busy = self._busy()
        if busy and (task.timing or busy[0].tasks[0].timing):
            return False
        if len(busy) >= self.jobs and not self._queue_for(task, busy):
            return False
        held = sum(max(slot.memory, slot.tasks[0].expected_memory) for slot in busy)
        return not busy or self._fits(held + task.expected_memory)

    def _queue_for(self, task: Task, busy: list[Slot]) -> Slot | None:
        is_quick = max(self._pace.get(task.kind, math.inf), task.expected_seconds) <= _QUICK_SECONDS
        if not is_quick or task.files or task.expected_memory > HOARD_BYTES:
            return None
        recent = time.monotonic() - _STUCK_SECONDS
        slot = min((slot for slot in busy if slot.started > recent), key=_load, default=None)
        has_room = slot and len(slot.tasks) < _QUEUE_LENGTH and slot.queued_bytes + task.size <= _QUEUE_BYTES
        return slot if has_room else None

    def _slot_for(self, task: Task) -> Slot:
        for slot in self._slots.values():
            if not slot.tasks:
                return slot
        if len(self._slots) >= self.jobs:
            busy = self._busy()
            return self._queue_for(task, busy) or min(busy, key=_load)
        self._workshop.prepare(task)
        self._scratch = self._scratch or Scratch()
        lane = min(set(range(1, len(self._slots) + 2)) - {slot.lane for slot in self._slots.values()})
        slot = Slot(lane, self._scratch.path, self._workshop)
        self._slots[slot.connection.fileno()] = slot
        self._poll.register(slot.connection.fileno(), select.POLLIN)
        log.debug(f"worker {lane} started as process {slot.pid}")
        return slot

    # Taking back

    def _receive(self, slot: Slot) -> None:
        try:
            task, outcome = slot.receive()
        except (EOFError, OSError):
            self._bury(slot)
            return
        self._ended.append((task.id, outcome))
        pace = self._pace.get(task.kind, outcome.seconds)
        self._pace[task.kind] = pace + (outcome.seconds - pace) / 4
        if slot.spent:
            self._stop(slot)

    def _bury(self, slot: Slot) -> None:
        death = slot.death()
        if slot.tasks and slot.unread and slot.tasks[0].id not in self._suspects:
            self._suspects.add(slot.tasks[0].id)
        elif slot.tasks:
            outcome = slot.ended("crashed", death)
            self._ended.append((slot.tasks.popleft().id, outcome))
        self._stop(slot)

    def _stop(self, slot: Slot, reason: str = "") -> None:
        """Ends a worker. With a reason its running task ends too; any other task runs again elsewhere."""
        slot.kill()
        if reason:
            outcome = slot.ended("stopped", reason)
            self._ended.append((slot.tasks.popleft().id, outcome))
        self._returned += slot.tasks
        slot.tasks.clear()
        self._retire(slot)

    def _retire(self, *slots: Slot) -> None:
        for slot in slots:
            slot.kill()
        for slot in slots:
            descriptor = slot.connection.fileno()
            with contextlib.suppress(KeyError):
                self._poll.unregister(descriptor)
            del self._slots[descriptor]
            slot.release()

    # Watching

    def _supervise(self) -> None:
        now = time.monotonic()
        for slot in self._busy():
            task, seconds = slot.tasks[0], now - slot.started
            if slot.connection.poll(0):
                continue
            if not slot.process.is_alive():  # a child of its own holds the pipe open
                self._bury(slot)
            elif seconds > task.timeout:
                self._stop(slot, f"timed out after {task.timeout:g} s; --timeout allows more")
            elif seconds > _STUCK_SECONDS and len(slot.tasks) > 1:
                slot.spent = True
                self._returned += list(slot.tasks)[1:]
                slot.tasks = deque([task])
        if watched := [slot for slot in self._busy() if now - slot.started > _TICK]:
            self._keep_budget(watched)
        cost = time.monotonic() - now
        self._next_look = now + min(max(_TICK, 20 * cost), 0.25)

    def _keep_budget(self, watched: list[Slot]) -> None:
        trees = dict(zip(watched, processes.trees([slot.pid for slot in watched])))
        for slot, tree in trees.items():
            slot.memory = max(0, processes.private_memory(tree) - slot.floor)
        if not self._fits(sum(slot.memory for slot in watched)):
            for slot, tree in trees.items():
                slot.memory = min(slot.memory, processes.proportional_memory(tree))
        for slot in watched:
            slot.peak = max(slot.peak, slot.memory)
        watched.sort(key=lambda slot: slot.memory)
        while watched and not self._fits(sum(slot.memory for slot in watched)):
            slot = watched.pop()
            if slot.memory > self._limit():
                used, budget = show_size(slot.memory), show_size(self._limit())
                self._stop(slot, f"alone took {used}, over the memory budget of {budget}; --memory allows more")
            else:
                log.info(f"{slot.tasks[0].kernel} waits until there is memory for it")
                slot.tasks[0] = slot.tasks[0]._replace(expected_memory=2 * slot.memory)
                self._stop(slot)

    def _fits(self, memory: int) -> bool:
        """Most builds never need to ask how much is free."""
        return memory <= (self._budget or _LEAST_BUDGET) or memory <= self._limit()

    def _limit(self) -> int:
        if self._budget is None:
            self._budget = max(_LEAST_BUDGET, processes.free_memory() + sum(slot.memory for slot in self._busy()))
        return self._budget


def _load(slot: Slot) -> int:
    return len(slot.tasks)
