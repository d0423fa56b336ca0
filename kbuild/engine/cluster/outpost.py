"""What runs inside a Dask worker, on its event loop: it only passes jobs to a foreman and waits."""

import asyncio
import contextlib
import itertools
import math
import pickle
import time
from typing import Any

import distributed

from kbuild import companion
from kbuild.engine.cluster.orders import Delivery
from kbuild.engine.task import Outcome, Task

_IDLE_SECONDS = 60  # then a foreman and its pool leave
_LOOK_SECONDS = 0.25  # between looks at whether a batch is still wanted
_LOST = "the process that supervised it died"

_posts: dict[tuple[str, bytes], "_Post"] = {}  # by worker and pickled order


def key_of(batch: str) -> str:
    return f"kbuild-{batch}"


async def objection_to(order: bytes, dask_worker: Any) -> str:
    """Why this worker cannot meet the order, or nothing. Its pool is then warm."""
    delivery = await _post(dask_worker, order).run([], "", math.inf)
    return delivery.objection or ("kbuild does not start there" if delivery.mishap else "")


async def run_batch(name: str, order: bytes, tasks: bytes, stuck: float) -> bytes:
    """Takes and gives bytes, which Dask passes on without looking into them."""
    delivery = await _post(distributed.get_worker(), order).run(pickle.loads(tasks), key_of(name), stuck)
    return pickle.dumps(delivery)


def _post(worker: Any, order: bytes) -> "_Post":
    if (worker.address, order) not in _posts:
        _posts[worker.address, order] = _Post(worker, order)
    return _posts[worker.address, order]


class _Post:
    """One foreman, shared by all of a worker's slots."""

    def __init__(self, worker: Any, order: bytes) -> None:
        self._worker, self._order = worker, order
        self._numbers = itertools.count()
        self._inboxes: dict[int, asyncio.Queue[Any]] = {}  # of the batches, by number
        self._used = time.monotonic()
        self._foreman = companion.Companion("kbuild.engine.cluster.foreman")
        self._stream = asyncio.create_task(self._open())
        self._listener = asyncio.create_task(self._listen())

    async def run(self, tasks: list[Task], key: str, stuck: float) -> Delivery:
        """After `stuck` seconds in which no job has ended, it stops the rest and gives back what it has."""
        number = next(self._numbers)
        inbox = self._inboxes[number] = asyncio.Queue()
        stream = await self._stream
        outcomes: dict[int, Outcome] = {}
        objection = mishap = ""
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
                objection, mishap = news
                break
        finally:
            del self._inboxes[number]
            self._used = time.monotonic()
            if len(outcomes) < len(tasks) and not mishap:
                stream.send(("drop", number))
        return Delivery(self._worker.address, outcomes, objection, mishap)

    def _is_cancelled(self, key: str) -> bool:
        """Dask lets a task run on when its client has cancelled it or gone, and only marks it."""
        return getattr(self._worker.state.tasks.get(key), "state", None) == "cancelled"

    async def _open(self) -> companion.Stream:
        stream = await companion.Stream.over(self._foreman.socket)
        stream.send((self._order, self._worker.state.nthreads))
        return stream

    async def _listen(self) -> None:
        stream = await self._stream
        reading = asyncio.create_task(self._read(stream))
        while not reading.done() and (self._inboxes or time.monotonic() - self._used < _IDLE_SECONDS):
            await asyncio.wait([reading], timeout=_IDLE_SECONDS / 4)
        del _posts[self._worker.address, self._order]
        for inbox in self._inboxes.values():
            inbox.put_nowait(("done", "", _LOST))
        stream.close()
        await asyncio.to_thread(self._foreman.process.wait)

    async def _read(self, stream: companion.Stream) -> None:
        with contextlib.suppress(EOFError):
            while True:
                number, *news = await stream.receive()
                if number in self._inboxes:
                    self._inboxes[number].put_nowait(news)
