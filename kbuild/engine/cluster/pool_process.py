"""A Dask worker's child process, which runs the same supervised pool as a local build."""

import contextlib
import itertools
import os
import pickle
import socket
from collections import Counter, deque
from typing import Any

from kbuild import child_process
from kbuild.backends.registry import Registry
from kbuild.engine.cache_keys import identify
from kbuild.engine.cluster.messages import BackendSpec, differences, host_identity
from kbuild.engine.jobs import Task
from kbuild.engine.local.pool import Pool
from kbuild.settings import load_settings

_WATCH_SECONDS = 0.1  # between looks at the running jobs' time and memory
_PLACES = ("python", "mindspore")  # options that say where a compiler is, and are no part of its identity


def main() -> None:
    channel = child_process.Channel(socket.socket(fileno=0))
    messages: deque[Any] = deque()
    with contextlib.suppress(EOFError):
        while not messages:
            messages += channel.receive(1)
        with contextlib.closing(_PoolServer(channel, *messages.popleft())) as foreman:
            while True:
                while messages:
                    foreman.take(*messages.popleft())
                messages += foreman.step()
    os._exit(0)


class _PoolServer:
    def __init__(self, channel: child_process.Channel, spec: bytes, slots: int) -> None:
        self._channel, self._pickled_spec, self._slots = channel, spec, slots
        self._pool: Pool | None = None
        self._serials = itertools.count()
        self._waiting: deque[Task] = deque()
        self._owners: dict[int, tuple[int, int]] = {}  # each task's batch, and its id there
        self._left: Counter[int] = Counter()  # of each batch

    def take(self, verb: str, batch: int, tasks: list[Task] | None = None) -> None:
        if verb == "drop":
            self._drop(batch)
        elif (mismatch := self._mismatch()) or not tasks:
            self._channel.send((batch, "done", mismatch, ""))
        else:
            self._left[batch] = len(tasks)
            for task in tasks:
                self._waiting.append(task._replace(id=next(self._serials)))
                self._owners[self._waiting[-1].id] = (batch, task.id)

    def step(self) -> list[Any]:
        """Moves the jobs on, and returns the messages that came meanwhile."""
        if not self._pool or not self._owners:
            return self._channel.receive(60)
        while self._waiting and self._pool.has_room(self._waiting[0]):
            self._pool.submit(self._waiting.popleft())
        messages = self._channel.receive(_WATCH_SECONDS, self._pool.descriptors())
        for serial, outcome in self._pool.wait(0):
            if serial in self._owners:
                batch, number = self._owners.pop(serial)
                lane = f"{self._spec.backend} {outcome.worker}"
                self._channel.send((batch, "ended", number, outcome._replace(worker=lane)))
                self._left[batch] -= 1
                if not self._left[batch]:
                    del self._left[batch]
                    self._channel.send((batch, "done", "", ""))
        if not self._owners:
            self._pool.cancel()  # so that it measures the free memory afresh
        return messages

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _drop(self, batch: int) -> None:
        serials = {serial for serial, (owner, _) in self._owners.items() if owner == batch}
        self._owners = {serial: owner for serial, owner in self._owners.items() if serial not in serials}
        self._waiting = deque(task for task in self._waiting if task.id not in serials)
        del self._left[batch]
        if self._pool:
            self._pool.drop(serials)

    def _mismatch(self) -> str:
        """Asked for each batch, since a compiler can be replaced at any time."""
        try:
            self._spec: BackendSpec = pickle.loads(self._pickled_spec)
            registry = _registry_for(self._spec)
            backend = registry[self._spec.backend]
            unlike = differences(self._spec.identity, identify(backend) | host_identity(backend))
        except Exception as error:
            return str(error) or type(error).__name__
        if unlike:
            return f"it differs in {', '.join(unlike)}"
        self._pool = self._pool or Pool(registry, self._slots, self._spec.memory)
        return ""


def _registry_for(spec: BackendSpec) -> Registry:
    options = dict(spec.options)
    for name, own in load_settings().backends.items():
        if places := {option: own[option] for option in _PLACES if option in own}:
            options[name] = {key: value for key, value in options.get(name, {}).items() if key not in _PLACES} | places
    registry = Registry(options)
    if hasattr(backend := registry[spec.backend], "build_for"):
        backend.build_for(spec.host)
    return registry
