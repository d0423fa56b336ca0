"""The shared cache's child process: many requests at a time, and a limit on how long a build waits for them."""

import asyncio
import contextlib
import functools
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeVar

from kbuild import child_process
from kbuild.store.remotes import AT_ONCE, Remote, explain, is_throttling, open_remote
from kbuild.store.shared import Place, Reply

_TICK = 0.05
# A build's patience runs down while it waits. Each round of answers gives some back: more if they were of use.
_MISS_SECONDS = 0.3
_WRITE_SECONDS = 0.6
_HIT_SECONDS = 1.2
_FAILURES_IN_A_ROW = 64
_BACKLOG_BYTES = 256 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 0.5
_THROTTLED_PATIENCE = 1.0

Answer = TypeVar("Answer")


def main() -> None:
    child_process.serve_caller(_serve)


async def _serve(caller: child_process.Stream) -> None:
    place = await caller.receive()
    transfers = _Transfers(place, open_remote(place), caller)
    waits = set()  # the caller is read from meanwhile, so that its end is noticed
    while True:
        match await caller.receive():
            case ("store", key, blob):
                transfers.store(key, blob)
            case request:
                waits.add(wait := asyncio.create_task(transfers.answer(request[1] if request[0] == "fetch" else None)))
                wait.add_done_callback(waits.discard)


class _Transfers:
    def __init__(self, place: Place, remote: Remote, caller: child_process.Stream) -> None:
        self._place, self._remote, self._caller = place, remote, caller
        self._patience = place.patience
        self._trouble = self._throttle = ""
        self._is_throttled = False
        self._prober = asyncio.Lock()
        self._failed_reads = self._failed_writes = 0  # in a row
        self._backlog: deque[tuple[str, bytes]] = deque()
        self._backlog_bytes = 0
        self._writers: set[asyncio.Task[None]] = set()

    def store(self, key: str, blob: bytes) -> None:
        if self._backlog_bytes > _BACKLOG_BYTES:
            self._note("takes entries more slowly than they are built, so some were left out")
        elif self._failed_writes < _FAILURES_IN_A_ROW:
            self._backlog.append((key, blob))
            self._backlog_bytes += len(blob)
            self._writers = {writer for writer in self._writers if not writer.done()}
            if len(self._writers) < AT_ONCE:
                self._writers.add(asyncio.create_task(self._write_backlog()))

    async def answer(self, keys: Sequence[str] | None) -> None:
        """Fetches these keys or, with None, finishes the writes."""
        found: dict[str, bytes] = {}
        if not self._is_throttled:  # one that ends during this wait has still used up its patience
            self._throttle = ""
        if keys is None:
            work = self._writers
        else:
            left, width = iter(keys), min(len(keys), AT_ONCE)
            work = {asyncio.create_task(self._read(left, found, 1 / width)) for _ in range(width)}
        in_time = await self._wait_for(work)
        is_lost = self._failed_reads >= _FAILURES_IN_A_ROW
        if not in_time and self._throttle:  # it will pass, so the writes go on and the next batch asks again
            self._note(f"asked for fewer requests ({self._throttle}) for longer than --remote-timeout allows")
            self._patience = min(self._place.patience, _THROTTLED_PATIENCE)
            for reader in work if keys is not None else ():
                reader.cancel()
        elif not in_time:
            self._note("is too slow or does not answer; --remote-timeout allows more")
            is_lost = True
        if keys is None:
            self._failed_writes = 0  # the next batch tries again
        self._caller.send(Reply(found, self._trouble, is_lost))

    async def _with_backoff(self, request: Callable[[], Awaitable[Answer]]) -> Answer:
        """While the store throttles, one request tries it at growing intervals, and the others wait for that one."""
        pause = _FIRST_PAUSE
        async with contextlib.AsyncExitStack() as held:
            while True:
                try:
                    answer = await request()
                except Exception as error:
                    if not is_throttling(error):
                        raise
                    self._throttle, self._is_throttled = explain(error), True
                else:
                    self._is_throttled = False
                    return answer
                if pause == _FIRST_PAUSE and self._prober.locked():
                    async with self._prober:
                        continue
                if pause == _FIRST_PAUSE:
                    await held.enter_async_context(self._prober)
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _wait_for(self, work: set[asyncio.Task[None]]) -> bool:
        """Time that this process spends working, or waiting for a core, is not held against the store."""
        while work and self._patience > 0:
            worked, started = time.process_time(), time.monotonic()
            _, work = await asyncio.wait(work, timeout=_TICK)
            self._patience -= max(0, min(_TICK, time.monotonic() - started) - (time.process_time() - worked))
            self._caller.send(None)
        return not work

    async def _read(self, keys: Iterator[str], found: dict[str, bytes], share: float) -> None:
        while self._failed_reads < _FAILURES_IN_A_ROW and (key := next(keys, None)):
            try:
                blob = await self._with_backoff(functools.partial(self._remote.read, key))
            except Exception as error:
                self._failed_reads += 1
                self._note(f"could not be read: {explain(error)}")
                continue
            self._failed_reads = 0
            self._earn(share * (_MISS_SECONDS if blob is None else _HIT_SECONDS))
            if blob is not None:
                found[key] = blob

    async def _write_backlog(self) -> None:
        while self._backlog and self._failed_writes < _FAILURES_IN_A_ROW:
            key, blob = self._backlog.popleft()
            self._backlog_bytes -= len(blob)
            try:
                await self._with_backoff(functools.partial(self._remote.write, key, blob))
            except Exception as error:
                self._failed_writes += 1
                self._note(f"could not be written: {explain(error)}")
            else:
                self._failed_writes = 0
                self._earn(_WRITE_SECONDS / len(self._writers))

    def _earn(self, seconds: float) -> None:
        self._patience = min(self._place.patience, self._patience + seconds)

    def _note(self, trouble: str) -> None:
        self._trouble = self._trouble or trouble
