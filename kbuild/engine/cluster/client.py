"""The companion process that is Dask's client."""

import asyncio
from typing import NoReturn

import distributed

from kbuild import companion
from kbuild.backends.registry import Registry
from kbuild.engine.cluster.crew import Crew
from kbuild.engine.cluster.orders import Order, surroundings
from kbuild.engine.task import Task
from kbuild.settings import Settings

_ROLL_CALL_SECONDS = 0.5
_BUSY_FACTOR = 6  # a scheduler that has answered once may be this much slower later


def main() -> None:
    companion.serve_caller(_serve)


async def _serve(engine: companion.Stream) -> None:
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
        self, settings: Settings, engine: companion.Stream, requests: asyncio.Queue[list[Task] | None]
    ) -> None:
        self._settings, self._engine, self._requests = settings, engine, requests
        self._registry = Registry(settings.backends)
        self._crews: dict[str, Crew] = {}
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
        await self._call_roll()

    async def _call_roll(self) -> None:
        if self._dask.status != "running":
            raise ConnectionError("the connection was lost")
        workers = await self._dask.nthreads()
        if workers != self._workers:
            self._engine.send(("slots", sum(workers.values())))
        self._workers = workers

    async def _follow_workers(self) -> NoReturn:
        while True:
            await asyncio.sleep(_ROLL_CALL_SECONDS)
            await asyncio.wait_for(self._call_roll(), _BUSY_FACTOR * self._settings.cluster_timeout)
            for crew in self._crews.values():
                crew.muster(self._workers)

    async def _take_requests(self, group: asyncio.TaskGroup) -> NoReturn:
        while True:
            tasks = await self._requests.get()
            if tasks is None:
                while self._crews:
                    self._crews.popitem()[1].dismiss()
            for task in tasks or ():
                if task.backend not in self._crews:
                    patience = self._settings.cluster_timeout
                    self._crews[task.backend] = Crew(self._dask, group, self._order(task), patience, self._engine.send)
                    self._crews[task.backend].muster(self._workers)
                self._crews[task.backend].add(task)
            for crew in self._crews.values():
                crew.hand_out()

    def _order(self, task: Task) -> Order:
        backend = self._registry[task.backend]
        options = {name: dict(table) for name, table in self._settings.backends.items()}
        host = backend.host() if hasattr(backend, "host") else None
        return Order(task.backend, options, {**task.identity, **surroundings(backend)}, host, self._settings.memory)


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
