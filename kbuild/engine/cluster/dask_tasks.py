"""What runs inside a Dask worker, on its event loop: it only passes jobs to a pool's process and waits."""

import asyncio
import contextlib
import itertools
import math
import pickle
import time
from typing import Any

import distributed

from kbuild import child_process
from kbuild.engine.cluster.messages import BatchResult
from kbuild.engine.jobs import Outcome, Task

_IDLE_SECONDS = 60  # then a pool's process leaves
_LOOK_SECONDS = 0.25  # between looks at whether a batch is still wanted
_LOST = "the process that supervised it died"

_links: dict[tuple[str, bytes], "_PoolLink"] = {}  # by worker and pickled spec


def key_of(batch: str) -> str:
    return f"kbuild-{batch}"


def working_slots(silence: float, dask_scheduler: Any) -> dict[str, int]:
    """Runs in the scheduler. A worker that is paused, or has sent no heartbeat for so many seconds, is left out."""
    workers = dask_scheduler.workers
    oldest = time.time() - silence - len(workers) / 50  # the more workers, the rarer their heartbeats
    return {name: x.nthreads for name, x in workers.items() if x.status.name == "running" and x.last_seen > oldest}


async def probe(spec: bytes, dask_worker: Any) -> str:
    """Why this worker cannot meet the spec, or nothing. Its pool is then warm."""
    result = await _link(dask_worker, spec).run([], "", math.inf)
    return result.mismatch or ("kbuild does not start there" if result.failure else "")


async def run_batch(name: str, spec: bytes, tasks: bytes, stuck: float) -> bytes:
    """Takes and gives bytes, which Dask passes on without looking into them."""
    result = await _link(distributed.get_worker(), spec).run(pickle.loads(tasks), key_of(name), stuck)
    return pickle.dumps(result)


def _link(worker: Any, spec: bytes) -> "_PoolLink":
    if (worker.address, spec) not in _links:
        _links[worker.address, spec] = _PoolLink(worker, spec)
    return _links[worker.address, spec]


class _PoolLink:
    """One pool's process, shared by all of a worker's slots."""

    def __init__(self, worker: Any, spec: bytes) -> None:
        self._worker, self._spec = worker, spec
        self._numbers = itertools.count()
        self._inboxes: dict[int, asyncio.Queue[Any]] = {}  # of the batches, by number
        self._used = time.monotonic()
        self._pool_process = child_process.ChildProcess("kbuild.engine.cluster.pool_process")
        self._stream = asyncio.create_task(self._open())
        self._listener = asyncio.create_task(self._listen())

    async def run(self, tasks: list[Task], key: str, stuck: float) -> BatchResult:
        """After `stuck` seconds in which no job has ended, it stops the rest and gives back what it has."""
        number = next(self._numbers)
        inbox = self._inboxes[number] = asyncio.Queue()
        stream = await self._stream
        outcomes: dict[int, Outcome] = {}
        mismatch = failure = ""
        stream.send(("run", number, tasks))
        heard = time.monotonic()
        try:
            while not self._is_cancelled(key):
                try:
                    async with asyncio.timeout(_LOOK_SECONDS):
                        kind, *news = await inbox.get()
                except TimeoutError:
                    if time.monotonic() - heard > stuck:
                        break
                    continue
                heard = time.monotonic()
                if kind == "ended":
                    outcomes[news[0]] = news[1]._replace(worker=f"{self._worker.name} {news[1].worker}")
                    continue
                mismatch, failure = news
                break
        finally:
            del self._inboxes[number]
            self._used = time.monotonic()
            if len(outcomes) < len(tasks) and not failure:
                stream.send(("drop", number))
        return BatchResult(self._worker.address, outcomes, mismatch, failure)

    def _is_cancelled(self, key: str) -> bool:
        """Dask lets a task run on when its client has cancelled it or gone, and only marks it."""
        return getattr(self._worker.state.tasks.get(key), "state", None) == "cancelled"

    async def _open(self) -> child_process.Stream:
        stream = await child_process.Stream.over(self._pool_process.socket)
        stream.send((self._spec, self._worker.state.nthreads))
        return stream

    async def _listen(self) -> None:
        stream = await self._stream
        reading = asyncio.create_task(self._read(stream))
        while not reading.done() and (self._inboxes or time.monotonic() - self._used < _IDLE_SECONDS):
            await asyncio.wait([reading], timeout=_IDLE_SECONDS / 4)
        del _links[self._worker.address, self._spec]
        for inbox in self._inboxes.values():
            inbox.put_nowait(("done", "", _LOST))
        stream.close()
        await asyncio.to_thread(self._pool_process.process.wait)

    async def _read(self, stream: child_process.Stream) -> None:
        with contextlib.suppress(EOFError):
            while True:
                number, *news = await stream.receive()
                if number in self._inboxes:
                    self._inboxes[number].put_nowait(news)
