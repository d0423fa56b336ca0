"""The child process that is Dask's client."""

import asyncio
from typing import NoReturn

import distributed

from kbuild import child_process
from kbuild.backends.registry import Registry
from kbuild.engine.cluster import dask_tasks
from kbuild.engine.cluster.batch_scheduler import BatchScheduler
from kbuild.engine.cluster.messages import BackendSpec, host_identity
from kbuild.engine.jobs import Task
from kbuild.settings import Settings

_WORKER_POLL_SECONDS = 0.5
_LEAST_SILENCE = 5  # seconds; a busy worker may skip a few heartbeats
_BUSY_FACTOR = 6  # a scheduler that has answered once may be this much slower later


def main() -> None:
    child_process.serve_caller(_serve)


async def _serve(engine: child_process.Stream) -> None:
    """Takes the settings, then lists of tasks. None cancels all before it."""
    requests: asyncio.Queue[list[Task] | None] = asyncio.Queue()
    work = asyncio.create_task(_Client(await engine.receive(), engine, requests).run())
    try:
        while True:
            requests.put_nowait(await engine.receive())
    finally:
        work.cancel()


class _Client:
    def __init__(
        self, settings: Settings, engine: child_process.Stream, requests: asyncio.Queue[list[Task] | None]
    ) -> None:
        self._settings, self._engine, self._requests = settings, engine, requests
        self._registry = Registry(settings.backends)
        self._schedulers: dict[str, BatchScheduler] = {}
        self._workers: dict[str, int] = {}  # each one's slots, by address

    async def run(self) -> None:
        address, seconds = self._settings.cluster, self._settings.cluster_timeout
        failure = f"the scheduler at {address} cannot be reached"
        try:
            self._dask = distributed.Client(address, asynchronous=True, timeout=seconds, set_as_default=False)
            await asyncio.wait_for(self._connect(), seconds + 1)
            failure = f"the build on the scheduler at {address} cannot go on"
            async with asyncio.TaskGroup() as group:
                group.create_task(self._follow_workers())
                group.create_task(self._take_requests(group))
        except Exception as error:
            self._engine.send(("failed", f"{failure}: {_cause(error)}"))

    async def _connect(self) -> None:
        await self._dask
        await self._list_workers()

    async def _list_workers(self) -> None:
        if self._dask.status != "running":
            raise ConnectionError("the connection was lost")
        silence = max(_LEAST_SILENCE, self._settings.cluster_timeout)
        workers = await self._dask.run_on_scheduler(dask_tasks.working_slots, silence)
        if workers != self._workers:
            self._engine.send(("slots", sum(workers.values())))
        self._workers = workers

    async def _follow_workers(self) -> NoReturn:
        while True:
            await asyncio.sleep(_WORKER_POLL_SECONDS)
            await asyncio.wait_for(self._list_workers(), _BUSY_FACTOR * self._settings.cluster_timeout)
            for scheduler in self._schedulers.values():
                scheduler.update_workers(self._workers)

    async def _take_requests(self, group: asyncio.TaskGroup) -> NoReturn:
        while True:
            tasks = await self._requests.get()
            if tasks is None:
                while self._schedulers:
                    self._schedulers.popitem()[1].cancel()
            for task in tasks or ():
                if task.backend not in self._schedulers:
                    timeout = self._settings.cluster_timeout
                    self._schedulers[task.backend] = BatchScheduler(
                        self._dask, group, self._spec(task), timeout, self._engine.send
                    )
                    self._schedulers[task.backend].update_workers(self._workers)
                self._schedulers[task.backend].add(task)
            for scheduler in self._schedulers.values():
                scheduler.hand_out()

    def _spec(self, task: Task) -> BackendSpec:
        backend = self._registry[task.backend]
        options = {name: dict(table) for name, table in self._settings.backends.items()}
        host = backend.host() if hasattr(backend, "host") else None
        return BackendSpec(
            task.backend, options, {**task.identity, **host_identity(backend)}, host, self._settings.memory
        )


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    while error.__cause__ and str(error.__cause__):
        error = error.__cause__
    if isinstance(error, ImportError):
        return f"{error}; the scheduler needs kbuild[cluster] too"
    if isinstance(error, TimeoutError):
        return "it does not answer; --cluster-timeout allows more"
    return str(error).rpartition(">: ")[2] or type(error).__name__  # without the object that Dask puts first
