"""The local executor: forked workers, each job watched for its time and its memory."""

import contextlib
import math
import select
import time
from collections import deque

from kbuild import log, machine
from kbuild.backends.registry import Registry
from kbuild.engine.jobs import Outcome, Task
from kbuild.engine.local import process_tree, worker_main
from kbuild.engine.local.temp_dir import TempDir
from kbuild.engine.local.worker_handle import MAX_GROWTH_BYTES, WorkerHandle
from kbuild.engine.report import show_size

_TICK = 0.05  # between looks at the running jobs
# Jobs that take less than this wait in a busy worker's pipe, so that it never waits for its parent.
_QUICK_SECONDS = 0.03
_QUEUE_LENGTH = 12
_QUEUE_BYTES = 128 << 10  # what a pipe surely holds
_NAP_SECONDS = 0.02
_STUCK_SECONDS = 0.25  # a job that takes longer gives up those behind it
_LEAST_BUDGET = 256 << 20
_RESERVE_SHARE, _LEAST_RESERVE = 0.15, 512 << 20  # of the free memory, left out of the default budget
_FILL_RATE = 8 << 30  # bytes a second; no job takes memory faster
_LEAST_TICK = 0.005


class Pool:
    """An `Executor`. It forks, so its process must have no other threads."""

    def __init__(self, registry: Registry, jobs: int = 0, memory: int | None = None) -> None:
        self.jobs = jobs or machine.usable_cores()
        self._prepared = worker_main.PreparedBackends(registry)
        self._memory = self._budget = memory
        self._workers: dict[int, WorkerHandle] = {}  # by descriptor
        self._poll = select.poll()
        self._scratch: TempDir | None = None
        self._pace: dict[str, float] = {}  # a running mean of each backend's seconds a job
        self._returned: deque[Task] = deque()  # submitted, and in need of a worker again
        self._ended: list[tuple[int, Outcome]] = []
        self._suspects: set[int] = set()  # tasks whose worker died, perhaps before they reached it
        self._next_look = 0.0

    def has_room(self, task: Task) -> bool:
        return not self._returned and self._can_take(task)

    def submit(self, task: Task) -> None:
        try:
            self._worker_for(task).give(task)
        except MemoryError:
            self._ended.append((task.id, Outcome("stopped", "ran out of memory")))
        except OSError as error:
            if self._workers:
                self.jobs = len(self._workers)
                log.warning(f"going on with {self.jobs} workers, because no more could be started: {error.strerror}")
                self._returned.append(task)
            else:
                self._ended.append((task.id, Outcome("stopped", f"no worker could be started: {error}")))

    def wait(self, seconds: float) -> list[tuple[int, Outcome]]:
        milliseconds = 0 if self._ended else min(seconds, _TICK, max(0, self._next_look - time.monotonic())) * 1000
        backlog = min(map(_load, self._workers.values()), default=0)
        if milliseconds and backlog > _QUEUE_LENGTH // 2:
            # Waking for each result would take a core from a worker, and run on cold caches.
            time.sleep(min(seconds, min(self._pace.values(), default=0) * backlog / 2, _NAP_SECONDS))
        while events := self._poll.poll(milliseconds):
            for descriptor, _ in events:
                self._receive(self._workers[descriptor])
            milliseconds = 0
        if time.monotonic() >= self._next_look:
            self._supervise()
        while self._returned and self._can_take(self._returned[0]):
            self.submit(self._returned.popleft())
        ended, self._ended = self._ended, []
        return ended

    def descriptors(self) -> list[int]:
        """For a caller that waits on other things too: one of these is readable when a task has ended."""
        return list(self._workers)

    def drop(self, ids: set[int]) -> None:
        """Stops these tasks, though the outcome of one that has ended may still come. The others go on."""
        self._returned = deque(task for task in self._returned if task.id not in ids)
        for worker in self._busy():
            if any(task.id in ids for task in worker.tasks):
                worker.kill()
                worker.tasks = deque(task for task in worker.tasks if task.id not in ids)
                self._stop(worker)

    def cancel(self) -> None:
        self._retire(*self._busy())
        self._returned.clear()
        self._ended.clear()
        self._prepared.faults.clear()
        self._suspects.clear()
        self._budget = self._memory

    def close(self) -> None:
        self._retire(*self._workers.values())
        self.cancel()
        if self._scratch:
            self._scratch.remove()
            self._scratch = None

    # Handing out

    def _busy(self) -> list[WorkerHandle]:
        return [worker for worker in self._workers.values() if worker.tasks]

    def _can_take(self, task: Task) -> bool:
        busy = self._busy()
        if busy and (task.timing or busy[0].tasks[0].timing):
            return False
        if len(busy) >= self.jobs and not self._queue_for(task, busy):
            return False
        held = sum(max(worker.memory, worker.tasks[0].expected_memory) for worker in busy)
        return not busy or self._fits(held + task.expected_memory)

    def _queue_for(self, task: Task, busy: list[WorkerHandle]) -> WorkerHandle | None:
        is_quick = max(self._pace.get(task.kind, math.inf), task.expected_seconds) <= _QUICK_SECONDS
        if not is_quick or task.files or task.expected_memory > MAX_GROWTH_BYTES:
            return None
        recent = time.monotonic() - _STUCK_SECONDS
        worker = min((worker for worker in busy if worker.started > recent), key=_load, default=None)
        has_room = worker and len(worker.tasks) < _QUEUE_LENGTH and worker.queued_bytes + task.size <= _QUEUE_BYTES
        return worker if has_room else None

    def _worker_for(self, task: Task) -> WorkerHandle:
        for worker in self._workers.values():
            if not worker.tasks:
                return worker
        if len(self._workers) >= self.jobs:
            busy = self._busy()
            return self._queue_for(task, busy) or min(busy, key=_load)
        self._prepared.prepare(task)
        self._scratch = self._scratch or TempDir()
        lane = min(set(range(1, len(self._workers) + 2)) - {worker.lane for worker in self._workers.values()})
        worker = WorkerHandle(lane, self._scratch.path, self._prepared)
        self._workers[worker.connection.fileno()] = worker
        self._poll.register(worker.connection.fileno(), select.POLLIN)
        log.debug(f"worker {lane} started as process {worker.pid}")
        return worker

    # Taking back

    def _receive(self, worker: WorkerHandle) -> None:
        try:
            task, outcome = worker.receive()
        except (EOFError, OSError):
            self._handle_death(worker)
            return
        self._ended.append((task.id, outcome))
        pace = self._pace.get(task.kind, outcome.seconds)
        self._pace[task.kind] = pace + (outcome.seconds - pace) / 4
        if worker.spent:
            self._stop(worker)

    def _handle_death(self, worker: WorkerHandle) -> None:
        death = worker.death()
        if worker.tasks and worker.unread and worker.tasks[0].id not in self._suspects:
            self._suspects.add(worker.tasks[0].id)
        elif worker.tasks:
            outcome = worker.ended("crashed", death)
            self._ended.append((worker.tasks.popleft().id, outcome))
        self._stop(worker)

    def _stop(self, worker: WorkerHandle, reason: str = "") -> None:
        """Ends a worker. With a reason its running task ends too; any other task runs again elsewhere."""
        worker.kill()
        if reason:
            outcome = worker.ended("stopped", reason)
            self._ended.append((worker.tasks.popleft().id, outcome))
        self._returned += worker.tasks
        worker.tasks.clear()
        self._retire(worker)

    def _retire(self, *workers: WorkerHandle) -> None:
        for worker in workers:
            worker.kill()
        for worker in workers:
            descriptor = worker.connection.fileno()
            with contextlib.suppress(KeyError):
                self._poll.unregister(descriptor)
            del self._workers[descriptor]
            worker.release()

    # Watching

    def _supervise(self) -> None:
        now = time.monotonic()
        for worker in self._busy():
            task, seconds = worker.tasks[0], now - worker.started
            if worker.connection.poll(0):
                continue
            if not worker.process.is_alive():  # a child of its own holds the pipe open
                self._handle_death(worker)
            elif seconds > task.timeout:
                self._stop(worker, f"timed out after {task.timeout:g} s; --timeout allows more")
            elif seconds > _STUCK_SECONDS and len(worker.tasks) > 1:
                worker.spent = True
                self._returned += list(worker.tasks)[1:]
                worker.tasks = deque([task])
        if watched := [worker for worker in self._busy() if now - worker.started > _TICK]:
            self._keep_budget(watched)
        cost = time.monotonic() - now
        pause = min(max(_TICK, 20 * cost), 0.25)
        if (taken := sum(worker.memory for worker in watched)) > _LEAST_BUDGET // 4:
            pause = min(pause, max(_LEAST_TICK, (self._limit() - taken) / _FILL_RATE / len(watched)))
        self._next_look = now + pause

    def _keep_budget(self, watched: list[WorkerHandle]) -> None:
        trees = dict(zip(watched, process_tree.trees([worker.pid for worker in watched])))
        for worker, tree in trees.items():
            worker.memory = max(0, process_tree.private_memory(tree) - worker.floor)
        if not self._fits(sum(worker.memory for worker in watched)):
            for worker, tree in trees.items():
                worker.memory = min(worker.memory, process_tree.proportional_memory(tree))
        for worker in watched:
            worker.peak = max(worker.peak, worker.memory)
        if self._memory is None:
            self._budget = None  # other programs take and give back memory too
        watched.sort(key=lambda worker: worker.memory)
        while watched and not self._fits(sum(worker.memory for worker in watched)):
            worker = watched.pop()
            if worker.memory > self._limit():
                used, budget = show_size(worker.memory), show_size(self._limit())
                self._stop(worker, f"alone took {used}, over the memory budget of {budget}; --memory allows more")
            else:
                log.info(f"{worker.tasks[0].kernel} waits until there is memory for it")
                worker.tasks[0] = worker.tasks[0]._replace(expected_memory=2 * worker.memory)
                self._stop(worker)

    def _fits(self, memory: int) -> bool:
        """Most builds never need to ask how much is free."""
        return memory <= (self._budget or _LEAST_BUDGET) or memory <= self._limit()

    def _limit(self) -> int:
        if self._budget is None:
            self._budget = default_budget(machine.free_memory() + sum(worker.memory for worker in self._busy()))
        return self._budget


def default_budget(free: int) -> int:
    reserve = min(max(free * _RESERVE_SHARE, _LEAST_RESERVE), free / 2)
    return max(_LEAST_BUDGET, int(free - reserve))


def _load(worker: WorkerHandle) -> int:
    return len(worker.tasks)
